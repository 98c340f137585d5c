"""Calling a method of an env for a callback, and making those calls again when the env is rebuilt."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from trouper.arrays import Array
from trouper.envs import forms
from trouper.envs.state import values
from trouper.hints import suggest
from trouper.spaces import Mismatch

_OURS = ("reset", "step", "close")


@dataclass(frozen=True)
class EnvCall:
    """A method's name, and its arguments as bytes. Each env gets a copy of its own, in whichever process it is."""

    method: str
    arguments: Array

    def __post_init__(self) -> None:
        if not (isinstance(self.method, str) and self.method.isidentifier()) or self.method.startswith("_"):
            raise ValueError(f"call_envs takes the name of a public method, such as 'set_level', not {self.method!r}")
        if self.method in _OURS:
            raise ValueError(
                f"only Trouper may call an env's {self.method}; have a method set what the next reset uses"
            )

    @staticmethod
    def of(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "EnvCall":
        try:
            arguments = values.pack((args, kwargs))
        except values.NotPlain as error:
            raise ValueError(f"an argument of {method} can't be saved for a resume: {error}") from None
        return EnvCall(method, arguments)


class PastCall(NamedTuple):
    steps_ago: int  # the number of steps that its shard has taken since
    call: EnvCall


class RemoteEnv:
    """A stand-in for an env in another process."""

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` there, with the env and the arguments."""
        raise NotImplementedError


def make_call(env: Any, call: EnvCall) -> None:
    if isinstance(env, RemoteEnv):
        env.run(make_call, call)
        return
    for method in methods_of(env, call.method):
        args, kwargs = values.unpack(call.arguments)
        try:
            method(*args, **kwargs)
        except Exception as error:
            error.add_note(f"This was a callback's call of {call.method}, with {(*args, *kwargs.values())!r:.200}.")
            error.add_note("If a resume repeats it, mend the env's method, or resume once without that callback.")
            raise


def problem_with(env: Any, call: EnvCall) -> str:
    """Says why an env can't take a call, without making it. It gives "" if it can."""
    if isinstance(env, RemoteEnv):
        return str(env.run(problem_with, call))
    try:
        method, (args, kwargs) = methods_of(env, call.method)[0], values.unpack(call.arguments)
    except ValueError as error:
        return str(error)
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError as error:
        return f"its {call.method}{inspect.signature(method)} can't take those arguments: {error}"
    except ValueError:  # It is not written in Python, so only the call will tell.
        pass
    if call.method == "set_wrapper_attr" and args and "force" not in kwargs:
        inner = getattr(method, "__self__", None)
        # Gymnasium would add it to the outermost wrapper, where the env never sees it.
        if isinstance(inner, Env) and isinstance(args[0], str) and not inner.has_wrapper_attr(args[0]):
            return f"it has no attribute {args[0]!r}{suggest(args[0], dir(inner.unwrapped))}"
    return ""


class PastCalls:
    """The calls that one env has yet to be given again, as it is rebuilt."""

    def __init__(self, env: Any, calls: Sequence[PastCall]) -> None:
        self._env, self._waiting = env, deque(calls)

    def has_any(self, steps_ago: int) -> bool:
        """Whether any that is left was made at least so many steps ago."""
        return bool(self._waiting) and self._waiting[0].steps_ago >= steps_ago

    def make(self, steps_ago: int = 0) -> None:
        """Makes those, in their order."""
        while self.has_any(steps_ago):
            make_call(self._env, self._waiting.popleft().call)


def methods_of(env: Any, name: str) -> list[Callable[..., Any]]:
    """Gives the outermost wrapper's that has it, or else that of each env in a vector env."""
    layers = list(_layers(env))
    if found := next((own for layer in layers if callable(own := getattr(layer, name, None))), None):
        return [found]
    if isinstance(inner := layers[-1], SyncVectorEnv):
        return [method for part in inner.envs for method in methods_of(part, name)]
    if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
        return [partial(inner.call, name)]
    known = {own for layer in layers for own in dir(layer) if not own.startswith("_")}
    if name in known:
        raise Mismatch(f"its {name} is no method; to set it, use call_envs('set_wrapper_attr', {name!r}, value)")
    raise Mismatch(f"it has no method {name!r}{suggest(name, sorted(known))}")


def _layers(env: Any) -> Iterator[Any]:
    """A wrapper that keeps its env under an unusual name still leads to `unwrapped`."""
    yield from forms.layers(vars(env)["inner"] if isinstance(env, forms.Adapter) else env)
    if (inner := getattr(env, "unwrapped", None)) is not None:
        yield inner
