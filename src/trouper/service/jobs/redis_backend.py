"""The store in Redis, for servers that share a queue."""

import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from trouper.errors import JobError
from trouper.service.jobs.backend import Write
from trouper.service.jobs.errors import NoRoom, Outage

log = logging.getLogger(__name__)

_PREFIX = "trouper:"
_SECONDS_TO_ANSWER = 5
# A write that is sent again, because its answer was lost, finds its own cells in place and counts as done.
_WRITE = """
local write = cjson.decode(ARGV[1])
local function holds(cells)
    for name, value in pairs(cells) do
        if redis.call('GET', name) ~= value then return false end
    end
    return true
end
if not holds(write.expected) then return next(write.cells) ~= nil and holds(write.cells) end
for _, command in ipairs(write.commands) do redis.call(unpack(command)) end
for name, value in pairs(write.cells) do
    if value then redis.call('SET', name, value) else redis.call('DEL', name) end
end
return true
"""
# At maxmemory, Redis lets a script go on if its first write is one that adds nothing. Neither of these changes a key.
_TAKE_RESERVE, _REQUIRE_ROOM = ["DEL", f"{_PREFIX}absent"], ["SET", f"{_PREFIX}absent", "", "XX"]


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
                retry=Retry(NoBackoff(), 1),  # for a connection from before a restart, or a late answer
            )
            self._redis.connection_pool.make_connection()  # which takes the URL's options, and connects to nothing
        except (ValueError, TypeError):  # Its message could hold the password.
            raise JobError("--redis takes a URL such as redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS") from None
        options = self._redis.get_connection_kwargs()
        host = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.place = f"redis://{host}/{options.get('db', 0)}"

    def risk(self) -> str | None:
        """Why this Redis may lose the jobs that it has taken, with the setting that prevents it."""
        with self._reaching():
            try:
                facts = self._redis.info("persistence") | self._redis.info("memory")
            except redis.ResponseError:
                return "Redis refuses INFO, so there is no telling whether it keeps jobs; allow that command"
        if not facts.get("aof_enabled"):
            return "Redis has appendonly no, so it loses jobs when it restarts; set appendonly yes"
        if facts.get("maxmemory") and (policy := facts["maxmemory_policy"]) != "noeviction":
            return f"Redis has maxmemory-policy {policy}, so it drops jobs to save memory; set it to noeviction"
        return None

    def warn_of_late_syncs(self) -> None:
        with self._reaching(), suppress(redis.ResponseError):  # A managed Redis may keep its settings to itself.
            if (value := self._redis.config_get("appendfsync").get("appendfsync", "always")) != "always":
                log.warning(
                    f"Redis has appendfsync {value}, so the last second's jobs and checkpoints are lost if its "
                    "machine crashes; set it to always"
                )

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
        commands = [_TAKE_RESERVE if write.uses_reserve else _REQUIRE_ROOM]
        commands += [["ZREMRANGEBYSCORE", _PREFIX + name, str(first), str(last)] for name, first, last in write.removed]
        commands += [["ZADD", _PREFIX + name, str(position), item] for name, position, item in write.added]
        argument = {"expected": _for_lua(write.expected), "cells": _for_lua(write.cells), "commands": commands}
        with self._reaching():
            return bool(self._redis.eval(_WRITE, 0, json.dumps(argument, ensure_ascii=False)))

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
            message = str(error).partition(" script: ")[0]
            if "maxmemory" in message:
                raise NoRoom("Redis is at its maxmemory; make room with `trouper jobs delete`, or raise it") from None
            if "read only" in message:  # After a failover, only new connections reach the new primary.
                self._redis.connection_pool.disconnect(inuse_connections=False)
            raise Outage(f"Redis can't be used: {message:.300}") from None


def _for_lua(cells: dict[str, str | None]) -> dict[str, str | bool]:
    """There, an absent key reads as false."""
    return {_PREFIX + name: False if value is None else value for name, value in cells.items()}
