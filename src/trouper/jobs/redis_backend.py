"""The store in Redis, for servers that share a queue."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from trouper.errors import JobError
from trouper.jobs.backend import Write
from trouper.jobs.errors import Outage

log = logging.getLogger(__name__)

_PREFIX = "trouper:"
_SECONDS_TO_ANSWER = 5
_SAFE_SETTINGS = {
    "appendonly": ("yes", "jobs are lost when it restarts"),
    "appendfsync": ("always", "the last second's jobs and checkpoints are lost if its machine crashes"),
    "maxmemory-policy": ("noeviction", "it may drop jobs to save memory"),
}


class RedisBackend:
    def __init__(self, url: str) -> None:
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                decode_responses=True,
                protocol=2,
                max_connections=2**16,  # The server's threads are the limit.
                socket_timeout=_SECONDS_TO_ANSWER,
                socket_connect_timeout=_SECONDS_TO_ANSWER,
                retry=Retry(NoBackoff(), 1),  # for a connection from before a restart
            )
            self._redis.connection_pool.make_connection()  # which takes the URL's options, and connects to nothing
        except (ValueError, TypeError):  # Its message could hold the password.
            raise JobError("--redis takes a URL such as redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS") from None

    def warn_of_unsafe_settings(self) -> None:
        with self._reaching(), suppress(redis.ResponseError):  # A managed Redis may keep them to itself.
            for name, (safe, risk) in _SAFE_SETTINGS.items():
                if (value := self._redis.config_get(name).get(name, safe)) != safe:
                    log.warning(f"Redis has {name} {value}, so {risk}; set it to {safe}")

    def now(self) -> float:
        with self._reaching():
            seconds, microseconds = self._redis.time()
        return float(seconds + microseconds / 1e6)

    def read(self, names: Sequence[str]) -> list[str | None]:
        with self._reaching():
            return list(self._redis.mget([_PREFIX + name for name in names])) if names else []

    def scan(self, name: str, after: int, limit: int) -> list[tuple[int, str]]:
        with self._reaching():
            found = self._redis.zrangebyscore(_PREFIX + name, f"({after}", "+inf", 0, limit, withscores=True)
        return [(int(position), item) for item, position in found]

    def count(self, name: str) -> int:
        with self._reaching():
            return int(self._redis.zcard(_PREFIX + name))

    def write(self, write: Write) -> bool:
        with self._reaching(), self._redis.pipeline() as steps:
            try:
                if watched := [_PREFIX + name for name in write.expected]:
                    steps.watch(*watched)
                    if steps.mget(watched) != list(write.expected.values()):
                        return False
                steps.multi()
                for name, value in write.cells.items():
                    steps.delete(_PREFIX + name) if value is None else steps.set(_PREFIX + name, value)
                for name, first, last in write.removed:
                    steps.zremrangebyscore(_PREFIX + name, first, last)
                for name, position, item in write.added:
                    steps.zadd(_PREFIX + name, {item: position})
                steps.execute()
            except redis.WatchError:  # which a broken connection raises too; the caller reads again
                return False
        return True

    def settle(self) -> None:
        """Unless appendfsync is always, Redis may answer before its log has the write, while the disk is slow."""
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        with self._reaching(), suppress(redis.ResponseError):
            while self._redis.info("persistence").get("aof_buffer_length"):
                if time.monotonic() > deadline:
                    raise Outage("Redis can't write its log; check its disk")
                time.sleep(0.01)

    def close(self) -> None:
        self._redis.close()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise Outage(f"Redis can't be used: {str(error).rpartition('caused error: ')[2]:.300}") from None
