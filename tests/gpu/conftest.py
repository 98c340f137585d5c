import os

import pretend_gpu
import pytest
import torch


@pytest.fixture
def real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, which only `make gpu` lets the tests see")


@pytest.fixture
def pretended(monkeypatch):
    with pretend_gpu.installed() as state:
        yield state
        monkeypatch.undo()  # Undone any later, a test's own patches would put the pretend GPU back.


@pytest.fixture
def gpu(request):
    """The real one under `make gpu`, and otherwise a pretend one."""
    request.getfixturevalue("real_gpu" if os.environ.get("TROUPER_TEST_GPU") else "pretended")
