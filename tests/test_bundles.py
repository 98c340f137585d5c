import io
import os
import zipfile
from pathlib import Path

import pytest

from trouper import bundles
from trouper.errors import JobError


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def test_a_bundle_holds_modules_and_data_but_no_secrets_environments_or_runs():
    kept = ["envs/__init__.py", "envs/maze.txt", "job.yaml"]
    for name in (*kept, ".env", ".git/config", "venv/pyvenv.cfg", "runs/a/events.jsonl", "envs/__pycache__/x.pyc"):
        (path := Path("code", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    bundles.unpack(content := bundles.pack("code"), Path("out"))
    assert sorted(path.read_text() for path in Path("out").rglob("*") if path.is_file()) == kept
    os.utime("code/job.yaml", (0, 0))
    assert bundles.pack("code") == content


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"../escaped": b""}, "outside its folder"),
        ({"/escaped": b""}, "outside its folder"),
        ({"zeros": bytes(bundles.MOST_UNPACKED_BYTES + 1)}, "too large"),
        (dict.fromkeys(map(str, range(bundles.MOST_FILES + 1)), b""), "too large"),
        (None, "send a zip archive"),
    ],
)
def test_a_bad_bundle_writes_nothing(files, words):
    with pytest.raises(JobError, match=words):
        bundles.unpack(zipped(files) if files else b"text", Path("out"))
    assert os.listdir() == []
