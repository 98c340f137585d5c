import subprocess
import sys

import pytest
from rig import ROOT, environment


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "Skipped"),
        (["--device=cpu", "--scale=0.001", "--repeats=1"], "| IMPALA's ResNet on Pong, steps/s | 3 times |"),
    ],
)
@pytest.mark.long
def test_the_benchmark_skips_without_a_gpu_and_its_code_runs(words, expected):
    words = [sys.executable, ROOT / "benchmarks/gpu.py", *words]
    done = subprocess.run(words, env=environment(CUDA_VISIBLE_DEVICES=""), capture_output=True, text=True)
    assert (done.returncode, expected in done.stdout) == (0, True), done.stderr
