"""Runs of release 0.1.0 with each algorithm and with users' code, in `algorithms/`. They are never made again.

`expected.json` has what that release's policies gave. Where a resume draws no random numbers in the learner, it also
has some of the weights that the release's own resume ended with.
"""

import json
import shutil
from pathlib import Path

import pytest
from rig import Rig

import trouper
from trouper.arrays import mapped
from trouper.storage import migrations
from trouper.storage.run_folder import RunFolder

SAMPLES = Path(__file__).with_name("algorithms")
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _samples(monkeypatch):
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "minari")


@pytest.mark.parametrize("run", EXPECTED)
def test_it_acts_as_it_did_and_resumes(run):
    policy, expected = trouper.load_policy(run), EXPECTED[run]
    act = policy.act if len(expected["output"]) == 1 else policy.probabilities
    assert act(expected["observation"]) == pytest.approx(expected["output"], abs=1e-5)
    assert trouper.resume(run, overrides={"steps": 160}, progress=False).env_steps >= 160
    if "resumed_weights" in expected:
        weights = RunFolder(run).checkpoints.policy(None).weights.array("policy.1.weight")
        assert weights.flatten() == pytest.approx(expected["resumed_weights"], abs=2e-6)


def arrays_in(state):
    found = []
    mapped(lambda own: found.append(own.tobytes()) if hasattr(own, "tobytes") else None, state)
    return found


@pytest.mark.parametrize("run", EXPECTED)
def test_every_array_of_its_algorithm_reaches_the_learner(run, monkeypatch):
    checkpoints, learner = RunFolder(run).checkpoints, Rig(f"{run}/job.yaml").learner
    latest = checkpoints.latest()
    learner.load(latest.state["learner"], latest.policy.weights)
    monkeypatch.setattr(migrations, "from_version_2", lambda state: state)
    before, after = (
        arrays_in([own["algorithm"] for own in state.get("policies", {"": state}).values()])
        for state in (checkpoints.latest().state["learner"], learner.state())
    )
    assert len(before) >= 3
    assert all(after.count(array) >= before.count(array) for array in before)
