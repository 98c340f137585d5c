from pathlib import Path

import pytest
from rig import KUHN, command, replay_job, small_job, timeless_rows, train

import trouper
from trouper.algorithms.forking import fork
from trouper.api.export import export
from trouper.api.training import check

JOBS = {
    "ppo": small_job("Pendulum-v1"),
    "impala": small_job("CartPole-v1", algorithm="impala"),
    "sac": replay_job("sac", "Pendulum-v1", replay={"prioritized": True}),
    "td3": replay_job("td3", "Pendulum-v1"),
    "dqn": replay_job("dqn", "CartPole-v1", {"distributional": True}),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_fork_trains_resumes_and_exports_as_its_original_and_acts_without_its_file(name, caplog):
    original, own = train(JOBS[name], "original"), fork(name, Path(f"my_{name}.py"))
    train(JOBS[name], steps=128, **{"algorithm.name": own})
    resumed = trouper.resume("run", overrides={"steps": 256}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (original.weights_sha256, True)
    assert timeless_rows("run") == timeless_rows("original")
    assert "runs eagerly" not in caplog.text
    Path(f"my_{name}.py").write_text("raise SystemExit")
    observation = [0.5] * (4 if JOBS[name]["env"] == "CartPole-v1" else 3)
    assert trouper.load_policy("run").act(observation) == trouper.load_policy("original").act(observation)
    if name == "dqn":
        assert export("run", Path("policy.onnx"))


@pytest.mark.parametrize("name", ["ppo", "impala", "sac", "td3", "dqn"])
def test_a_fork_resolves_to_its_originals_defaults(name):
    job = {"env": "CartPole-v1" if name == "dqn" else "Pendulum-v1"}
    texts = [check(job | {"algorithm": own}) for own in (name, fork(name, Path("mine.py")))]
    first, second = (
        [line for line in text.split("module_paths")[0].splitlines() if "name:" not in line] for text in texts
    )
    assert first == second


@pytest.mark.long_after_the_first
@pytest.mark.parametrize("name", ["sac", "ppo", "dqn"])
def test_a_fork_gives_its_originals_weights_on_two_actors(name):
    done = command("fork", name, "forks/my.py")
    assert done.stdout == f"forks.my:{name.capitalize()}\n"
    keys = {"algorithm.name": done.stdout.strip(), "resources.actors": 2}
    assert train(JOBS[name], **keys).weights_sha256 == train(JOBS[name], "original").weights_sha256


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("ppo", small_job(KUHN, algorithm="ppo", league={"scheme": "alphastar", "snapshot_every_steps": 64})),
        ("mmd", small_job(KUHN, league={})),
        ("sac", replay_job("sac", "Pendulum-v1", resources={"actors": 0, "learners": 2})),
    ],
)
def test_a_fork_trains_a_league_and_with_several_learners(name, job):
    own = fork(name, Path("forked.py"))
    assert train(job, **{"algorithm.name": own}).weights_sha256 == train(job, "original").weights_sha256


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("pop", "mine.py", "did you mean ppo?"),
        ("ppo", "taken.py", "File exists; choose another name"),
        ("ppo", "my-ppo.py", "couldn't import"),
        ("ppo", "mine.txt", "couldn't import"),
        ("ppo", "torch.py", "would hide the module torch"),
        ("ppo", "random.py", "would hide the module random"),
        ("ppo", "taken.py/mine.py", "choose another"),
    ],
)
def test_a_bad_fork_is_refused_and_writes_nothing(name, file, message):
    Path("taken.py").write_text("mine")
    with pytest.raises(trouper.JobError, match=message):
        fork(name, Path(file))
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("taken.py", "mine")]
