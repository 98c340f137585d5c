"""How each type of plain data is taken apart and put together again."""

import array
import dataclasses
import datetime
import enum
import functools
import io
import json
import marshal
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from pathlib import PurePath
from types import CellType
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
from xxhash import xxh3_64_intdigest

from trouper.arrays import Array

Parts = list[Any]
T = TypeVar("T")


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function of a class."""
    return functools.cache(function)


@dataclasses.dataclass(frozen=True)
class Value:
    """An immutable type. Equal values are interchangeable, so one is saved wherever it occurs."""

    parts: Callable[[Any], Parts]
    make: Callable[[Any, Parts], Any]  # from the class and the parts


@dataclasses.dataclass(frozen=True)
class Mutable:
    """A type whose objects are saved once each, and are restored in place if a new env has them too."""

    parts: Callable[[Any], Parts]
    fill: Callable[[Any, Parts], object]
    make: Callable[[Any, Parts], Any] | None = None  # a container is made empty instead, since it may hold itself
    digest: Callable[[Any], int] | None = None  # a quicker way than `parts` to tell whether it has changed


def _to_bytes(values: Array) -> bytes:
    np.save(file := io.BytesIO(), values, allow_pickle=False)
    return file.getvalue()


def _from_bytes(data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False).copy("K")


def array_digest(values: Array) -> int:
    if values.dtype.hasobject:
        return xxh3_64_intdigest(repr(values.tolist()).encode())
    return xxh3_64_intdigest(values.ravel("K").view(np.uint8).data)


def builtins_digest(data: Any) -> int | None:
    """A hash of nested numbers, text and built-in containers, at native speed. None if there is anything else."""
    try:
        return xxh3_64_intdigest(marshal.dumps(data, 2))  # Later versions depend on reference counts.
    except ValueError:
        return None


def _make_tuple(cls: Any, parts: Parts) -> Any:
    return tuple.__new__(cls, parts)


def _as_text(value: Any) -> Parts:
    return [str(value)]


def _from_parts(cls: Any, parts: Parts) -> Any:
    return cls(*parts)


def _make_time(cls: Any, parts: Parts) -> Any:
    """pandas' own constructor keeps the nanoseconds."""
    at = cls(parts[0]) if cls.__name__ == "Timestamp" else cls.fromisoformat(parts[0])
    return at.replace(tzinfo=parts[1], fold=parts[2])


_VALUES: dict[Any, Value] = {
    enum.Enum: Value(lambda member: [member.value], _from_parts),
    np.generic: Value(
        lambda number: [number.dtype.str, number.tobytes()], lambda _, parts: np.frombuffer(parts[1], parts[0])[0]
    ),
    tuple: Value(list, _make_tuple),
    frozenset: Value(list, lambda cls, parts: cls(parts)),
    complex: Value(lambda number: [number.real, number.imag], _from_parts),
    range | slice: Value(lambda span: [span.start, span.stop, span.step], _from_parts),
    Decimal | Fraction | PurePath: Value(_as_text, _from_parts),
    datetime.datetime | datetime.time: Value(
        lambda at: [at.replace(tzinfo=None).isoformat(), at.tzinfo, at.fold], _make_time
    ),
    datetime.date: Value(lambda day: [day.year, day.month, day.day], _from_parts),
    datetime.timezone: Value(lambda zone: [zone.utcoffset(None)], _from_parts),
    ZoneInfo: Value(lambda zone: [zone.key], _from_parts),
    datetime.timedelta: Value(
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda cls, parts: cls(days=parts[0], seconds=parts[1], microseconds=parts[2]),
    ),
}


def _fill_list(items: list[Any], parts: Parts) -> None:
    items[:] = parts


def _fill_set(items: set[Any], parts: Parts) -> None:
    items.clear()
    items.update(parts)


def _fill_deque(items: deque[Any], parts: Parts) -> None:
    deque.__init__(items, parts[1:], parts[0])


def _dict_parts(mapping: dict[Any, Any]) -> Parts:
    return list(chain.from_iterable(mapping.items()))


def _fill_dict(mapping: Any, parts: Parts) -> None:
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    base.clear(mapping)
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        base.__setitem__(mapping, key, value)


def _fill_default_dict(mapping: defaultdict[Any, Any], parts: Parts) -> None:
    _fill_dict(mapping, parts[:-1])
    mapping.default_factory = parts[-1]


def _fill_typed_array(items: Any, parts: Parts) -> None:
    items[:] = array.array(*parts)


def _cell_parts(cell: CellType) -> Parts:
    return [] if cell == CellType() else [cell.cell_contents]


def _fill_cell(cell: CellType, parts: Parts) -> None:
    if parts:
        cell.cell_contents = parts[0]


def _array_digest_if_writeable(values: Array) -> int:
    """A file that is mapped for reading may be far larger than the memory."""
    return array_digest(values) if values.flags.writeable else 0


def _fill_objects(values: Array, parts: Parts) -> None:
    for index, item in enumerate(parts[1:]):
        values.flat[index] = item


def _bits_parts(bits: Any) -> Parts:
    """With the seed sequence, from which `spawn` makes further generators."""
    seeds = bits.seed_seq.state if isinstance(bits.seed_seq, np.random.SeedSequence) else None
    return [json.dumps([bits.state, seeds], default=lambda numbers: numbers.tolist())]


def _make_bits(cls: Any, parts: Parts) -> Any:
    state, seeds = json.loads(parts[0])
    bits = _BIT_GENERATORS[state["bit_generator"]](np.random.SeedSequence(**seeds) if seeds else 0)
    bits.state = state
    return bits


def _fill_bits(bits: Any, parts: Parts) -> None:
    bits.state, seeds = json.loads(parts[0])
    if seeds and isinstance(bits.seed_seq, np.random.SeedSequence):
        np.random.SeedSequence.__init__(bits.seed_seq, **seeds)


def _random_state_parts(generator: np.random.RandomState) -> Parts:
    return [json.dumps(generator.get_state(legacy=False), default=lambda numbers: numbers.tolist())]


def _make_random_state(cls: Any, parts: Parts) -> Any:
    return cls(_BIT_GENERATORS[json.loads(parts[0])["bit_generator"]](0))


def _random_parts(generator: random.Random) -> Parts:
    _, words, gauss = generator.getstate()
    return [gauss, *words]


_BIT_GENERATORS = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
_MUTABLES: dict[Any, Mutable] = {
    list: Mutable(list, _fill_list),
    set: Mutable(list, _fill_set),
    deque: Mutable(lambda items: [items.maxlen, *items], _fill_deque),
    defaultdict: Mutable(lambda mapping: [*_dict_parts(mapping), mapping.default_factory], _fill_default_dict),
    dict: Mutable(_dict_parts, _fill_dict),
    bytearray: Mutable(lambda data: [bytes(data)], lambda data, parts: _fill_list(data, parts[0]), _from_parts),
    array.array: Mutable(
        lambda items: [items.typecode, items.tobytes()], _fill_typed_array, lambda cls, parts: cls(parts[0])
    ),
    CellType: Mutable(_cell_parts, _fill_cell),
    np.random.Generator: Mutable(
        lambda generator: _bits_parts(generator.bit_generator),
        lambda generator, parts: _fill_bits(generator.bit_generator, parts),
        lambda cls, parts: cls(_make_bits(cls, parts)),
    ),
    np.random.BitGenerator: Mutable(_bits_parts, _fill_bits, _make_bits),
    np.random.RandomState: Mutable(
        _random_state_parts, lambda generator, parts: generator.set_state(json.loads(parts[0])), _make_random_state
    ),
    random.Random: Mutable(
        _random_parts, lambda generator, parts: generator.setstate((random.Random.VERSION, tuple(parts[1:]), parts[0]))
    ),
}
ARRAY = Mutable(
    lambda values: [_to_bytes(values)],
    lambda values, parts: np.copyto(values, _from_bytes(parts[0])),
    lambda _, parts: _from_bytes(parts[0]),
    _array_digest_if_writeable,
)
_COORDINATES = Mutable(list, _fill_list, _from_parts)
OBJECT_ARRAY = Mutable(
    lambda values: [json.dumps(values.shape), *values.flat],
    _fill_objects,
    lambda _, parts: np.empty(json.loads(parts[0]), object),
)


def _tensor_bytes(tensor: Any) -> Array:
    data: Array = tensor.detach().cpu().contiguous().flatten().view(sys.modules["torch"].uint8).numpy()
    return data


def _tensor_parts(tensor: Any) -> Parts:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return [_tensor_bytes(tensor).tobytes(), dtype, str(tensor.device), tensor.requires_grad, *tensor.shape]


def _make_tensor(cls: Any, parts: Parts) -> Any:
    torch, (data, dtype, device, requires_grad, *shape) = sys.modules["torch"], parts
    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    _tensor_bytes(tensor)[:] = np.frombuffer(data, np.uint8)
    return tensor.to(device).as_subclass(cls).detach().requires_grad_(requires_grad)


def _fill_tensor(tensor: Any, parts: Parts) -> None:
    tensor.detach().copy_(_make_tensor(sys.modules["torch"].Tensor, parts).detach())


def _fill_torch_generator(generator: Any, parts: Parts) -> None:
    generator.set_state(sys.modules["torch"].tensor(np.frombuffer(parts[1], np.uint8)))


_TENSOR = Mutable(_tensor_parts, _fill_tensor, _make_tensor, lambda tensor: array_digest(_tensor_bytes(tensor)))
_TORCH_GENERATOR = Mutable(
    lambda generator: [str(generator.device), generator.get_state().numpy().tobytes()],
    _fill_torch_generator,
    lambda cls, parts: cls(parts[0]),
)


@by_class
def kind_of(cls: type) -> Value | Mutable | None:
    """None for a type that isn't one of these, such as a class of the user's own."""
    if cls in (np.ndarray, np.memmap):
        return ARRAY
    if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor | torch.Generator):
        return _TENSOR if issubclass(cls, torch.Tensor) else _TORCH_GENERATOR
    if cls.__module__.startswith("pygame") and cls.__name__ in ("Vector2", "Vector3", "Rect", "FRect"):
        return _COORDINATES
    if issubclass(cls, random.SystemRandom | np.void) or cls.__name__ == "NaTType":
        return None
    kinds: dict[Any, Value | Mutable] = {**_VALUES, **_MUTABLES}
    return next((kind for base, kind in kinds.items() if issubclass(cls, base)), None)


def is_generator(value: Any) -> bool:
    """Whether it is a generator of random numbers."""
    usual = isinstance(value, np.random.Generator | np.random.RandomState | np.random.BitGenerator | random.Random)
    return usual or kind_of(type(value)) is _TORCH_GENERATOR
