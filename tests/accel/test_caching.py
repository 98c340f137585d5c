from pathlib import Path

import numpy as np

from trouper.accel.kernels.caching import cached
from trouper.accel.kernels.code import Code
from trouper.accel.kernels.compiler import this_cpu


def test_a_kernel_is_compiled_again_only_if_its_file_is_damaged_or_cannot_be_trusted(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    written, folder = [], Path("cache/trouper/kernels")

    def adding(number):
        written.append(number)
        code = Code(this_cpu())
        (start,) = code.addresses(1)
        code.store(start, code.load(start, 1) + number, 1)
        return code.compiled()

    def in_a_new_process(number):
        cached(adding)(number)((values := np.ones(1, np.float32)).ctypes.data)
        assert values[0] == 1 + number
        return len(written)

    assert [in_a_new_process(number) for number in (2, 2, 3, 2)] == [1, 1, 2, 2]
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert [in_a_new_process(2), in_a_new_process(2)] == [3, 3]
    folder.chmod(0o777)
    assert in_a_new_process(2) == 4
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert in_a_new_process(2) == 5
