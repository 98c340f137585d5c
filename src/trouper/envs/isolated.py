"""A copy of an env that has a process to itself, for a simulator that allows only one in each."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self

from trouper.envs import forms
from trouper.envs.builder import EnvBuilder, seed_spaces
from trouper.envs.calls import RemoteEnv
from trouper.envs.child import Fork
from trouper.envs.forms import Adapter, Form
from trouper.envs.state.saver import StateSaver
from trouper.machine import use_one_thread
from trouper.randomness import GlobalGenerators, derive_seed
from trouper.spaces import Mismatch

_SAFE_TO_FORK = {
    "torch",
    "pettingzoo",
    "pandas",
    "scipy",
    "sklearn",
}  # Importing one opens no device and no connection.


class IsolatedEnv(Adapter, RemoteEnv):
    """It passes each attribute and call on to the env. The process starts at once, so that several start together."""

    def __init__(self, builder: EnvBuilder, size: int, index: int, seed: int, libraries: set[str]) -> None:
        self._child = Fork([__name__, *sorted(libraries & _SAFE_TO_FORK)])
        self._form: Form | None = None
        self._child.start(_build, builder, size, index, seed)

    @property
    def form(self) -> Form:
        """The first use waits until the env is built."""
        form: Form = self._form or self._child.result()
        self._form = form
        return form

    @property
    def unwrapped(self) -> Self:
        return self

    @property
    def env(self) -> None:
        """Attributes are looked up inside the wrappers already."""

    @property
    def saver(self) -> Any:
        return _RemoteSaver(partial(self._call, "saver"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self.form:
            raise AttributeError(name)
        is_method, value = self._child.call(_get, name)
        if is_method:
            value = vars(self)[name] = partial(self._call, "env", name)
        if value is None:
            raise AttributeError(name)
        return value

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        _ = self.form  # which waits until the env has been built
        return self._child.call(_with_env, function, *args)

    def close(self) -> None:
        with closing(self._child):
            if self._form and not self._child.is_busy:
                self._call("env", "close")

    def _call(self, target: str, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._child.call(_invoke, target, method, args, kwargs)


class _RemoteSaver:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)


def saver_of(env: Any) -> StateSaver:
    saver: StateSaver = env.saver if isinstance(env, IsolatedEnv) else StateSaver(env)
    return saver


def _build(memory: dict[str, Any], builder: EnvBuilder, size: int, index: int, seed: int) -> Form:
    contexts = memory["contexts"] = ExitStack()  # They stay active for the life of the process.
    contexts.enter_context(builder.process_state.active())
    contexts.enter_context(GlobalGenerators(seed, "copy", index).active())
    env = memory["env"] = builder.make(size, index)
    if (builder.batched and forms.form_of(env) is not Form.VECTOR) or builder.settings.source == "openspiel":
        raise Mismatch("env.isolated is for Gymnasium's and PettingZoo's envs; a tensor env declares own_process")
    use_one_thread()
    seed_spaces(env, derive_seed(seed, "spaces", index))
    memory["saver"] = StateSaver(env, owns_process=True)
    return forms.form_of(env)


def _find(env: Any, name: str) -> Any:
    return forms.mask_method(env) if name == "action_masks" else forms.attribute(env, name)


def _get(memory: dict[str, Any], name: str) -> tuple[bool, Any]:
    value = _find(memory["env"], name)
    return (True, None) if callable(value) else (False, value)


def _invoke(memory: dict[str, Any], target: str, method: str, args: Any, kwargs: Any) -> Any:
    return _find(memory[target], method)(*args, **kwargs)


def _with_env(memory: dict[str, Any], function: Callable[..., Any], *args: Any) -> Any:
    return function(memory["env"], *args)
