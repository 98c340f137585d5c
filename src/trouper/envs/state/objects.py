"""Sorting the objects that an env holds by what saving them takes, and finding their classes again."""

import ctypes
import enum
import functools
import io
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from trouper.envs.state.kinds import array_digest, by_class, kind_of
from trouper.user_code import is_users


class Nature(enum.Enum):
    """What an object's type says about the state that it holds."""

    DATA = enum.auto()  # all of it can be read and written
    CONSTANT = enum.auto()  # it has none, though it may refer to objects that do
    INERT = enum.auto()  # a lock, a log or a window, which doesn't steer the env
    OUTSIDE = enum.auto()  # a simulator or a connection to one, which `reset` is taken to put in order
    HIDDEN = enum.auto()  # it may have some that can't be read, as an iterator has


_BY_MODULE = {  # The first that matches holds.
    Nature.HIDDEN: ("multiprocessing.sharedctypes", "multiprocessing.managers", "multiprocessing.shared_memory"),
    Nature.INERT: (
        *("_thread", "threading", "logging", "tempfile", "weakref", "_weakrefset", "contextlib", "matplotlib"),
        *(f"pygame.{part}" for part in ("surface", "time", "font", "freetype", "mixer", "window", "event", "color")),
        *("pyglet", "PIL", "cv2", "glfw", "OpenGL", "tkinter", "tqdm", "rich", "wandb", "tensorboard"),
        *("torch.utils.tensorboard", "gymnasium.envs.registration", "h5py"),
    ),
    Nature.OUTSIDE: (
        *("socket", "ssl", "http", "xmlrpc", "subprocess", "multiprocessing", "asyncio", "concurrent", "ctypes"),
        *("grpc", "zmq", "requests", "httpx", "redis", "websocket", "websockets", "ray", "mujoco", "Box2D", "ale_py"),
        *("pybullet", "pybullet_utils", "pymunk", "pyspiel", "dm_control.mujoco", "dm_control.mjcf", "envpool"),
    ),
    Nature.CONSTANT: ("re", "typing", "zoneinfo", "datetime", "uuid", "struct", "_struct", "operator", "pandas"),
}
_CALLABLES = (FunctionType, MethodType, BuiltinFunctionType, MethodWrapperType, functools.partial)
_CONSTANTS = (type, ModuleType, str, bytes, int, float, property, staticmethod, classmethod, np.dtype, *_CALLABLES)
_IMMUTABLE_TYPE = 1 << 8  # a flag that CPython sets on the classes that are written in C


def nature_of(value: Any) -> Nature:
    if issubclass(type(value), io.IOBase):  # A file that is being read has a position.
        return Nature.HIDDEN if not value.closed and not value.writable() and value.seekable() else Nature.INERT
    return nature_of_type(type(value))


@by_class
def nature_of_type(cls: type) -> Nature:
    if kind_of(cls):
        return Nature.DATA
    if issubclass(cls, (threading.local, ctypes.Array, ctypes.c_int, ctypes.c_long, ctypes.c_float, ctypes.c_double)):
        return Nature.HIDDEN
    for nature, modules in _BY_MODULE.items():
        if f"{cls.__module__}.".startswith(tuple(f"{module}." for module in modules)):
            return nature
    if cls is object or issubclass(cls, _CONSTANTS):
        return Nature.CONSTANT
    if cls.__name__ == "SimpleNamespace" or not any(map(_is_native, cls.__mro__[:-1])):
        return Nature.DATA
    if any(base.__module__.startswith(_BY_MODULE[Nature.OUTSIDE]) for base in cls.__mro__):
        return Nature.DATA  # It is an env that derives from one of its simulator's classes.
    is_function = any("__call__" in vars(base) for base in cls.__mro__)
    return Nature.CONSTANT if is_function or cls.__module__ == "torch" else Nature.HIDDEN


def _is_native(cls: type) -> bool:
    made_in_c = cls.__flags__ & _IMMUTABLE_TYPE or isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
    return bool(made_in_c) and cls.__module__ != "typing"


def attributes_of(value: Any) -> dict[str, Any]:
    """Its own, in its `__dict__` or its slots. No property is read."""
    if isinstance(value, type | ModuleType):
        return {name: each for name, each in vars(value).items() if not name.startswith(("__", "_abc_"))}
    found = dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def set_attribute(holder: Any, name: str, value: Any) -> None:
    """It goes past `__setattr__`, which a frozen dataclass or a wrapper redefines."""
    if isinstance(holder, type):
        setattr(holder, name, value)
    elif slot := _slots(type(holder)).get(name):
        slot.__set__(holder, value)
    else:
        vars(holder)[name] = value


def delete_attribute(holder: Any, name: str) -> None:
    if name in attributes_of(holder):
        (type if isinstance(holder, type) else object).__delattr__(holder, name)


@by_class
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    own = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return {name: slot for names in own for name, slot in names.items() if isinstance(slot, MemberDescriptorType)}


def referents(value: Any) -> dict[str, Any]:
    """What a function keeps alive, such as the variables of its closure."""
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {**dict(cells), "defaults": value.__defaults__} if is_users(value.__module__) else {}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType | BuiltinFunctionType | MethodWrapperType):
        return {"self": value.__self__}
    return {}


def script_variables(value: Any) -> dict[str, Any] | None:
    """The globals of a function of the user's script. In another process, they are in no module."""
    return value.__globals__ if isinstance(value, FunctionType) and value.__module__ == "__main__" else None


def table_digest(value: Any) -> int | None:
    """A hash of a pandas DataFrame or Series, which tells whether it has stayed as it was built."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(value, pandas.DataFrame | pandas.Series)):
        return None
    columns = [column for _, column in value.items()] if isinstance(value, pandas.DataFrame) else [value]
    return hash(tuple(array_digest(column.to_numpy()) for column in (value.index, *columns)))


def has_state_dict(value: Any) -> bool:
    """torch's own classes are left out: their tensors are found anyway, and only those that change are saved."""
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(callable(method) and not str(method.__module__).startswith("torch.") for method in methods)


def name_of(named: Any) -> str:
    """The name under which a class or a function is saved."""
    return f"{named.__module__}:{named.__qualname__}"


def find_loaded(name: str) -> Any:
    """The class or function with a saved name, or None. It imports nothing."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type | FunctionType) and name_of(found) == name:
        return found
    # A class that a function or the user's script defined can't be reached through its module.
    return next((cls for cls in _all_classes() if name_of(cls) == name), None)


def _all_classes() -> Iterator[type]:
    waiting: list[type] = [object]
    while waiting:
        yield (cls := waiting.pop())
        waiting += type.__subclasses__(cls)
