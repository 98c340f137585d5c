import random
from dataclasses import replace

import pytest
from pretend_cluster import Cluster

from trouper.service.jobs.grants import Demand
from trouper.service.jobs.record import State
from trouper.service.jobs.usage import Usage
from trouper.service.scheduling.autoscaling import wanted_bundles
from trouper.service.scheduling.demand import demand_of
from trouper.service.scheduling.stock import gpu_loads
from trouper.service.users.user import Quota
from trouper.spec.draft import Draft
from trouper.training.allowance import Footprint

GIB = 2**30


def demand(**keys):
    return demand_of(Draft.of({"env": "CartPole-v1", **keys}).job())


def measure(cluster, job_id, *footprint):
    cluster.change(job_id, lambda job, now: job.measured(now, Footprint(*footprint)))


def test_a_job_asks_for_its_actors_and_its_learners_threads_and_can_do_with_one_actor():
    assert demand(resources={"actors": 0, "device": "cpu"}) == Demand(cpus=1)
    assert demand(rollout={"shards": 6}, resources={"threads": 2}) == Demand(cpus=8, spare_cpus=5, gpus=1)
    assert demand(rollout={"shards": 6}, resources={"move_shards": False}) == Demand(cpus=7, gpus=1)
    assert demand(resources={"actors": 1, "learners": 2, "device": "cuda"}) == Demand(cpus=3, gpus=2, least_gpus=2)


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        ({"cpus": 3}, "it needs 3 CPUs, and the cluster has 2 of 8 free"),
        ({"cpus": 1, "gpus": 1}, "it needs 1 GPU, and the cluster has 0 of 2 free"),
        ({"cpus": 1, "memory": 2 * GIB}, "it needs 2.0 GiB of memory, and the cluster has 1.0 GiB free"),
        ({"cpus": 1, "gpus": 3, "least_gpus": 3}, "it needs 3 GPUs, and the cluster has 2"),
    ],
)
def test_jobs_share_what_is_free_and_one_that_waits_says_for_what(last, reason):
    cluster = Cluster(8, gpus=2, memory=4 * GIB)
    first, second = cluster.submit(3, gpus=1, memory=3 * GIB), cluster.submit(3, gpus=1)
    assert [cluster[job].lease.grant.gpus for job in (first, second)] == [(0,), (1,)]
    assert cluster[cluster.submit(**last)].reason == reason


def test_a_job_that_would_use_more_than_there_is_takes_it_all_and_then_the_cpus_that_join():
    cluster = Cluster(2)
    large, small = cluster.submit(6, least=3), cluster.submit(1)
    assert (cluster.cpus(), cluster[large].lease.grant.allowed_cpus) == ([2, 0], None)
    cluster.stock = replace(cluster.stock, cpus=7)
    cluster.schedule()
    assert (cluster.cpus(large, small), cluster[large].lease.grant.allowed_cpus) == ([6, 1], 6)


def test_less_urgent_jobs_all_shrink_before_any_is_suspended_and_they_grow_back():
    cluster = Cluster(12)
    cluster.submit(6, least=2, priority=1), cluster.submit(6, least=2)
    first = cluster.submit(5, priority=9)
    assert cluster.cpus() == [5, 2, 5]
    second = cluster.submit(5, priority=9)
    assert cluster.cpus() == [2, 0, 5, 5]
    cluster.wait()
    assert cluster["j1"].reason.startswith(f"it was suspended for job {second} of ada, which has priority 9; it needs")
    cluster.finish(first, second)
    assert (cluster.cpus("j0", "j1"), cluster["j1"].losses, cluster["j0"].reason) == ([6, 6], 0, "")


def test_a_job_gives_no_way_to_its_owners_equal_nor_to_one_that_could_not_start_anyway():
    cluster = Cluster(8)
    cluster.submit(4, least=2, priority=5), cluster.submit(4, least=2)
    cluster.submit(6, priority=5), cluster.submit(2)
    assert cluster.cpus() == [4, 4, 0, 0]


def test_only_the_jobs_whose_room_is_needed_give_way():
    cluster = Cluster(10, gpus=1)
    cluster.submit(6), cluster.submit(3, least=2, priority=-1), cluster.submit(1, priority=-2)
    cluster.submit(6, priority=1)
    assert cluster.cpus() == [0, 3, 1, 6]


def test_a_job_that_cannot_resume_exactly_gives_way_last_and_only_for_a_start():
    cluster = Cluster(8)
    fragile = cluster.submit(4, priority=-5, inexact="its env")
    cluster.submit(4)
    cluster.submit(8, least=2, priority=1)
    cluster.wait()
    assert cluster.cpus() == [4, 0, 4]
    cluster.submit(6, priority=2)
    assert cluster.cpus() == [0, 0, 2, 6]
    assert cluster[fragile].last_note.endswith("its resume won't be exact, because its env")


def test_an_urgent_job_starts_on_a_gpu_only_once_the_job_that_had_it_has_saved():
    cluster = Cluster(8, gpus=2)
    cluster.submit(2, gpus=1, priority=3), cluster.submit(2, gpus=1), cluster.submit(2, priority=-1)
    urgent = cluster.submit(2, gpus=1, priority=1)
    later = cluster.submit(1, gpus=1, gpu_share=0.25)
    assert (cluster.cpus(), "for job j1 to save" in cluster[urgent].reason) == ([2, 0, 2, 0, 0], True)
    cluster.wait()
    assert (cluster[urgent].lease.grant.gpus, cluster.cpus("j1", later)) == ((1,), [0, 0])


def test_a_job_that_is_late_to_shrink_is_suspended():
    cluster = Cluster(4)
    slow, _ = cluster.submit(4, least=2), cluster.submit(2, priority=1)
    for cluster.now, expected in ((7, 2), (9, 0)):
        measure(cluster, slow, 4, 2, 4, True)
        cluster.schedule()
        assert cluster.cpus(slow) == [expected]


def test_a_job_that_turns_out_unable_to_shrink_keeps_its_cpus_and_another_gives_way():
    cluster = Cluster(6)
    fragile, _ = cluster.submit(4, least=2), cluster.submit(2)
    cluster.submit(2, priority=1)
    assert cluster.cpus() == [2, 2, 2]
    measure(cluster, fragile, 4, 4, 4, True, "its env")
    cluster.schedule()
    assert cluster.cpus() == [4, 0, 2]


def test_a_job_that_was_to_start_on_cpus_that_an_equal_cannot_give_up_goes_back_in_the_queue():
    cluster = Cluster(8)
    fragile, new = cluster.submit(8, least=2), cluster.submit(2, owner="bo")
    measure(cluster, fragile, 8, 8, 8, True, "its env"), measure(cluster, new, 2, 2, 2)
    cluster.schedule()
    assert cluster.cpus() == [8, 0]


def test_small_jobs_fill_a_gap_and_leave_it_as_soon_as_the_head_of_the_queue_can_use_it():
    cluster = Cluster(8)
    first, head = cluster.submit(5), cluster.submit(7)
    fragile = cluster.submit(1, inexact="its env")
    cluster.submit(1), cluster.submit(2)
    assert cluster.cpus() == [5, 0, 0, 1, 2]
    cluster.finish(first)
    assert (cluster.cpus(head, fragile), cluster.cpus("j3", "j4")) == ([7, 0], [1, 0])
    assert "which it had started ahead of" in cluster["j4"].reason


@pytest.mark.parametrize("lesser", [{"priority": -5, "inexact": "its env", "owner": "bo"}, {"priority": 5}])
def test_a_job_that_is_still_saving_keeps_its_place_in_the_queue(lesser):
    cluster = Cluster(8)
    suspended, _ = cluster.submit(8, priority=5), cluster.submit(4, **lesser)
    urgent = cluster.submit(2, owner="cy", priority=9)
    cluster.schedule(), cluster.wait(5), cluster.finish(urgent)
    assert cluster.cpus(suspended) == [8]


def test_a_suspended_job_comes_back_ahead_of_one_that_cannot_resume_exactly_and_started_since():
    cluster = Cluster(4, ada={"storage_bytes": 100})
    job, cluster.usage["ada"] = cluster.submit(4, priority=5), Usage(stored_bytes=100)
    cluster.wait(1), cluster.wait(1), cluster.wait(1), cluster.submit(4, owner="bo", inexact="its env")
    assert (cluster.cpus(), cluster[job].reason.count("quota")) == ([0, 4], 1)
    cluster.usage["ada"] = Usage()
    cluster.wait(1)
    assert cluster.cpus() == [4, 0]


def test_a_job_whose_runner_needs_more_than_its_quota_is_not_started_again():
    cluster = Cluster(8, ada={"cpus": 2})
    measure(cluster, job := cluster.submit(4, least=2), 4, 4, 4)
    cluster.schedule(), cluster.wait(), cluster.wait()
    assert (cluster[job].attempts, "needs 4 CPUs, and its owner's quota is 2" in cluster[job].reason) == (1, True)


def test_a_job_that_waits_for_a_gpu_keeps_no_cpu_idle_and_no_share_unfair():
    cluster = Cluster(32, gpus=1)
    cluster.submit(2, owner="cy", gpus=1), cluster.submit(20, owner="di", gpus=1)
    cluster.submit(30, least=2), cluster.submit(30, least=2, owner="bo")
    cluster.finish(cluster.submit(26, owner="eve", priority=1))
    cluster.wait()
    assert sorted(cluster.cpus("j2", "j3")) in ([14, 16], [15, 15])


def test_jobs_that_wait_for_gpus_hold_up_none_that_need_only_cpus():
    cluster = Cluster(100, gpus=1)
    for _ in range(60):
        cluster.submit(4, gpus=1)
    assert cluster.cpus(cluster.submit(8), cluster.submit(8, inexact="its env")) == [8, 8]


def test_a_sweep_that_fills_the_cluster_shrinks_to_a_fair_share_for_each_user_who_comes():
    cluster = Cluster(120)
    for owner, least in (("ada", 120), ("bo", 57), ("cy", 37)):
        for _ in range(20):
            cluster.submit(12, least=2, owner=owner)
        assert min(cluster.by_owner().values()) >= least, cluster.by_owner()
    assert not any(job.suspensions for job in cluster.values())
    assert not cluster.wait(600).changes


def test_jobs_that_cannot_shrink_are_suspended_for_a_fair_share_once_they_have_had_a_minute():
    cluster = Cluster(8)
    for owner in ["ada"] * 4 + ["bo"] * 4:
        cluster.submit(2, owner=owner)
    assert cluster.by_owner() == {"ada": 8, "bo": 0}
    cluster.wait(61), cluster.wait(61)
    assert cluster.by_owner() == {"ada": 4, "bo": 4}
    assert not cluster.wait(7200).changes


def test_where_one_job_fills_the_pool_users_take_turns_by_job_and_by_the_hour():
    cluster = Cluster(2)
    first, second, other = cluster.submit(2), cluster.submit(2), cluster.submit(2, owner="bo")
    cluster.wait(10), cluster.finish(first)
    assert cluster.cpus(second, other) == [0, 2]
    for seconds, expected in ((3000, [0, 2]), (700, [2, 0]), (0, [2, 0]), (3000, [2, 0]), (700, [0, 2])):
        cluster.wait(seconds)
        assert cluster.cpus(second, other) == expected


def test_a_users_jobs_keep_within_a_quota_and_hold_up_no_one_else():
    cluster = Cluster(20, gpus=4, ada={"cpus": 6, "gpus": 1})
    cluster.submit(4, gpus=1), cluster.submit(1, gpus=1), cluster.submit(4, least=2), cluster.submit(1)
    cluster.submit(8, owner="bo", gpus=1)
    assert cluster.cpus() == [4, 0, 2, 0, 8]
    assert cluster["j3"].reason == "it needs 1 CPU, and its owner's jobs have 6 of the 6 in the quota"


def test_a_quota_never_moves_a_job_from_a_gpu_to_the_cpu():
    with_gpus, without = (Cluster(4, gpus, ada={"gpus": 0}) for gpus in (1, 0))
    assert "resources.device=cpu" in with_gpus[with_gpus.submit(2, gpus=1)].reason
    assert without.cpus(without.submit(2, gpus=1)) == [2]


def test_an_urgent_job_of_a_user_at_the_quota_takes_from_that_user_alone():
    cluster = Cluster(8, ada={"cpus": 4})
    cluster.submit(4, least=2), cluster.submit(4, least=2, owner="bo", priority=-1)
    cluster.submit(2, priority=1)
    assert cluster.cpus() == [2, 4, 2]


def test_a_lowered_quota_holds_for_the_jobs_that_are_there():
    cluster = Cluster(10)
    cluster.submit(5, least=2, priority=9), cluster.submit(5, least=2, priority=9)
    cluster.quotas["ada"] = Quota(cpus=3, priority=0)
    cluster.wait(), cluster.wait()
    assert sorted(cluster.cpus()) == [0, 3]
    assert cluster.cpus(cluster.submit(10, owner="bo", priority=1)) == [10]


def test_a_job_fails_once_its_attempts_have_used_up_its_time():
    cluster = Cluster(2, ada={"job_seconds": 100})
    job = cluster.submit(2)
    cluster.wait(60)
    urgent = cluster.submit(2, owner="bo", priority=1)
    cluster.wait(), cluster.wait(500), cluster.finish(urgent), cluster.wait(39)
    assert cluster.cpus(job) == [2]
    cluster.wait(2), cluster.wait()
    assert (cluster[job].state, "has run for the 1.7m" in cluster[job].reason) == (State.FAILED, True)


def test_a_user_whose_storage_is_full_runs_nothing_until_there_is_room():
    cluster = Cluster(4, ada={"storage_bytes": 100})
    job = cluster.submit(2)
    cluster.usage["ada"] = Usage(stored_bytes=100)
    cluster.wait(), cluster.wait()
    cluster.usage["ada"] = Usage(stored_bytes=150)  # as after the job's last checkpoint
    cluster.wait()
    assert (cluster[job].state, cluster[job].reason.count("trouper jobs delete")) == (State.QUEUED, 1)
    cluster.usage["ada"] = Usage(stored_bytes=99)
    cluster.wait()
    assert cluster.cpus() == [2]


def test_the_autoscaler_is_asked_for_what_the_quotas_would_let_run():
    cluster = Cluster(4, bo={"cpus": 10})
    cluster.submit(6, least=2, gpus=1), cluster.submit(3, gpus=2, least_gpus=2, memory=2 * GIB, replay_shards=2)
    for _ in range(5):
        cluster.submit(4, least=2, owner="bo")
    assert wanted_bundles(cluster.situation()) == [({"CPU": 1}, 19), ({"GPU": 1}, 2), ({"memory": GIB}, 2)]


@pytest.mark.parametrize("seed", range(40))
def test_nothing_is_given_out_twice_and_the_passes_settle_whatever_comes(seed):
    draw = random.Random(seed)
    cluster = Cluster(draw.choice([2, 8, 40]), gpus=2, memory=8, ada={"cpus": 6, "gpus": 1}, bo={"priority": 0})
    for _ in range(60):
        cpus, running = draw.randint(1, 12), cluster.situation().running
        if running and draw.random() < 0.4:
            cluster.finish(draw.choice(running).id)
        else:
            devices = {
                "gpus": int(draw.random() < 0.3),
                "gpu_share": draw.choice([0.25, 1]),
                "memory": draw.choice([0, 3]),
            }
            owner, priority = draw.choice(["ada", "bo", "cy", "di"]), draw.choice([0, 0, 0, 1, 5])
            cluster.submit(cpus, draw.randint(1, cpus), owner, priority, "its env" * (draw.random() < 0.2), **devices)
        grants = [job.lease.grant for job in cluster.values() if job.lease]
        assert max(gpu_loads(2, grants)) <= 1
        assert sum(grant.memory for grant in grants) <= 8
        assert sum(cluster.cpus()) <= cluster.stock.cpus
        assert cluster.by_owner()["ada"] <= 6
        held = [job.lease.grant for job in cluster.values() if job.lease and job.owner == "ada" and not job.stopping_as]
        assert sum(gpu_loads(2, held)) <= 1
        for job, cpus in zip(cluster.values(), cluster.cpus(), strict=True):
            assert not cpus or min(job.demand.least_cpus, cluster.stock.cpus) <= cpus <= job.demand.cpus
        cluster.wait(draw.choice([0, 100, 2000]))
        passes = [cluster.wait() for _ in range(8)]
        assert (passes[-1].changes, passes[-1].starts) == ({}, {})
