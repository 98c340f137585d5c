"""One of a job's callbacks: finding it, calling it, and saving its state."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from xxhash import xxh32_hexdigest

from trouper.arrays import Array
from trouper.callbacks.run import Run
from trouper.digests import digest_of
from trouper.envs.faults import refusing_the_job
from trouper.envs.state import values
from trouper.envs.state.keeper import describe_loss
from trouper.envs.state.saver import StateSaver
from trouper.errors import JobError
from trouper.hints import suggest
from trouper.objects import label_of
from trouper.randomness import derive_seed, seeded_global_generators
from trouper.spec.job import Job
from trouper.spec.job_code import code_of
from trouper.user_code import UserCode, is_users

HOOKS = ("on_start", "on_round", "on_evaluation", "on_end")
_ACTIONS = {"call_envs", "log", "stop", *HOOKS}  # by which a callback affects its run, or has another do so


class Callback:
    """Its state is its `state_dict`, or else its attributes. Those are left alone if its code only watches the run."""

    def __init__(self, given: Any, kwargs: dict[str, Any], job: Job, earlier: Counter[str]) -> None:
        """`earlier` counts the job's callbacks so far by their names, which find their states in a checkpoint."""
        self._object = _built(given, kwargs)
        self._definition, arguments = _definition_of(self._object)
        name = _name_of(self._definition)
        earlier[name] += 1
        self.name = name if earlier[name] == 1 else f"{name} {earlier[name]}"
        self.reach = digest_of((self._definition, self._object))
        self.hooks = _hooks_of(self._object, self.reach.words)
        schedule = job.evaluation and job.evaluation.every_steps if "on_evaluation" in self.hooks else None
        self.digest = digest_of((self._definition, kwargs, arguments, schedule), with_variables=False).hash
        self._may_act = bool(self.reach.words & _ACTIONS) or not is_users(self._definition.__module__)
        self._has_state_dict = hasattr(self._object, "state_dict")
        self._first_saver: StateSaver | None = None
        self._saver: StateSaver | None = None  # whose baseline is what `_loaded` has led to
        self._loaded: list[Array] = []
        if self._has_state_dict != hasattr(self._object, "load_state_dict"):
            raise ValueError("it needs both state_dict and load_state_dict, or neither")
        self.unsaved: list[str] = []  # the attributes that its last state left out
        if self._may_act and not self._has_state_dict:
            self._first_saver = self._saver = self._new_saver()
        self._first_state, self._first_variables = self.state(), self.variables()

    @property
    def is_saved(self) -> bool:
        return self._has_state_dict or self._may_act

    def call(self, hook: str, run: Run) -> None:
        """What it draws from the global generators follows from the job's seed and the round."""
        with seeded_global_generators(derive_seed(run.job.seed, "callback", self.name, hook, run.rounds)):
            self.hooks[hook](run)

    def variables(self) -> str:
        """Gives a hash of the variables of modules and classes that it uses, since those are not saved."""
        return digest_of(self._definition, with_closures=False).hash if self._first_saver else ""

    def has_changed_variables(self) -> bool:
        return self.variables() != self._first_variables

    def state(self) -> list[Array]:
        """Attributes are saved as their changes, since each start of the run in turn."""
        if self._has_state_dict:
            try:
                return [values.pack(self._object.state_dict())]
            except values.NotPlain as error:
                raise ValueError(f"its state_dict can't be saved: {error}") from None
        if not self._saver:
            return []
        saved = self._saver.save()
        self.unsaved = sorted(name.replace("env", self.name, 1) for name, _ in saved.unsaved)
        return [*self._loaded, saved.data]

    def load(self, state: list[Array] | None) -> str:
        """None is the state that it came with. Gives the reason why some of it is lost, if it is."""
        state = state or self._first_state
        if self._has_state_dict:
            self._object.load_state_dict(values.unpack(state[-1]))
        if not self._first_saver:
            return ""
        self._first_saver.load(self._first_state[0])
        self._first_saver.expect_changes()
        lost = []
        for changes in state:
            (saver := self._new_saver()).load(changes)
            lost += [path.replace("env", self.name, 1) for path in saver.lost()]
        self._saver, self._loaded = self._new_saver(), state
        return describe_loss(lost).replace("the env's", "the callback's")

    def _new_saver(self) -> StateSaver:
        (saver := StateSaver(self._object)).mark({})
        if not self._first_saver:
            saver.expect_changes()
        return saver


def load_callbacks(job: Job) -> tuple[Callback, ...]:
    """Takes a job whose `module_paths` are complete."""
    code, names = code_of(job, ["callbacks"]), Counter[str]()
    return tuple(_load(job, index, code, names) for index in range(len(job.callbacks)))


def _load(job: Job, index: int, code: UserCode, names: Counter[str]) -> Callback:
    settings, key = job.callbacks[index], ("callbacks", index)
    with refusing_the_job(f"the callback {label_of(settings.name)}", "load", key):
        given = code.object(settings.name) if settings.name in code.objects else code.find(settings.name, key)
        return Callback(given, code.arguments(settings.kwargs), job, names)


def _built(given: Any, kwargs: dict[str, Any]) -> Any:
    """A class, or a function that needs no further argument, makes the callback. Any other function is `on_round`."""
    if not inspect.isclass(given) and (not callable(given) or any(hasattr(given, hook) for hook in HOOKS)):
        if kwargs:
            raise JobError("a callback that is built already takes no kwargs; pass them to its class")
        return given
    if inspect.isclass(given.func if isinstance(given, partial) else given) or _takes(given, **kwargs):
        return given(**kwargs)
    return partial(given, **kwargs) if kwargs else given


def _hooks_of(callback: Any, words: Collection[str]) -> dict[str, Callable[[Run], object]]:
    """`words` are the names that its own code uses, and so the methods that it may call itself."""
    hooks = {name: getattr(callback, name) for name in HOOKS if hasattr(callback, name)}
    for name in dir(callback):
        is_like_a_hook = name.startswith("on_") or (not hooks and (name.startswith("_on_") or suggest(name, HOOKS)))
        if is_like_a_hook and name not in (*HOOKS, *words) and callable(getattr(type(callback), name, None)):
            hint = suggest(name, HOOKS) or "."
            raise ValueError(f"its {name} would never be called{hint} The methods are: {', '.join(HOOKS)}")
    if not hooks and callable(callback):
        hooks["on_round"] = callback
    if not (hooks or is_users(type(callback).__module__)):
        raise ValueError(f"a {type(callback).__name__} is no callback, since it has none of: {', '.join(HOOKS)}")
    for name, method in hooks.items():
        if not (callable(method) and _takes(method, None)):
            raise ValueError(f"its {name} must take one argument, which is the run")
        if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            raise ValueError(f"its {name} must be a plain function, with no async or yield")
    return hooks


def _takes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # It is not written in Python.
        return bool(args)
    return True


def _definition_of(callback: Any) -> tuple[Any, list[Any]]:
    """Gives the class or the function that holds its code, and the arguments of any `partial` around that."""
    arguments = []
    while isinstance(callback, partial):
        arguments += [callback.args, callback.keywords]
        callback = callback.func
    if inspect.ismethod(callback):
        return type(callback.__self__), arguments
    return callback if inspect.isfunction(callback) else type(callback), arguments


def _name_of(definition: Any) -> str:
    """Lambdas are told apart by their code, so that one keeps its name when another is put before it."""
    if definition.__name__ != "<lambda>":
        return str(definition.__name__)
    return f"lambda {xxh32_hexdigest(repr(definition.__code__.co_names).encode())[:4]}"
