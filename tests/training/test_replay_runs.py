import shutil
from functools import partial
from pathlib import Path

import pytest
from rig import Rig, replay_job, rows, summary, timeless_rows, toy, train

import trouper
from trouper.api.training import check
from trouper.storage import segments
from trouper.training import plan

PRIORITIZED = {"prioritized": True, "shards": 3, "n_step": 3, "capacity": 200}


def resume(**overrides):
    return trouper.resume("run", overrides=overrides, progress=False)


def saved_segments():
    return sorted(Path("run/checkpoints/replay").glob("*"))


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(plan, "ReplayPlan", partial(plan.ReplayPlan, segment_bytes=400))


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize(
    ("name", "env", "keys"),
    [
        ("sac", "Pendulum-v1", {}),
        ("sac", toy("Wanderer", "NEXT_STEP"), {"replay": PRIORITIZED, "normalize": {"rewards": True}}),
        ("sac", "CartPole-v1", {"rollout": {"lag": 0}, "algorithm": {"warmup_steps": 0}}),
        ("td3", toy("Wanderer"), {"algorithm": {"policy_delay": 3}, "rollout": {"lag": 3}}),
        ("dqn", "CartPole-v1", {"replay": PRIORITIZED, "algorithm": {"target_interval": 7, "distributional": True}}),
        ("dqn", toy("stacked"), {"replay": PRIORITIZED, "algorithm": {"epsilon_spread": 2}}),
    ],
)
def test_a_run_in_parts_equals_the_straight_run(name, env, keys):
    job = replay_job(name, env, steps=420, **keys)
    straight = train(job, "straight")
    train(job, steps=70, checkpoint={"every_steps": 1})
    shutil.rmtree(sorted(Path("run/checkpoints").glob("step-*"))[-1])
    resume(steps=300, checkpoint={})
    result = resume(steps=420)
    assert (result.weights_sha256, result.updates, result.exact) == (straight.weights_sha256, straight.updates, True)
    assert timeless_rows("run") == timeless_rows("straight")


def test_a_resume_within_the_warm_up_equals_the_straight_run():
    job = replay_job("sac", toy("Wanderer"), algorithm={"warmup_steps": 200}, checkpoint={"every_steps": 32, "keep": 9})
    expected = train(job).weights_sha256
    for path in sorted(Path("run/checkpoints").glob("step-*"))[2:]:
        shutil.rmtree(path)
    assert resume().weights_sha256 == expected


@pytest.mark.parametrize("order", ["fixed", "arrival"])
@pytest.mark.parametrize(("warmup", "rate"), [(0, 0.29), (50, 2), (20, 0.01)])
def test_the_ratio_is_held_in_every_round_without_counting_filler(warmup, rate, order):
    keys = {"algorithm": {"warmup_steps": warmup, "updates_per_step": rate}, "rollout": {"order": order}}
    train(replay_job("dqn", toy("Counter", "NEXT_STEP", length=4), **keys))
    before = {"env_steps": 0, "updates": 0}
    for row in rows("run"):
        assert row["updates"] == max(0, row["env_steps"] - warmup) * round(100 * rate) // 100
        assert row["replay_size"] == row["env_steps"]
        ratio = 16 * (row["updates"] - before["updates"]) / (row["env_steps"] - before["env_steps"])
        assert row["samples_per_insert"] == pytest.approx(ratio)
        assert row["replay_samples_per_second"] == pytest.approx(ratio * row["replay_inserts_per_second"])
        round_seconds = (row["env_steps"] - before["env_steps"]) / row["steps_per_second"]
        assert row["learner_wait_seconds"] == pytest.approx(round_seconds * (1 - row["learner_busy"]))
        before = row


def test_the_summarys_rate_leaves_out_the_warm_up():
    result = train(replay_job("sac", "Pendulum-v1", steps=3200, algorithm={"warmup_steps": 3100}))
    assert result.steps_per_second <= max(row["steps_per_second"] for row in rows("run")[-3:]) + 0.1


@pytest.mark.usefixtures("small_segments")
def test_each_segment_is_written_once_and_removed_when_no_checkpoint_needs_it(monkeypatch):
    written, write = [], segments.replace_file
    monkeypatch.setattr(segments, "replace_file", lambda path, content: written.append(path) or write(path, content))
    keys = {"replay": {"capacity": 200}, "checkpoint": {"every_steps": 64, "keep": 2}}
    train(replay_job("td3", toy("Wanderer"), steps=1280, algorithm={"updates_per_step": 0.05}, **keys))
    assert len(written) == len(set(written)) >= 35
    assert 6 <= len(saved_segments()) <= 11
    assert {path.name for path in saved_segments()} == {path.name for path in written[-len(saved_segments()) :]}


@pytest.mark.usefixtures("small_segments")
def test_a_damaged_segment_falls_back_to_a_checkpoint_that_does_not_need_it(caplog):
    job = replay_job("td3", toy("Wanderer"), checkpoint={"every_steps": 128})
    train(job, steps=128)
    older = set(saved_segments())
    expected = resume(steps=256).weights_sha256
    min(set(saved_segments()) - older).write_bytes(b"torn")
    assert resume().weights_sha256 == expected
    assert "step-000000000256 is damaged (replay/" in caplog.text
    caplog.clear()
    assert resume(steps=300).exact
    assert "damaged" not in caplog.text


@pytest.mark.usefixtures("small_segments")
def test_a_run_whose_replay_is_lost_fails_unless_it_is_told_to_refill():
    train(replay_job("td3", toy("Wanderer"), length=2, checkpoint={"every_steps": 8, "keep": 99}))
    shutil.rmtree("run/checkpoints/replay")  # which the first checkpoints don't need
    with pytest.raises(trouper.RunError, match=r"step-000000000256 is damaged.*replay\.save=false"):
        resume(steps=512)
    assert rows("run")[-1]["env_steps"] == 256
    assert not resume(**{"steps": 512, "replay.save": False}).exact


@pytest.mark.usefixtures("small_segments")
def test_a_segment_that_cannot_be_written_fails_the_run(monkeypatch):
    monkeypatch.setattr(segments, "replace_file", lambda path, content: Path("/dev/full").write_bytes(content))
    with pytest.raises(trouper.RunError, match="can't write to"):
        train(replay_job("td3", toy("Wanderer")))
    assert not list(Path("run/checkpoints").glob("step-*"))


@pytest.mark.usefixtures("small_segments")
def test_without_a_saved_replay_a_resume_says_that_it_refills_and_acts_as_it_was_trained(caplog):
    job = replay_job("dqn", "Acrobot-v1", algorithm={"warmup_steps": 64, "epsilon": 0.1}, replay={"save": False})
    first = train(job)
    assert first.weights_sha256 == train(job, "saving", **{"replay.save": True}).weights_sha256
    assert not saved_segments()
    second = resume(steps=512)
    assert "refills" in caplog.text
    assert "refills" in summary("run")["inexact_reasons"][0]
    assert (second.updates, rows("run")[-1]["replay_size"]) == (2 * first.updates, 256)
    assert trouper.load_policy("run", checkpoint=256).probabilities([0.0] * 6).max() > 0.9


def test_a_non_finite_loss_stops_the_run_before_a_checkpoint():
    job = replay_job("sac", toy("Counter", reward=1e30), replay={"prioritized": True}, checkpoint={"every_steps": 1})
    with pytest.raises(trouper.RunError, match=r"non-finite .*value_loss"):
        train(job, **{"normalize.rewards": False})
    assert summary("run")["updates"] == 0


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("algorithm.warmup_steps=5000 steps=5000", ["algorithm.warmup_steps=5000: ", "before its first update"]),
        ("algorithm.updates_per_step=1e-9", ["before its first update", "change updates_per_step"]),
        ("algorithm.updates_per_step=0", ["must be above 0"]),
        ("algorithm.warmup_steps=5000 replay.capacity=1000", ["holds only 1,000"]),
        ("algorithm.batch_size=5000 replay.capacity=1000", ["algorithm.batch_size is 5,000"]),
        ("replay.capacity=50", ["replay.capacity=50: ", "raise it to 108"]),
        ("replay.capacity=1e12", ["replay.capacity=1e12: ", "needs 25,203.9 GiB"]),
        ("algorithm.batch_size=1M algorithm.updates_per_step=1000", ["GiB", "algorithm.updates_per_step"]),
        ("algorithm.target_entropy=3", ["no temperature can give", "0.693"]),
        ("algorithm.target_entropy=-1 env=CartPole-v1", ["between 0 and 0.693"]),
        ("algorithm.temperature=0", ["must be auto, or a number above 0"]),
        ("algorithm=dqn", ["dqn needs Discrete actions"]),
        ("algorithm=td3 env=CartPole-v1", ["td3 needs Box actions"]),
        ("algorithm=ddpg", ["td3 with critics: 1"]),
        ("algorithm=ppo replay.n_step=2", ["ppo has no replay"]),
        ("algorithm=ppo algorithm.tau=0.1", ["a setting of sac"]),
        ("algorithm.learning_starts=9", ["did you mean algorithm.warmup_steps?"]),
        ("algorithm.buffer_size=9", ["did you mean replay.capacity?"]),
        ("replay.prioritised=true", ["did you mean replay.prioritized?"]),
        ("normalize.values=true", ["normalize.rewards"]),
        ("algorithm=dqn algorithm.epsilon=2", ["algorithm.epsilon must be from 0 to 1"]),
        ("algorithm=dqn algorithm.gamma=1 algorithm.distributional=true env=CartPole-v1", ["set its low and high"]),
        ("env.action_bounds=[1,-1]", ["low below high"]),
        ("env.action_bounds=[5,6]", ["leaves out dimension 0's range, -2 to 2"]),
        ("env.action_bounds=[[0,0],[1,1]]", ["shape (1,)"]),
        ("env=CartPole-v1 env.action_bounds=1", ["is for Box actions"]),
    ],
)
def test_a_job_that_could_not_work_is_refused_with_its_cause(words, expected):
    for attempt in (check, partial(trouper.train, out="run")):
        with pytest.raises(trouper.JobError) as caught:
            attempt({"env": "Pendulum-v1", "algorithm": "sac"}, overrides=words.split())
        assert [part for part in expected if part not in str(caught.value)] == [], caught.value
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["sac", "td3"])
@pytest.mark.parametrize("actions", ["endless", "huge"])
@pytest.mark.parametrize("bounds", [2, [-2, 2], {"low": [-2, -2], "high": 2}])
def test_unbounded_actions_need_action_bounds(name, actions, bounds):
    job = replay_job(name, toy("Strict", actions=actions), steps=64)
    with pytest.raises(trouper.JobError, match=r"dimension 1 .*env\.action_bounds"):
        train(job)
    train(job, **{"env.action_bounds": bounds})
    assert resume(steps=96).exact
    action = trouper.load_policy("run")._spaces.action
    assert (action.low, action.high) == ((-1, -2), (1, 2))


def test_defaults_give_way_to_a_small_job_and_to_large_observations(caplog):
    train(
        {"env": "Pendulum-v1", "algorithm": "td3", "steps": 90, "replay": {"capacity": 120, "shards": 9}},
        **{"resources.actors": 0},
    )
    assert summary("run")["updates"] == 55
    assert "using 4 of 9 replay shards" in caplog.text
    large = replay_job("dqn", toy("stacked", side=600), replay={"share_frames": False})
    assert f"capacity: {2**32 // (4 * 600 * 15 + 7)}" in check(large)


@pytest.mark.parametrize(
    ("env", "keys", "warning"),
    [
        (toy("Counter", length=1), {"replay": {"capacity": 100}}, "dropping steps at 48"),
        (toy("Counter", reward=300), {"algorithm": {"distributional": {"high": 100}}}, "100% of the targets"),
        (toy("Counter"), {"replay": {"alpha": 1}}, "without replay.prioritized"),
        (toy("Counter"), {"shards": 1, "algorithm": {"epsilon_spread": 7}}, "one env shard"),
        (toy("Counter", length=9), {"replay": {"capacity": 100}, "algorithm": {"distributional": True}}, None),
    ],
)
def test_a_setting_that_is_not_doing_its_job_is_pointed_out_once(env, keys, warning, caplog):
    train(replay_job("dqn", env, **keys))
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_the_next_rounds_samples_are_drawn_before_this_round_is_learned_from():
    rig = Rig(replay_job("dqn", toy("Counter", length=10**6), algorithm={"warmup_steps": 0, "updates_per_step": 4}))
    rig.learn()
    (ahead,) = (draw.result() for draw in rig.feed._draws)
    assert len(ahead.ids) == 32 * 4 * 16
    given, learn = [], rig.learner.learn
    rig.learner.learn = lambda upcoming, rate_limiter, draw, *fragments: (
        given.append(draw) or learn(upcoming, rate_limiter, draw, *fragments)
    )
    rig.learn()
    assert given[0] is ahead
