import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Counter

from trouper import Job, JobError
from trouper.recipes import recipes
from trouper.spec import syntax
from trouper.spec.draft import Draft, job_text

PLAIN = "env: CartPole-v1\nalgorithm:\n  name: ppo\n  lr: 3e-4\nsteps: 1e6\n"
AS_DATA = {"env": "CartPole-v1", "algorithm": {"name": "ppo", "lr": 0.0003}, "steps": 1000000}


def load(content, *overrides):
    Path("job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Draft.of("job.yaml").override(overrides).job()


def refusal(content, *overrides):
    with pytest.raises(JobError) as caught:
        load(content, *overrides)
    return str(caught.value)


def test_exponents_are_numbers_everywhere_and_quoted_ones_stay_text():
    job = load("env: {id: X, kwargs: {a: 3e-4, b: [1E3], c: '3e-4', d: 010, e: 1:30, on: no, f: {7: 2026-01-02}}}")
    assert job.env.kwargs == {
        "a": 0.0003,
        "b": [1000],
        "c": "3e-4",
        "d": 10,
        "e": "1:30",
        "on": False,
        "f": {7: "2026-01-02"},
    }
    assert load(PLAIN).algorithm.lr.start == 0.0003


@pytest.mark.parametrize("steps", ["1e6", "1_000_000", "1M", "1000k", "1.0e+6", "1000000.0", "'1000000'", "0.001B"])
def test_a_million_steps(steps):
    assert load(f"env: X\nsteps: {steps}").steps == load("env: X", f"steps={steps}").steps == 1_000_000


@pytest.mark.parametrize("steps", ["1.5", "true", "0", "-5", ".inf", ".nan", "1e400", "many", "[1]", "", "1,000"])
def test_steps_that_are_not_a_positive_whole_number_are_refused(steps):
    assert refusal(f"env: X\nsteps: {steps}").startswith("job.yaml:2: steps must be")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("ppo", "PPO"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        ("\ufeff" + PLAIN).encode("utf-16-be"),
        f"---\n# café\n{PLAIN}network:\nrollout:\n...\n",
        json.dumps(AS_DATA, indent="\t"),
        json.dumps(AS_DATA, separators=(",", ":")),
        "env: CartPole-v1\nalgorithm: {<<: {lr: 1, name: ppo}, lr: 3e-4}",
    ],
)
def test_ways_of_saving_the_same_job(content):
    assert load(content) == Job(**AS_DATA)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (PLAIN.replace("lr:", "learning_rte:"), ["job.yaml:4:", "learning_rte", "did you mean algorithm.lr?"]),
        (PLAIN.replace("lr:", "gama:"), ["job.yaml:4:", "did you mean algorithm.gamma?"]),
        (PLAIN.replace("lr:", "batch_size:"), ["job.yaml:4:", "batch_size", "algorithm.minibatches"]),
        (PLAIN.replace("lr:", "warmup_steps:"), ["job.yaml:4:", "a setting of sac", "keys of ppo"]),
        (PLAIN.replace("lr:", "rho_clip:"), ["job.yaml:4:", "a setting of impala"]),
        (PLAIN + "steps: 5", ["job.yaml:6:", "duplicate key steps", "line 5"]),
        (PLAIN + "gamma: 0.9", ["job.yaml:6:", "did you mean algorithm.gamma?"]),
        (PLAIN + "rollout.lag: 1", ["job.yaml:6:", "write `rollout:`"]),
        (PLAIN.replace("  lr", "\tlr"), ["job.yaml:4:", "tab"]),
        (PLAIN.replace("ppo", "pp0"), ["job.yaml:3:", "did you mean ppo?"]),
        (PLAIN.replace("3e-4", "fast"), ["job.yaml:4: algorithm.lr must be a finite number", "'fast'"]),
        (PLAIN.replace("3e-4", "-1"), ["job.yaml:4: algorithm.lr must be at least 0"]),
        (PLAIN.replace("3e-4", "{start: 1}"), ["job.yaml:4: algorithm.lr.end is required"]),
        (PLAIN.replace("3e-4", "{start: 1, end: 0}\n  adaptive_kl: 0.01"), ["job.yaml:2:", "not a schedule"]),
        (PLAIN + "network: {activation: tahn}", ["job.yaml:6:", "did you mean tanh?"]),
        (PLAIN + "network: {hidden: [64, 0]}", ["job.yaml:6: network.hidden[1] must be at least 1"]),
        (PLAIN + "resources: {actors: -1}", ["job.yaml:6: resources.actors must be auto, or a whole number"]),
        (PLAIN + "rollout: 5", ["job.yaml:6: rollout must be a section"]),
        (PLAIN + "---\nenv: Y", ["job.yaml:6:", "second document"]),
        (PLAIN + "seed: [1", ["job.yaml:6:", "not valid YAML"]),
        (PLAIN + "seed: \x00", ["job.yaml:6:", "U+0000"]),
        (PLAIN.encode("utf-16-be"), ["job.yaml:1:", "save the file as UTF-8"]),
        ((PLAIN + "# café").encode("latin-1"), ["job.yaml:6:", "save the file as UTF-8"]),
        (PLAIN.replace("name: ", "name:\u00a0"), ["line 3 has a no-break space"]),
        (f"```yaml\n{PLAIN}```", ["line 1 has a Markdown fence"]),
        ('{\n// mine\n"env": "X",\n// too\n"seed": 1}', ["//"]),
        ("enviroment: X", ["job.yaml:1:", "did you mean env?", "env is required"]),
        ("env: {id: X, factory: a:b}", ["job.yaml:1:", "either an id"]),
        ("env: !!python/object/apply:os.getcwd []", ["job.yaml:1:", "plain data"]),
        ("", ["job.yaml: is empty"]),
        ("- env", ["job.yaml:", "keys and values"]),
    ],
)
def test_a_bad_job_is_refused_with_its_place_and_cause(content, expected):
    message = refusal(content)
    assert [part for part in expected if part not in message] == [], message


def test_size_and_nesting_are_limited():
    assert "1 MiB" in refusal(PLAIN + "#" * 2**20)
    assert "32 levels" in refusal("env: " + "[" * 5000 + "]" * 5000)
    assert "32 levels" in refusal("env: &self [*self]")
    doubling = "\n".join(f"k{i}: &k{i} [{f'*k{i - 1}, ' * 9}0]" for i in range(1, 12))
    assert "100,000 values" in refusal(f"k0: &k0 0\n{doubling}")


def test_overrides_reach_into_short_forms_in_any_order():
    job = load(
        "env: X\nalgorithm: ppo", "algorithm.lr=1e-3", "algorithm=IMPALA", "env.kwargs.g=9", "network.hidden=[8]"
    )
    assert (job.algorithm.name, job.algorithm.lr.start, job.rollout.lag) == ("impala", 1e-3, 1)
    assert (job.env.id, job.env.kwargs, job.network.hidden) == ("X", {"g": 9}, (8,))


def test_a_bad_override_is_blamed_rather_than_the_file():
    assert refusal(PLAIN, "algorithm.lr=x").startswith("argument algorithm.lr=x: algorithm.lr must be")
    assert refusal(PLAIN, "rolout.lag=1").startswith(
        "argument rolout.lag=1: unknown key 'rolout'; did you mean rollout?"
    )


def test_python_callers_may_pass_classes_numpy_values_and_jobs():
    job = Draft.of({"env": {"factory": Counter, "kwargs": {"length": np.int64(4)}}, "seed": np.int64(1)}).job()
    assert (job.env.factory, job.env.kwargs, job.seed) == ("toy_envs:Counter", {"length": 4}, 1)
    impala = Job(env="X", algorithm={"name": "impala", "lr": 0.1})
    assert Draft.of(impala).job() == impala


def test_tuples_reach_the_env_as_tuples_also_from_the_written_job():
    kwargs = {"goal": (1, 2), "walls": [(0, 1)], "prizes": {(3, 4): 1.0}}
    job = Draft.of({"env": {"id": "X", "kwargs": kwargs}}).job()
    assert job.env.kwargs == load(job_text(job)).env.kwargs == kwargs


@pytest.mark.parametrize(("value", "on"), [("true", True), ("{}", True), ("off", False), ("null", False)])
def test_evaluation_can_be_switched(value, on):
    assert (load("env: X", f"evaluation={value}").evaluation is not None) == on


tricky = st.sampled_from(["1e3", "1_0", "no", "~", "", "010", "0x1F", "1:30", "<<", "=", "a: b", "#", "\t", ".5", "😀"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8) | tricky
plain_data = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky, inner, max_size=3), max_leaves=8
)


@given(plain_data)
def test_a_written_job_reads_back_the_same_here_and_in_plain_yaml(value):
    job = Job(env={"id": "X", "kwargs": {"value": value}}, algorithm={"lr": {"start": 1e-5, "end": 0}})
    assert Draft.from_text(job_text(job), "job").job() == job
    assert Job(**yaml.safe_load(job_text(job))) == job


def every_key(data, prefix=""):
    for name, value in data.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from every_key(value, f"{prefix}{name}.")


@pytest.mark.parametrize("value", [None, True, -1, 1e300, "x", [], [[]], {}, {"x": 1}, {1: 1}, {"name": []}])
@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3", "{name: dqn, distributional: true}"])
def test_any_value_at_any_key_is_a_job_or_a_clear_refusal(value, algorithm):
    refusals = {}
    for key in every_key(load(text := f"{{env: X, evaluation: true, algorithm: {algorithm}}}").model_dump()):
        try:
            load(text, f"{key}={json.dumps(value)}")
        except JobError as error:
            refusals[key] = str(error)
    assert refusals
    for key, message in refusals.items():
        assert message.startswith("argument " if "env" not in key else ("argument ", "job.yaml:1")), message


@pytest.mark.parametrize("name", recipes())
def test_recipes_are_valid(name):
    family = name.partition("-")[0]
    variants = {"apex": "dqn", "rainbow": "dqn", "a2c": "ppo", "league": "ppo", "mappo": "ppo", "ddpg": "td3"}
    variants |= {"rpo": "ppo", "rnd": "ppo", "redq": "sac", "droq": "sac", "qrdqn": "dqn", "r2d2": "dqn"}
    expected = "mmd" if name.startswith(("league-kuhn", "league-leduc")) else variants.get(family, family)
    assert Draft.of(name).job().algorithm.name == expected


def test_a_job_object_whose_league_is_off_has_none():
    assert Draft.of(Draft.of({"env": "X", "league": False}).job()).job().league is None


def test_json_escapes_of_wide_characters_are_joined():
    assert syntax.parse(json.dumps({"a": "😀"}), "job").data == {"a": "😀"}
