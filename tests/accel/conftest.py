import pytest

from trouper.accel.kernels.compiler import this_cpu
from trouper.machine import one_thread


@pytest.fixture(params=[(16, 32), (8, 16), (4, 32)], ids=["as on AVX-512", "as on AVX2", "as on Arm"])
def cpu(request):
    """LLVM splits vectors that are too wide, so any machine can run the code that is written for another."""
    lanes, registers = request.param
    with one_thread():
        yield this_cpu()._replace(lanes=lanes, registers=registers)
