"""Noticing a callback that changes a variable which the envs use. Only envs in the runner's process would see that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trouper.digests import digest_of
from trouper.errors import RunError
from trouper.training.callback import Callback
from trouper.training.plan import Plan


class SharedVariables:
    def __init__(self, plan: Plan) -> None:
        sources = dict.fromkeys(plan.sources.by_shard if plan.callbacks else ())
        self._code: list[Any] = []
        for source in (source for source in sources if not source.builder.is_stock):
            objects = source.code.objects.as_dict()
            self._code += [source.builder.creator, *(objects[name] for name in objects if "env" in name)]
        envs = digest_of(self._code)
        self._sharers = {
            callback.name
            for callback in plan.callbacks
            if callback.reach.mutables.keys() & envs.mutables.keys() or callback.reach.words & envs.variables
        }

    @contextmanager
    def unchanged_by(self, callback: Callback) -> Iterator[None]:
        if callback.name not in self._sharers:
            yield
            return
        before = digest_of(self._code).hash
        yield
        if digest_of(self._code).hash != before:
            raise RunError(
                f"the callback {callback.name} changed a variable that the env's code uses, which envs in other "
                "processes can't see; give the env a method for that, and use run.call_envs"
            )
