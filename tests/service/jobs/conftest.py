from contextlib import ExitStack, closing

import pytest

from trouper.service.jobs.redis_backend import RedisBackend
from trouper.service.jobs.sqlite_backend import SqliteBackend
from trouper.service.jobs.store import Store


@pytest.fixture(params=["sqlite", "redis"])
def backend(request, tmp_path):
    """Each call is another server's connection to the same store."""
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    with ExitStack() as exits:
        yield lambda: exits.enter_context(closing(RedisBackend(url) if url else SqliteBackend(tmp_path / "jobs")))


@pytest.fixture
def store(backend):
    return Store(backend())
