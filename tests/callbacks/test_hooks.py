"""What a callback sees, logs and stops, and what happens when it fails."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from level_envs import Raiser, SavedRaiser, Walk
from rig import command, replay_job, rows, small_job, summary, timeless_rows, toy, write_job

import trouper
from trouper.service.jobs.errors import NotAllowed
from trouper.service.jobs.permissions import Permissions
from trouper.spec.draft import Draft

JOB, ROUND = small_job(toy("Walk", module="level_envs")), 32


def train(callbacks, out="run", job=JOB, **overrides):
    return trouper.train(job, out, callbacks=callbacks, overrides=overrides, progress=False)


def resume(callbacks, run="run", **overrides):
    return trouper.resume(run, callbacks=callbacks, overrides=overrides, progress=False)


class Recorder:
    def __init__(self):
        self.seen = []

    def on_start(self, run):
        self.seen.append(("start", run.env_steps, dict(run.metrics)))

    def on_round(self, run):
        self.seen.append(("round", run.env_steps, dict(run.metrics)))

    def on_evaluation(self, run):
        self.seen.append(("evaluation", run.env_steps, dict(run.metrics)))

    def on_end(self, run):
        self.seen.append(("end", run.env_steps, {}))


def test_hooks_come_in_order_with_the_rounds_metrics_and_change_no_weight():
    evaluation = {"every_steps": 3 * ROUND, "episodes": 1}
    result = train([recorder := Recorder()], steps=4 * ROUND, evaluation=evaluation)
    assert [(hook, steps // ROUND) for hook, steps, _ in recorder.seen] == [
        *[("start", 0), ("round", 1), ("round", 2), ("round", 3), ("evaluation", 3)],
        *[("round", 4), ("evaluation", 4), ("end", 4)],
    ]
    by_step = {row["env_steps"]: row for row in result.metrics()}
    for hook, steps, metrics in recorder.seen[1:-1]:
        assert ("eval_return" in metrics) == (hook == "evaluation")
        assert {"episode_return", "policy_loss", "episodes"} <= metrics.keys()
        assert metrics == pytest.approx({name: by_step[steps][name] for name in metrics})
    assert result.weights_sha256 == train([], "plain", steps=4 * ROUND).weights_sha256


def test_logs_reach_the_rows_and_later_callbacks():
    def first(run):
        run.log("mine/rounds", np.int64(run.rounds))
        run.log("nothing", float("nan"))

    result = train([first, lambda run: run.log("twice", 2 * run.metrics["mine/rounds"])])
    assert [(row["mine/rounds"], row["twice"]) for row in result.metrics()] == [(n, 2 * n) for n in range(1, 9)]
    assert not any("nothing" in row for row in result.metrics())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("env_steps", 1, "run's own metrics"), ("x", "high", "one number"), ("x", [1, 2], "one number"), ("", 1, "name")],
)
def test_a_bad_log_is_refused(name, value, message):
    with pytest.raises(trouper.RunError, match=message):
        train([lambda run: run.log(name, value)])


def test_the_current_policy_is_that_of_the_checkpoint_and_has_its_critics():
    found, obs, action = {}, np.ones(3, np.float32), np.ones(1, np.float32)

    def watch(run):
        policy = run.policy()
        found[run.env_steps] = policy.act(obs), policy.q_values(obs, action), run.policy()

    result = train([watch], job=replay_job("sac", "Pendulum-v1"), steps=3 * ROUND)
    (action_then, value, policy), saved = found[result.env_steps], trouper.load_policy(result)
    assert (action_then, value) == (saved.act(obs), saved.q_values(obs, action))
    assert found[2 * ROUND][0] != action_then
    assert trouper.evaluate(policy, episodes=1) == trouper.evaluate(result, episodes=1)
    with pytest.raises(ValueError, match="ask for q_values in the callback"):
        policy.q_values(obs, action)


class Stopper(SavedRaiser):
    def __init__(self, after):
        super().__init__()
        self.after = after

    def on_round(self, run):
        super().on_round(run)
        if self.calls >= self.after:
            run.stop("enough")


def test_a_stop_ends_the_run_and_a_resume_asks_again():
    stopped = train([Stopper(3), recorder := Recorder()], evaluation={"episodes": 1})
    assert (stopped.status, stopped.reason, stopped.env_steps) == ("succeeded", "enough", 3 * ROUND)
    assert [hook for hook, _, _ in recorder.seen[-3:]] == ["round", "evaluation", "end"]
    again = resume([Stopper(3), Recorder()])
    assert (again.reason, again.weights_sha256) == ("enough", stopped.weights_sha256)
    going_on, whole = resume([Stopper(99)]), train([Stopper(99)], "whole")
    assert (going_on.reason, going_on.weights_sha256, going_on.exact) == ("steps", whole.weights_sha256, True)


@pytest.mark.parametrize("base", [Raiser, SavedRaiser])
@pytest.mark.parametrize("is_the_same_object", [False, True])
def test_one_that_raises_fails_the_run_after_a_checkpoint_from_which_a_resume_is_exact(base, is_the_same_object):
    class Flaky(base):
        def on_round(self, run):
            super().on_round(run)
            if run.rounds == 3 and Path("broken").exists():
                raise KeyError("my own mistake")

    whole = train([Flaky(), Raiser()], "whole", **{"rollout.lag": 1})
    Path("broken").touch()
    with pytest.raises(trouper.RunError, match=r"(?s)Flaky, step 96: on_round.*test_hooks\.py.*my own mistake.*saved"):
        train(callbacks := [Flaky(), Raiser()], **{"rollout.lag": 1})
    assert (summary("run")["status"], summary("run")["env_steps"]) == ("failed", 3 * ROUND)
    assert Path("run/checkpoints/step-000000000096").is_dir()
    with pytest.raises(trouper.RunError, match="my own mistake"):
        resume([Flaky(), Raiser()])
    Path("broken").unlink()
    result = resume(callbacks if is_the_same_object else [Flaky(), Raiser()])
    assert (result.weights_sha256, result.inexact_reasons) == (whole.weights_sha256, [])


def test_the_same_object_goes_on_exactly_after_a_failure_that_saved_nothing():
    def poison(run):
        if run.rounds == 6 and not Path("once").exists():
            Path("once").touch()
            run.call_envs("pay_once", np.array([np.nan]))

    callback, job = Raiser(), JOB | {"checkpoint": {"every_steps": 4 * ROUND}}
    with pytest.raises(trouper.RunError, match="non-finite"):
        train([callback, poison], job=job)
    assert callback.calls == 4
    resume([callback, poison], **{"stop.at_step": 7 * ROUND})
    assert resume([Raiser(), poison], stop={}).weights_sha256 == train([Raiser()], "whole").weights_sha256


def test_an_evaluation_that_is_made_only_because_the_run_ends_leaves_no_trace():
    class OnEvaluation:
        count = 0

        def on_evaluation(self, run):
            self.count += 1
            run.call_envs("bump", self.count)

    job = JOB | {"evaluation": {"every_steps": 2 * ROUND, "episodes": 1}}
    train([OnEvaluation()], job=job, steps=3 * ROUND)
    whole = train([OnEvaluation()], "whole", job=job)
    assert resume([OnEvaluation()], steps=8 * ROUND).weights_sha256 == whole.weights_sha256


def test_a_resume_says_which_callback_is_missing():
    train([Raiser()], steps=ROUND)
    with pytest.raises(trouper.JobError, match=r"callbacks\[0] was a Python object \(Raiser\).*callbacks=\[\.\.\.]"):
        resume(None, steps=2 * ROUND)
    assert trouper.evaluate("run", episodes=1).lengths == [11]


def test_a_job_file_names_callbacks_and_the_command_resumes_them():
    Path("mine.py").write_text("def note(run, name):\n    run.log(name, run.rounds)\n")
    job = JOB | {"callbacks": ["level_envs:Raiser", {"name": "mine:note", "kwargs": {"name": "n"}}]}
    trouper.train(write_job(job), "whole", progress=False)
    trouper.train("job.json", "run", overrides={"stop.at_step": 100}, progress=False)
    done = command("resume", "run", "stop={}")
    assert done.returncode == 0, done.stderr
    assert timeless_rows("run") == timeless_rows("whole")
    assert rows("run")[-1]["n"] == 8


class Stepwise:
    def _on_step(self):
        pass


class Misspelled:
    def on_rounds(self, run):
        pass


class Unspaced:
    def onround(self, run):
        pass


async def awaited(run):
    pass


class HalfSaved:
    def state_dict(self):
        return {}


class Unsaveable(SavedRaiser):
    def state_dict(self):
        return {"rest": iter(())}


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Stepwise, "_on_step would never be called. The methods are: on_start"),
        (Misspelled(), "did you mean on_round"),
        (Unspaced, "did you mean on_round"),
        (awaited, "no async"),
        (HalfSaved, "both state_dict and load_state_dict"),
        (Unsaveable, "state_dict can't be saved"),
        (lambda run, more: 0, "must take one argument"),
        ("level_envs:Raisr", "did you mean Raiser"),
        ("Curriculum", "must be module:name"),
        (Stopper, "missing 1 required positional argument"),
        (np.zeros(2), "callbacks"),
    ],
)
def test_a_bad_callback_is_refused_before_anything_is_trained(callback, message):
    with pytest.raises(trouper.JobError, match=message):
        train([callback])
    assert not Path("run").exists()


def test_a_server_and_a_strangers_run_treat_callbacks_as_code():
    job = Draft.of({"env": "CartPole-v1", "callbacks": [{"name": "os:system", "kwargs": {"command": "touch x"}}]}).job()
    with pytest.raises(NotAllowed, match=r"callbacks\[0] imports 'os'"):
        Permissions().require(job, has_code=False)
    mine = Draft.of({"env": "CartPole-v1", "callbacks": [{"level_envs:Raiser": {"log_dir": "/etc"}}]}).job()
    with pytest.raises(NotAllowed, match="names a path"):
        Permissions(modules=("level_envs",)).require(mine, has_code=False)
    train([], steps=ROUND)
    with Path("run/job.yaml").open("r+") as file:
        text = file.read().replace("callbacks: []", f"callbacks: {json.dumps(job.model_dump()['callbacks'])}")
        file.seek(0)
        file.write(text)
    with pytest.raises(trouper.JobError, match="--trust-code"):
        resume(None, steps=2 * ROUND)
    assert not Path("x").exists()


def test_a_call_that_is_made_again_sees_what_earlier_callbacks_logged():
    def score(run):
        run.log("score", run.rounds)

    def reader(run):
        if run.rounds == 3 and Path("stop").exists():
            run.stop()
        run.call_envs("bump", run.metrics["score"])

    whole = train([score, reader], "whole")
    Path("stop").touch()
    train([score, reader])
    Path("stop").unlink()
    result = resume([score, reader])
    assert (result.weights_sha256, result.inexact_reasons) == (whole.weights_sha256, [])


def test_one_that_hands_the_run_to_others_is_seeded_and_saved():
    class Late:
        count = 0

        def on_round(self, run):
            self.count += 1
            if self.count == 6:
                run.call_envs("bump", np.random.randint(1, 1000))

    class Several:
        def __init__(self, *callbacks):
            self.callbacks = callbacks

        def on_round(self, run):
            for callback in self.callbacks:
                callback.on_round(run)

    whole = train([Several(Late())], "whole")
    train([Several(Late())], steps=4 * ROUND)
    result = resume([lambda run: run.log("a", 1), Several(Late())], steps=8 * ROUND)
    assert (result.weights_sha256, result.inexact_reasons) == (whole.weights_sha256, [])
    assert result.mean_return > 0


def test_changing_a_variable_that_the_env_uses_is_refused():
    settings = {"level": 0}
    job = JOB | {"env": {"factory": lambda: (settings["level"], Walk())[1]}}
    with pytest.raises(trouper.RunError, match=r"changed a variable that the env's code uses.*call_envs"):
        train([lambda run: settings.update(level=1)], job=job)
    assert train([lambda run: run.log("level", settings["level"])], "reads", job=job).exact


STATE = {"level": 0}


def raise_in_a_global(run):
    STATE["level"] += 1
    run.call_envs("bump", STATE["level"])


@pytest.mark.parametrize("is_kept", [False, True])
def test_state_in_a_modules_variable_is_exact_only_while_it_is_kept(is_kept):
    train([raise_in_a_global], steps=2 * ROUND)
    STATE["level"] *= is_kept
    assert resume(None, steps=4 * ROUND).exact == is_kept


def test_a_resume_notices_a_partials_arguments_and_takes_the_same_closure():
    level = 0

    def bump(run, step):
        nonlocal level
        level += step
        run.call_envs("bump", level)

    train([partial(bump, step=1)], steps=2 * ROUND)
    assert resume([partial(bump, step=1)], steps=3 * ROUND).exact
    assert "bump has changed" in resume([partial(bump, step=5)], steps=4 * ROUND).inexact_reasons[0]


def test_one_that_raises_in_the_last_round_is_called_again():
    def last(run):
        if run.rounds == 8:
            Path("seen").write_text(Path("needed").read_text())

    with pytest.raises(trouper.RunError, match="needed"):
        train([last])
    with pytest.raises(trouper.RunError, match="needed"):
        resume([last])
    Path("needed").write_text("yes")
    result = resume([last])
    assert (result.status, result.reason, result.env_steps) == ("succeeded", "steps", 8 * ROUND)
    assert Path("seen").read_text() == "yes"


class Keeper:
    def on_start(self, run):
        self.run = run

    def on_round(self, run):
        self.run.stop()


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Keeper, "kept from an earlier call"),
        (lambda run: run.call_envs("set_wrapper_attr", "levle", 1), "no attribute 'levle'.*level"),
    ],
)
def test_a_request_that_would_do_nothing_fails(callback, message):
    with pytest.raises(trouper.RunError, match=message):
        train([callback])
