import pickle
import subprocess
import sys

import pytest
from rig import small_job, train

from trouper.accel.kernels.compiler import Cpu, this_cpu

HARDENED = """
import ctypes, sys
from trouper.accel.kernels.code import Code
from trouper.accel.kernels.compiler import this_cpu
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, which systemd's MemoryDenyWriteExecute sets
    sys.exit(77)
Code(this_cpu()).compiled()()
"""


def test_another_machines_cpu_is_unpickled_as_this_one():
    assert pickle.loads(pickle.dumps(Cpu("bdver2", "+fma4", 8, 16))) == this_cpu()


@pytest.mark.skipif(sys.platform != "linux", reason="prctl is Linux's")
def test_a_ban_on_executable_memory_is_an_error_and_no_crash():
    done = subprocess.run([sys.executable, "-c", HARDENED], capture_output=True, text=True, check=False)
    if done.returncode == 77:
        pytest.skip("this kernel has no such ban")
    assert done.returncode == 1
    assert "RunError: this process may not make memory executable" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="prctl is Linux's")
def test_under_that_ban_a_policy_loads_and_a_job_without_kernels_trains():
    train(small_job("CartPole-v1", steps=1))
    train(small_job("CartPole-v1", steps=1, network={"memory": "gru"}), "recurrent")
    program = HARDENED.replace("Code(this_cpu()).compiled()()", "") + (
        "import trouper\n"
        "print(*(trouper.load_policy(run).act([0.0] * 4) in (0, 1) for run in ('run', 'recurrent')))\n"
        "print(trouper.train('run/job.yaml', 'plain', overrides=['resources.kernels=false']).status)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    if done.returncode == 77:
        pytest.skip("this kernel has no such ban")
    assert done.stdout.split() == ["True", "True", "succeeded"], done.stderr
