import json
import shutil
from pathlib import Path

import pytest
from rig import rows, small_job, summary, timeless_rows, toy, train

import trouper
from trouper.storage import checkpoints
from trouper.storage.run_folder import RunFolder

JOB = small_job(toy("Wanderer"), checkpoint={"every_steps": 64})


def saved(run="run"):
    return sorted(Path(run, "checkpoints").glob("step-*"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


def test_only_the_newest_are_kept_and_they_hold_no_pickle():
    train(JOB)
    assert [int(path.name[5:]) for path in saved()] == [128, 192, 256]
    assert {path.name for path in saved()[0].iterdir()} == {"manifest.json", "weights.safetensors", "state.safetensors"}
    assert json.loads((saved()[0] / "manifest.json").read_text())["format_version"] == 3


@pytest.mark.parametrize("name", ["manifest.json", "weights.safetensors", "state.safetensors"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:50])])
def test_a_damaged_checkpoint_falls_back_with_a_warning_and_the_result_is_the_same(name, damage, caplog):
    expected, expected_rows = train(JOB).weights_sha256, timeless_rows("run")
    damage(saved()[-1] / name)
    with open("run/metrics.jsonl", "a") as torn:
        torn.write('{"env_ste')
    assert trouper.resume("run", progress=False).weights_sha256 == expected
    assert "step-000000000256 is damaged" in caplog.text
    assert timeless_rows("run") == expected_rows
    assert len(list(Path("run/checkpoints").glob("damaged-*/step-*"))) == 1


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda path: flip_a_bit(path / "manifest.json")])
def test_with_no_good_checkpoint_a_resume_fails_and_changes_nothing(damage):
    train(JOB)
    before = rows("run")
    for path in saved():
        damage(path)
    with pytest.raises(trouper.RunError, match="no usable checkpoint"):
        trouper.resume("run", progress=False)
    assert rows("run") == before


def test_a_newer_format_is_refused_rather_than_passed_over(monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(checkpoints, "FORMAT_VERSION", 4)
        train(JOB)
    with pytest.raises(trouper.JobError, match=r"format version 4.*upgrade"):
        trouper.load_policy("run")


def test_a_write_that_fails_leaves_the_previous_checkpoint_usable(monkeypatch):
    expected = train(JOB, "unbroken").weights_sha256
    write = checkpoints.write_durably

    def fill_the_disk(path, content):
        write(Path("/dev/full") if saved() and path.name == "state.safetensors" else path, content)

    with monkeypatch.context() as full:
        full.setattr(checkpoints, "write_durably", fill_the_disk)
        with pytest.raises(trouper.RunError, match="can't write to"):
            train(JOB)
    assert (len(saved()), summary("run")["status"]) == (1, "failed")
    assert trouper.resume("run", progress=False).weights_sha256 == expected


def test_an_existing_folder_is_never_overwritten_but_an_empty_one_is_used():
    Path("run").mkdir()
    train(JOB)
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for out, cause in [("run", "already holds a run"), ("notes", "not empty"), ("notes/mine.txt", "can't use")]:
        with pytest.raises(trouper.JobError, match=cause):
            train(JOB, out)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_two_writers_cannot_share_a_folder():
    train(JOB)
    with RunFolder("run").claimed(), pytest.raises(trouper.JobError, match="another process"):
        trouper.resume("run", overrides={"steps": 512})
