from trouper.service.jobs.pool import Stock, demand_of
from trouper.service.jobs.record import Demand, Grant, Record
from trouper.spec.draft import Draft

STOCK = Stock("the cluster", cpus=8, gpus=2, memory=4 * 2**30)


def demand(**keys):
    return demand_of(Draft.of({"env": "CartPole-v1", **keys}).job())


def test_a_job_asks_for_its_actors_and_its_learners_threads():
    assert demand(resources={"actors": 0, "device": "cpu"}) == Demand(cpus=1)
    assert demand(rollout={"shards": 6}, resources={"threads": 2}) == Demand(cpus=8, gpus=1)
    assert demand(resources={"actors": 1, "learners": 2, "device": "cuda"}) == Demand(cpus=3, gpus=2, least_gpus=2)


def test_jobs_share_what_is_free_and_never_a_gpu():
    first = STOCK.grant(Demand(cpus=3, gpus=1, memory=3 * 2**30), [])
    second = STOCK.grant(Demand(cpus=3, gpus=1), [first])
    assert (first.gpus, second.gpus) == ((0,), (1,))
    assert STOCK.grant(Demand(cpus=3), [first, second]) == "it needs 3 CPUs, and the cluster has 2 of 8 free"
    assert "1 GPU, and the cluster has 0 of 2 free" in STOCK.grant(Demand(gpus=1), [first, second])
    assert "2.0 GiB of memory, and the cluster has 1.0 GiB free" in STOCK.grant(Demand(memory=2**31), [first])


def test_cpus_that_join_go_first_to_a_running_job_that_has_use_for_them():
    def running(pool):
        return Record(id="a", demand=Demand(cpus=6)).claimed(0, "server", 1, Grant(pool=pool, cpus=2))

    assert [grant.cpus for grant in STOCK.in_use([running("the cluster"), running("another machine")])] == [6]


def test_a_job_makes_do_with_fewer_cpus_but_not_with_fewer_gpus_than_it_named():
    assert STOCK.grant(Demand(cpus=20), []).cpus == 8
    assert STOCK.lack(Demand(cpus=20, gpus=3)) == ""
    assert STOCK.lack(Demand(gpus=3, least_gpus=3)) == "it needs 3 GPUs, and the cluster has 2"
