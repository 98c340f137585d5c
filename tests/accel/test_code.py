import pickle
import subprocess
import sys

import pytest

from trouper.accel.kernels.code import Cpu, this_cpu

HARDENED = """
import ctypes, sys
from trouper.accel.kernels.code import Code, this_cpu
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
