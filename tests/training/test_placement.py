import pytest
from rig import TENSOR_CARTPOLE, small_job, tensor

from trouper import JobError
from trouper.spec.draft import Draft
from trouper.training.hardware import Capacity
from trouper.training.placement import Placement, place
from trouper.training.plan import make_plan

MIXED = [{"count": 3}, {"count": 2, "envs": 8, "env": TENSOR_CARTPOLE}]


def placed(gpus, shards=MIXED, env="CartPole-v1", algorithm="ppo", **resources):
    capacity = Capacity(2, gpus, cluster=True)
    resources = {"device": "cuda" if gpus else "auto"} | resources
    job = Draft.of(small_job(env, shards, algorithm=algorithm, steps=1e5, resources=resources)).job()
    plan = make_plan(job, None, "elsewhere", capacity=capacity)
    return place(plan, capacity), plan.job


@pytest.mark.parametrize(
    ("gpus", "resources", "expected"),
    [
        (0, {}, Placement((0, 1, 0, 0, 1), (0, 0), 0)),
        (1, {}, Placement((0, 1, 0, 2, 2), (0, 0), 1)),
        (1, {"device": "cpu"}, Placement((0, 1, 0, 0, 1), (0, 0), 0)),
        (1, {"colocate": False}, Placement((2, 3, 2, 0, 1), (0.245, 0.245, 0, 0), 0.51)),
        (1, {"colocate": False, "gpus_per_actor": 0.4}, Placement((2, 3, 2, 0, 1), (0.4, 0.4, 0, 0), 0.2)),
        (2, {}, Placement((2, 3, 2, 0, 1), (0.5, 0.5, 0, 0), 1)),
        (2, {"actors": 2}, Placement((1, 1, 1, 0, 0), (1, 0), 1)),
        (2, {"actors": 1}, Placement((0,) * 5, (1,), 1)),
        (3, {}, Placement((2, 3, 2, 0, 1), (1, 1, 0, 0), 1)),
        (2, {"learners": 2}, Placement((1, 2, 1, 0, 4), (0.49, 0, 0), 0.51)),  # The fourth shard straddles the two.
    ],
)
def test_who_hosts_each_shard_and_what_it_asks_for(gpus, resources, expected):
    assert placed(gpus, **resources)[0] == expected


def test_each_learner_can_have_a_tensor_shard_of_its_own():
    placement, job = placed(2, 2, TENSOR_CARTPOLE, learners=2)
    assert (placement, job.resources.graphs) == (Placement((0, 1), (), 1), "rollouts")


def test_isaac_lab_shards_get_a_process_each():
    assert placed(0, 3, tensor("lab"))[0].hosts == (0, 1, 2)
    assert placed(1, 3, tensor("lab"))[0].hosts == (2, 0, 1)


@pytest.mark.parametrize(
    ("gpus", "env", "on_device"), [(1, TENSOR_CARTPOLE, True), (0, TENSOR_CARTPOLE, False), (1, "CartPole-v1", False)]
)
def test_the_replay_follows_tensor_shards_onto_the_gpu(gpus, env, on_device):
    placement, job = placed(gpus, 1, env, "dqn")
    assert (job.replay.on_device, placement.actors) == (on_device, int(not on_device))
    assert (job.resources.device, job.resources.precision) == (("cuda", "tf32") if gpus else ("cpu", "fp32"))


@pytest.mark.parametrize(
    ("gpus", "resources", "message"),
    [
        (0, {"device": "cuda"}, "the cluster has no GPU; set resources.device=cpu"),
        (1, {"learners": 2}, "2 learners need a GPU each, and the cluster has 1"),
        (2, {"learners": 2, "actors": 0}, "need a process each"),
        (2, {"gpus_per_actor": 0.6}, "don't fit on 2 GPUs"),
        (1, {"gpus_per_actor": 0.5, "colocate": False}, "don't fit on 1 GPUs"),
    ],
)
def test_more_gpus_than_there_are_is_refused(gpus, resources, message):
    with pytest.raises(JobError, match=message):
        placed(gpus, **resources)
