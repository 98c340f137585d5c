import numpy as np
import pytest
from rig import Rig, small_job, toy, train

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.rollout.evaluation import evaluate
from trouper.spec.job import EvaluationSettings

X = np.zeros(1, np.float32)


def test_probabilities_honour_the_mask_and_are_what_sampling_follows():
    train(small_job(toy("Strict", mask="obs"), algorithm={"lr": 3e-4}))
    policy, observation = trouper.load_policy("run", seed=0), {"x": X, "action_mask": [1, 0, 1]}
    probabilities = policy.probabilities(observation)
    assert (probabilities[1], probabilities.sum()) == (0, pytest.approx(1))
    assert 0.02 < probabilities[0] < 0.45
    assert policy.act(observation) == 1
    assert policy.act(observation, mask=[0, 1, 0]) == 0
    samples = np.array([policy.act(observation, deterministic=False) for _ in range(3000)])
    assert (samples == -1).mean() == pytest.approx(probabilities[0], abs=0.03)


def test_a_forgotten_mask_is_pointed_out_once(caplog):
    train(small_job(toy("Strict", mask="info")))
    policy = trouper.load_policy("run")
    policy.act(X), policy.act(X)
    assert caplog.text.count("pass mask=") == 1


def test_an_untrained_policy_acts_at_the_middle_of_the_box():
    train(small_job(toy("Strict", actions="uneven"), algorithm={"lr": 0}, normalize={"observations": False}))
    assert trouper.load_policy("run").act([0.0]).tolist() == pytest.approx([0.5, 7.5], rel=0.04)


def test_bad_calls_name_their_cause():
    train(small_job(toy("Counter")))
    policy = trouper.load_policy("run")
    for call, message in [
        (lambda: policy.act(np.zeros((5, 1))), r"shape \(5, 1\)"),
        (lambda: policy.act([np.nan]), "non-finite"),
        (lambda: policy.act(X, mask=[0, 0]), "allows no action"),
        (lambda: policy.act(X, mask=[1]), r"each option of the action makes \(2,\)"),
        (lambda: trouper.load_policy("elsewhere"), "not a run folder"),
        (lambda: trouper.load_policy("run", name="blue"), "one policy"),
        (lambda: trouper.load_policy("run", checkpoint=7), "a step of: 256"),
        (lambda: trouper.load_policy("run", checkpoint="best"), "`evaluation` section"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP"])
def test_evaluation_plays_as_many_whole_episodes_as_asked(mode):
    train(small_job(toy("Wanderer", mode), envs=4))
    score = evaluate_run("run", ["evaluation.episodes=301"])
    assert (score.episodes, score.unfinished) == (301, 0)
    assert score.mean_length == pytest.approx(17, abs=1.3)  # lengths are uniform on 5..29


def test_evaluation_ends_an_endless_episode_and_says_so(caplog):
    train(small_job(toy("Counter", length=10**9)))
    assert evaluate_run("run", ["evaluation={episodes: 2, max_length: 50}"]).mean_return == 50
    assert "2 episodes were still going" in caplog.text


def test_evaluation_has_its_own_starts_and_changes_no_statistic(monkeypatch):
    import toy_envs

    seeds, reset = [], toy_envs.Sign.reset
    rig = Rig(small_job(toy("Sign"), shards=4, envs=4))
    monkeypatch.setattr(toy_envs.Sign, "reset", lambda env, seed: seeds.append(seed) or reset(env, seed=seed))
    rig.learn()
    trained_on, weights = len(seeds), rig.learner.weights()
    before = weights.sha256()
    evaluate(rig.plan.setup, rig.plan.trial(EvaluationSettings(episodes=200)), weights)
    assert len(set(seeds)) == len(seeds) >= trained_on + 200
    assert weights.sha256() == rig.learner.weights().sha256() == before
