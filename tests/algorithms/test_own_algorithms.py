from pathlib import Path

import pytest
from rig import KUHN, replay_job, rows, small_job, timeless_rows, train

import trouper
from trouper.api.training import check

TUNED = small_job("Pendulum-v1", algorithm={"name": "own_algorithms:Tuned"})


def test_a_config_has_its_own_keys_and_defaults_and_job_yaml_records_them(monkeypatch, caplog):
    monkeypatch.setenv("NOTE", "a secret")
    keys = {"algorithm.fade": {"start": 4, "end": 0}, "algorithm.note": "${env:NOTE}", "steps": 128}
    assert train(TUNED, **keys).updates == 4 * 2 * 4  # The declared epochs hold, where PPO's are 10 for Box actions.
    assert [(row["fade"], row["note"]) for row in rows("run")] == [(4, 8), (3, 8), (2, 8), (1, 8)]
    text = Path("run/job.yaml").read_text()
    assert all(line in text for line in ("mix: 0.5", "lr: 0.0005", "values: true", "${env:NOTE}"))
    assert "eagerly" not in caplog.text


def test_a_branch_may_change_only_the_keys_that_are_marked_and_they_take_effect():
    train(TUNED, steps=64)
    trouper.resume(
        "run", "branch", overrides={"steps": 96, "algorithm.mix": 0.25, "algorithm.clip": 0.1}, progress=False
    )
    assert rows("branch")[-1]["mix"] == 0.25
    with pytest.raises(trouper.JobError, match=r"can't change algorithm\.fade"):
        trouper.resume("run", "other", overrides={"steps": 96, "algorithm.fade": 1}, progress=False)
    with pytest.raises(trouper.JobError, match="add --out DIR"):
        trouper.resume("run", overrides={"steps": 96, "algorithm.mix": 1}, progress=False)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("algorithm=own_algorithms:Tuned algorithm.mixx=1", "'algorithm.mixx'; did you mean algorithm.mix?"),
        ("algorithm=own_algorithms:Tuned algorithm.mix=2", "argument algorithm.mix=2: algorithm.mix must be at most 1"),
        ("algorithm=own_algorithms:Tuned algorithm.fade=fast", "algorithm.fade must be a finite number"),
        ("algorithm=own_algorithms:Tuned replay.n_step=2", "has no replay"),
        ("algorithm=own_algorithms:Hoarder resources.learners=2", "use trouper.optim.Adam"),
        ("algorithm=own_algorithms:Unsaveable", "['lock'] holds a lock, which a checkpoint can't"),
        ("algorithm=own_algorithms:Tracker", "needs a method named update"),
    ],
)
def test_a_mistake_refuses_the_job(words, expected):
    with pytest.raises(trouper.JobError) as caught:
        check({"env": "CartPole-v1"}, words.split())
    assert expected in str(caught.value)


@pytest.mark.parametrize(("name", "learners"), [("Hoarder", 1), ("Counting", 1), ("Counting", 2)])
def test_state_of_any_kind_resumes_exactly_with_no_state_dict(name, learners):
    job = replay_job(f"own_algorithms:{name}", "Pendulum-v1", resources={"actors": 0, "learners": learners})
    straight = train(job, "straight")
    train(job, steps=128)
    assert trouper.resume("run", overrides={"steps": 256}, progress=False).weights_sha256 == straight.weights_sha256
    assert timeless_rows("run") == timeless_rows("straight")


def changing(how):
    job = replay_job("own_algorithms:Changing", "Pendulum-v1", network={"hidden": [8], "critic": {"batch_norm": True}})
    return job | {"algorithm": job["algorithm"] | {"how": how}}


@pytest.mark.parametrize("how", ["plain values", "modes", "a reset"])
def test_a_change_outside_any_state_dict_resumes_exactly(how, caplog):
    straight = train(changing(how), "straight")
    assert straight.weights_sha256 != train(changing(""), "unchanged").weights_sha256
    train(changing(how), steps=128)
    resumed = trouper.resume("run", overrides={"steps": 256}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (straight.weights_sha256, True)
    assert "exact" not in caplog.text


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("half a reset", "target_critics is no longer built as in its constructor"),
        ("another rate", "critic_optimizer is no longer built as in its constructor"),
        ("a late module", "later is no longer built as in its constructor"),
        ("a closure", "advance holds a function that has changed"),
        ("no seed", "generator has no seed"),
    ],
)
def test_state_that_a_resume_cannot_rebuild_is_warned_of_at_once_and_makes_it_inexact(how, reason, caplog):
    train(changing(how), steps=128)
    assert reason in caplog.text
    resumed = trouper.resume("run", overrides={"steps": 256}, progress=False)
    assert not resumed.exact
    assert [reason in own for own in resumed.inexact_reasons] == [True]


def test_a_network_that_no_optimiser_trains_is_warned_of(caplog):
    check(changing("no optimiser"))
    assert caplog.text.count("no optimiser of own_algorithms:Changing trains its") == 1
    assert "its dynamics" in caplog.text


@pytest.mark.parametrize(
    ("how", "job"),
    [
        ("a hook", small_job("Pendulum-v1")),
        ("a hook", small_job(KUHN, league="alphastar")),
        ("an attribute", small_job("CartPole-v1", network={"body": "own_networks:Annealed"}, rollout={"lag": 2})),
    ],
)
def test_a_learner_whose_policy_is_not_the_actors_stops_the_run(how, job):
    with pytest.raises(trouper.RunError, match="the actors and the learner compute different policies"):
        train(job, algorithm={"name": "own_algorithms:Meddler", "how": how})


def test_a_layer_added_to_the_policy_is_refused_and_a_module_added_beside_it_is_not():
    job = small_job("CartPole-v1", algorithm={"name": "own_algorithms:Meddler"})
    with pytest.raises(trouper.JobError, match=r"changes the model's policy\.1.*compute different policies"):
        train(job, "stopped", **{"algorithm.how": "a new layer"})
    train(job, network={"memory": "gru"}, **{"algorithm.how": "an extra head"})
    assert trouper.load_policy("run").act([0.0] * 4) in (0, 1)


def test_metrics_that_cannot_be_used_are_explained():
    with pytest.raises(trouper.RunError, match="its 'vector' is not; take its mean"):
        train(small_job("CartPole-v1", algorithm={"name": "own_algorithms:Meddler", "how": "a vector"}))
    with pytest.raises(trouper.RunError, match="must return 'td_errors'"):
        train(replay_job("own_algorithms:Hoarder", "Pendulum-v1", replay={"prioritized": True}), "other")
