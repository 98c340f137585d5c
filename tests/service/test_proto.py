import os
import subprocess
import sys
from pathlib import Path

from rig import ROOT

PROTO = ROOT / "proto"


def test_the_committed_stubs_are_those_that_the_proto_file_gives():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run([PROTO / "generate.sh", "."], env={**os.environ, "PATH": path}, check=True)
    made = sorted(Path().glob("trouper/v1/*"))
    assert len(made) == 4
    for file in made:
        assert file.read_text() == (ROOT / "src" / file).read_text(), "run `make stubs`"


def test_buf_lint_is_clean(program):
    done = subprocess.run([program("buf"), "lint", PROTO], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
