"""Choosing how to replay each recorded torch operation: by loop kernels where a rule exists, and otherwise by torch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trouper.accel import rules
from trouper.accel.calls import SECONDS_PER_ELEMENT, SECONDS_PER_MULTIPLICATION
from trouper.accel.loops import Loops, Operand, Unsupported
from trouper.devices.recording import Instruction, Operation, tensors_in

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_PRODUCTS: dict[str, Any] = {"mm": torch.mm, "bmm": torch.bmm, "addmm": torch.addmm, "baddbmm": torch.baddbmm}
_SOFTPLUS_THRESHOLD = 20
_DISPATCH_SECONDS = 4e-6


def _same(formula: str) -> Callable[..., tuple[Any, ...]]:
    return lambda *operands: (formula, *operands)


def _add(a: Operand, b: Operand, alpha: float) -> tuple[Any, ...]:
    return ("add", a, b) if alpha == 1 else ("multiply_add", b, alpha, a)


def _sub(a: Operand, b: Operand, alpha: float) -> tuple[Any, ...]:
    return ("sub", a, b) if alpha == 1 else ("multiply_add", b, -alpha, a)


def _power(x: Operand, exponent: Operand) -> tuple[Any, ...] | None:
    powers = {0: ("copy", 1), 1: ("copy", x), 2: ("mul", x, x), 0.5: ("sqrt", x), -1: ("div", 1, x)}
    return None if isinstance(exponent, Tensor) else powers.get(exponent)


def _clamp(x: Tensor, low: Operand | None, high: Operand | None) -> tuple[Any, ...]:
    return "clamp", x, -math.inf if low is None else low, math.inf if high is None else high


# By operator: from its arguments, the formula and its operands, or None for a variant that has no formula.
_ELEMENTWISE: dict[str, Callable[..., tuple[Any, ...] | None]] = {
    **{name: _same(name) for name in ("mul", "maximum", "minimum", "where", "eq", "ne", "lt", "le", "abs", "sign")},
    **{name: _same(name) for name in ("floor", "sqrt", "exp", "log", "tanh", "sigmoid", "lerp", "hardshrink")},
    **{name: _same(name) for name in ("tanh_backward", "sigmoid_backward", "threshold_backward")},
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda *_: ("copy", 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: ("copy", 1)),
    **dict.fromkeys(("fill", "full", "full_like", "copy"), lambda _, value, *options: ("copy", value)),
    **dict.fromkeys(("clone", "_to_copy", "scalar_tensor"), lambda x, *options: ("copy", x)),
    **dict.fromkeys(("logical_and", "bitwise_and"), _same("and")),
    **dict.fromkeys(("logical_or", "bitwise_or"), _same("or")),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: ("eq", x, 0)),
    "add": _add,
    "sub": _sub,
    "rsub": lambda a, b, alpha: _sub(b, a, alpha),
    "div": lambda a, b, rounding=None: None if rounding else ("div", a, b),
    "neg": lambda x: ("mul", x, -1),
    "reciprocal": lambda x: ("div", 1, x),
    "pow": _power,
    "sgn": _same("sign"),
    "gt": lambda a, b: ("lt", b, a),
    "ge": lambda a, b: ("le", b, a),
    "isnan": lambda x: ("ne", x, x),
    "clamp": _clamp,
    "clamp_min": _same("maximum"),
    "clamp_max": _same("minimum"),
    "relu": lambda x: ("maximum", x, 0),
    "masked_fill": lambda x, mask, value: ("where", mask, value, x),
    "addcmul": lambda x, a, b, value: ("multiply_add", a, b, x) if value == 1 else None,
    "softplus": lambda x, *shape: ("softplus", x) if shape == (1, _SOFTPLUS_THRESHOLD) else None,
    "softplus_backward": lambda g, x, *shape: (
        ("softplus_backward", g, x) if shape == (1, _SOFTPLUS_THRESHOLD) else None
    ),
}


def _reduction(formula: str, loops: Loops, out: Tensor, x: Tensor, dims: Any = None, *options: Any) -> None:
    loops.reduce(out, formula, x, None if isinstance(dims, torch.dtype) else dims)


def _mean(loops: Loops, out: Tensor, x: Tensor, *options: Any) -> None:
    _reduction("add", loops, out, x, *options)
    loops.map(out, "div", out, x.numel() // out.numel())


def _softmax(loops: Loops, out: Tensor, x: Tensor, dim: int, _: bool) -> None:
    loops.map(out, "exp", loops.new(x, "sub", x, loops.reduced("maximum", x, dim)))
    loops.map(out, "div", out, loops.reduced("add", out, dim))


def _log_softmax(loops: Loops, out: Tensor, x: Tensor, dim: int, _: bool) -> None:
    shifted = loops.new(x, "sub", x, loops.reduced("maximum", x, dim))
    total = loops.reduced("add", loops.new(x, "exp", shifted), dim)
    loops.map(out, "sub", shifted, loops.new(total, "log", total))


def _softmax_backward(loops: Loops, out: Tensor, gradient: Tensor, y: Tensor, dim: int, _: torch.dtype) -> None:
    along = loops.reduced("add", loops.new(y, "mul", gradient, y), dim)
    loops.map(out, "mul", y, loops.new(y, "sub", gradient, along))


def _log_softmax_backward(loops: Loops, out: Tensor, gradient: Tensor, y: Tensor, dim: int, _: torch.dtype) -> None:
    spread = loops.new(y, "mul", loops.new(y, "exp", y), loops.reduced("add", gradient, dim))
    loops.map(out, "sub", gradient, spread)


def _cat(loops: Loops, out: Tensor, parts: Sequence[Tensor], dim: int) -> None:
    parts = [part for part in parts if part.numel()]
    _copy_each(loops, out.split([part.shape[dim] for part in parts], dim), parts)


def _stack(loops: Loops, out: Tensor, parts: Sequence[Tensor], dim: int) -> None:
    _copy_each(loops, out.unbind(dim), parts)


def _view_backward(view: Any, loops: Loops, out: Tensor, gradient: Tensor, _: Sequence[int], *place: int) -> None:
    loops.map(out, "copy", 0)
    loops.map(view(out, *place), "copy", gradient)


def _copy_each(loops: Loops, outs: Sequence[Tensor], sources: Sequence[Tensor], *options: bool) -> None:
    for out, source in zip(outs, sources, strict=True):
        loops.map(out, "copy", source)


def _lerp_each(loops: Loops, outs: Sequence[Tensor], ends: Sequence[Tensor], weight: Any) -> None:
    for out, end in zip(outs, ends, strict=True):
        loops.map(out, "lerp", out, end, weight)


# By operator: a function that takes the loops, any result, and then the operator's arguments.
_RULES: dict[str, Callable[..., None]] = {
    "sum": partial(_reduction, "add"),
    "amax": partial(_reduction, "maximum"),
    "amin": partial(_reduction, "minimum"),
    "mean": _mean,
    "dot": rules.dot,
    "gather": rules.gather,
    "scatter_add": rules.scatter_add,
    "argmax": rules.argmax,
    "_fused_adam_": rules.fused_adam,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "cat": _cat,
    "stack": _stack,
    "slice_backward": partial(_view_backward, torch.ops.aten.slice),
    "select_backward": partial(_view_backward, torch.ops.aten.select),
    "_foreach_copy_": _copy_each,
    "_foreach_lerp_": _lerp_each,
}


def lower(operation: Operation) -> list[Instruction]:
    """Gives instructions that repeat the operation on the same memory."""
    name, given = operation.name, tensors_in((operation.args, operation.kwargs))
    is_empty = not any(tensor.numel() for tensor in (*operation.results, *operation.written))
    if name in _ALLOCATIONS or is_empty or _is_view(operation, given):
        return []
    loops, arguments, formula_of = Loops(), _arguments(operation), _ELEMENTWISE.get(name.removesuffix("_"))
    try:
        converts = "out" in operation.kwargs and len({tensor.dtype for tensor in given}) > 1
        if converts or not all(result.numel() for result in operation.results):
            raise Unsupported
        if name in _RULES:
            _RULES[name](loops, *operation.results, *arguments)
        elif formula_of and (formula := formula_of(*arguments)):
            loops.map(operation.results[0], *formula)
        else:
            raise Unsupported
    except Unsupported:
        return [_by_torch(operation, name, given)]
    return loops.instructions


def _is_view(operation: Operation, given: list[Tensor]) -> bool:
    """A few operators give views without saying so in their schemas."""
    if operation.written or not operation.results:
        return False
    storages = {tensor.untyped_storage().data_ptr() for tensor in given}
    return all(result.untyped_storage().data_ptr() in storages for result in operation.results)


def _arguments(operation: Operation) -> list[Any]:
    """Gives all of them in the schema's order, with their defaults, and without any `out`."""
    rest = operation.operator._schema.arguments[len(operation.args) :]
    return [*operation.args, *(operation.kwargs.get(own.name, own.default_value) for own in rest if not own.is_out)]


def _by_torch(operation: Operation, name: str, given: list[Tensor]) -> Instruction:
    operator, args, kwargs, results = operation.operator, operation.args, operation.kwargs, operation.results
    written = {tensor.data_ptr() for tensor in operation.written}
    new = [(place, result) for place, result in enumerate(results) if result.data_ptr() not in written]

    def run_and_copy() -> None:
        found = tensors_in(operator(*args, **kwargs))
        for place, result in new:
            result.copy_(found[place])

    run: Callable[[], object] = run_and_copy
    if not new:
        run = partial(operator, *args, **kwargs)
    elif name in _PRODUCTS and operator._overloadname == "default":
        run = partial(_PRODUCTS[name], *args, **kwargs, out=results[0])
    seconds = _DISPATCH_SECONDS + _seconds(name, given, results)
    return Instruction(run, given, [*results, *operation.written], seconds, operation.is_random)


def _seconds(name: str, given: list[Tensor], results: list[Tensor]) -> float:
    if name in _PRODUCTS:
        return results[0].numel() * given[-2].shape[-1] * SECONDS_PER_MULTIPLICATION
    if name == "convolution":
        return results[0].numel() * given[1][0].numel() * SECONDS_PER_MULTIPLICATION
    if name == "convolution_backward":
        return 2 * given[0].numel() * given[2][0].numel() * SECONDS_PER_MULTIPLICATION
    return sum(tensor.numel() for tensor in given) * SECONDS_PER_ELEMENT
