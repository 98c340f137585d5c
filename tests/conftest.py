import os
import shutil

import pytest
from hypothesis import settings

if not os.environ.get("TROUPER_TEST_GPU"):  # or `device: auto` would make results depend on the machine
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("long_after_the_first") and item.function in seen:
            item.add_marker("long")
        seen.add(item.function)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def with_state_and_cache_folders_of_its_own(tmp_path_factory, pytestconfig):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    # Every worker and every session shares the compiled kernels, which are named by their source.
    os.environ["XDG_CACHE_HOME"] = str(pytestconfig.rootpath / "build" / "test-cache")


@pytest.fixture(scope="session")
def program():
    """Finds a program, or skips. CI installs them all, so there a missing one fails."""

    def find(name):
        if path := shutil.which(name):
            return path
        if os.environ.get("TROUPER_REQUIRE_PROGRAMS"):
            pytest.fail(f"{name} is not installed")
        pytest.skip(f"needs the program {name}")

    return find


@pytest.fixture
def redis_server(program, tmp_path):
    from servers import Redis

    with Redis(program("redis-server"), tmp_path) as server:
        yield server
