"""A run folder may use the user's code, and needs consent for what it has brought along."""

import contextlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from rig import HELPERS, small_job, toy, train

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.api.export import export
from trouper.spec.draft import Draft
from trouper.storage.run_folder import RunFolder

PLANTED = """
import gymnasium, os, torch
open(os.environ["WITNESS"], "w").close()
make = lambda: gymnasium.make("CartPole-v1")
class Encoder(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
    def forward(self, observations):
        return observations["obs"]
"""
CALLS = [
    evaluate_run,
    trouper.load_policy,
    lambda run, **more: export(run, Path("policy.onnx"), **more),
    lambda run, **more: trouper.resume(run, "more", overrides=["steps=64"], progress=False, **more),
    lambda run, **more: trouper.resume(run, overrides=["steps=64"], progress=False, **more),
]


@pytest.fixture
def witness(monkeypatch, tmp_path):
    """It exists once the planted module has been imported. A project with a run is in `project`."""
    monkeypatch.setenv("WITNESS", str(file := tmp_path / "imported"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("project").mkdir()
    Path("project/planted.py").write_text(PLANTED)
    job = small_job({"factory": "planted:make"}, steps=32, network={"encoder": "planted:Encoder"})
    Path("project/job.json").write_text(json.dumps(job))
    train("project/job.json", "project/run")
    del sys.modules["planted"]
    file.unlink()
    yield file
    sys.modules.pop("planted", None)


@pytest.fixture
def as_another_user(monkeypatch, tmp_path, witness):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))


def rewrite(run, **keys):
    folder = RunFolder(run)
    checkpoint = folder.checkpoints.latest()
    text = Draft.from_text(checkpoint.policy.job, "job").override(keys).text()
    shutil.rmtree(folder.checkpoints.folder)
    folder.checkpoints.save(replace(checkpoint, policy=replace(checkpoint.policy, job=text, run_folder=None)), 1)
    folder.write_job(text)
    (folder.path / "provenance.json").unlink()


def require_refusal(run, witness, calls=CALLS):
    for call in calls:
        with pytest.raises(trouper.JobError, match=r"would import or open .*--trust-code"):
            call(run)
    assert not witness.exists()


@pytest.mark.usefixtures("as_another_user")
def test_a_strangers_project_needs_consent(witness):
    Path("project").rename("download")
    require_refusal("download/run", witness)
    with contextlib.chdir("download/run"):
        require_refusal(".", witness)
    for call in CALLS:
        call("download/run", trust_code=True)
    assert witness.exists()


@pytest.mark.parametrize("place", ["{here}/theirs/lib", "theirs/lib", "/proc/self/cwd/theirs/lib"])
def test_code_inside_a_run_folder_needs_consent_however_it_is_named(witness, place):
    Path("project/run").rename("theirs")
    Path("project").rename("theirs/lib")
    rewrite("theirs", module_paths=[place.format(here=Path.cwd())])
    require_refusal("theirs", witness)


def test_a_run_folder_is_no_package_and_no_working_folder_to_import_from(witness, monkeypatch):
    Path("project/run").rename("theirs")
    Path("project/planted.py").rename("theirs/planted.py")
    shutil.copytree("theirs", "other")
    rewrite("theirs", **{"env.factory": "theirs.planted:make", "network.encoder": "theirs.planted:Encoder"})
    require_refusal("theirs", witness)
    monkeypatch.chdir("other")
    require_refusal(".", witness)


@pytest.mark.parametrize(
    "env",
    [
        {"factory": "os:system", "kwargs": {"command": "true"}},
        {"factory": "gymnasium:os.system", "kwargs": {"command": "true"}},
        {"factory": "numpy.f2py:compile", "kwargs": {"source": "touch imported"}},
        {"id": "CartPole-v1", "kwargs": {"render_mode": "${env:HOME}"}},
    ],
)
def test_a_strangers_job_runs_no_command_and_reads_no_variable(tmp_path, env):
    train(small_job("CartPole-v1", steps=32))
    rewrite("run", env=env)
    require_refusal("run", tmp_path / "imported", CALLS[:1] + CALLS[3:])


def test_a_run_with_no_record_of_its_owner_may_give_a_sentence_to_an_env_from_elsewhere(monkeypatch, tmp_path):
    train(small_job(toy("Guarded", url="pick up:open-sesame@the cube"), steps=32))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    monkeypatch.setenv("PYTHONPATH", str(HELPERS))
    assert evaluate_run("run").episodes


def test_a_users_own_run_opens_in_a_copy_of_its_project(witness):
    Path("project").rename("copy")
    for call in CALLS:
        call("copy/run")
    assert "copy" in sys.modules["planted"].__file__


@pytest.mark.usefixtures("as_another_user")
def test_a_run_with_no_record_of_its_owner_opens_where_it_was_trained_and_from_within_its_project(monkeypatch):
    assert evaluate_run("project/run").episodes
    Path("project").rename("copy")
    monkeypatch.chdir("copy")
    assert evaluate_run("run").episodes
