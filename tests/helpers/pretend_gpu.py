"""A GPU for machines that have none: torch's `meta` device, with real values computed on the CPU.

It refuses what CUDA refuses: mixing devices, `.numpy()`, and a host sync during a capture or under
`torch.cuda.set_sync_debug_mode("error")`. A graph is a tape of kernels. Like CUDA's, it runs nothing as it is captured,
freezes every Python number, and replays on the same memory. It has no streams, so it can't show a race.
"""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from trouper.devices import settings
from trouper.devices.cuda import Cuda

aten, PLACE, CPU = torch.ops.aten, torch.device("meta"), torch.device("cpu")
READS_ON_THE_HOST = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero}
TRANSFERS = {aten._to_copy, aten.copy_}
state = SimpleNamespace(forbidden=False, tape=None, undo=None, busy=0, replays=0, uploaded=[], downloaded=0)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=PLACE
        )
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        self.inner = other.inner

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = OnGpu(self.inner.clone())
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self):
        return f"OnGpu({self.inner})"

    def record_stream(self, stream):
        pass


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def sync(what):
    if state.forbidden or state.tape is not None:
        raise RuntimeError(f"{what} makes the host wait for the device")


def run(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    there, here = [x for x in tensors if isinstance(x, OnGpu)], [x for x in tensors if not isinstance(x, OnGpu)]
    assert not any(x.is_meta for x in here), "write torch.tensor(data).to(device), which keeps the data"
    wanted, kind = kwargs.get("device"), func.overloadpacket
    if not there and wanted != PLACE:
        return func(*args, **kwargs)
    onto_device = isinstance(args[0], OnGpu) if kind is aten.copy_ else wanted in (None, PLACE)
    indices = args[1] if kind in (aten.index, aten.index_put, aten.index_put_) else ()
    if kind in READS_ON_THE_HOST or any(i is not None and (i.dtype == torch.bool or i.is_cpu) for i in indices):
        sync(func)
    elif kind in TRANSFERS and (here or not onto_device):
        source = args[1] if kind is aten.copy_ else args[0]
        if onto_device:
            state.uploaded.append((source.dtype, source.nbytes, kwargs.get("non_blocking", False)))
        else:
            state.downloaded += source.nbytes
        if not (onto_device and kwargs.get("non_blocking") and state.tape is None):
            sync("a copy between the host and the device")
    elif there and any(x.dim() for x in here):
        raise RuntimeError(f"{func} was given tensors on two devices")

    def plain(x):
        if isinstance(x, torch.Tensor) and not isinstance(x, OnGpu) and state.tape is not None:
            return x.clone()
        return x.inner if isinstance(x, OnGpu) else CPU if isinstance(x, torch.device) else x

    plain_args, plain_kwargs = tree_map(plain, (args, kwargs))
    if state.tape is not None:
        given = dict(zip((a.name for a in func._schema.arguments), plain_args, strict=False)) | plain_kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        if given.get("training"):  # Batch normalisation's schema doesn't say that it changes these.
            written += [given.get("running_mean"), given.get("running_var")]
        if torch.Tag.inplace_view not in func.tags:
            state.undo += [(x, x.clone()) for x in tree_leaves(written) if x is not None]
    results = func(*plain_args, **plain_kwargs)
    if state.tape is not None and not func.is_view and torch.Tag.inplace_view not in func.tags:
        aliases = tree_map(
            lambda x: x.detach() if isinstance(x, torch.Tensor) else x, (plain_args, plain_kwargs, results)
        )
        state.tape.append((func, *aliases))
    wrappers = {id(x.inner): x for x in there}

    def wrapped(x):
        if not isinstance(x, torch.Tensor) or not onto_device:
            return x
        return wrappers[id(x)] if id(x) in wrappers else OnGpu(x)

    if torch.Tag.inplace_view in func.tags:
        return return_and_correct_aliasing(func, args, kwargs, OnGpu(results))
    return tree_map(wrapped, results)


class Graph:
    def replay(self):
        state.replays += 1
        with torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
            for func, args, kwargs, results in self.tape:
                for old, new in zip(tree_leaves(results), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def capturing(graph, pool, stream, capture_error_mode):
    state.tape, state.undo, generator = [], [], torch.get_rng_state()
    try:
        yield
    finally:
        graph.tape, state.tape = state.tape, None
        for tensor, before in reversed(state.undo):
            tensor.data.copy_(before)
        torch.set_rng_state(generator)


class Stream:
    def __init__(self, priority=0):
        pass

    def wait_stream(self, other):
        pass

    record = synchronize = lambda self: None

    def query(self):
        """Says for `state.busy` polls that there is work left."""
        state.busy -= 1
        return state.busy < 0


@contextmanager
def installed():
    cuda = {
        "init": lambda: None,
        "set_device": lambda place: None,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_capability": lambda index: (9, 0),
        "get_arch_list": lambda: ["sm_75", "sm_90"],
        "synchronize": lambda: sync("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(state, "forbidden", mode == "error"),
        "Stream": Stream,
        "Event": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": tuple,
    }
    vars(state).update(forbidden=False, busy=0, replays=0, uploaded=[], downloaded=0)
    with ExitStack() as exits:
        exits.enter_context(patch.multiple(torch.cuda, **cuda))
        exits.enter_context(
            patch.multiple(Cuda, place=PLACE, generator=lambda _, seed: torch.Generator().manual_seed(seed))
        )
        exits.enter_context(patch.object(settings, "_has_driver", lambda: True))
        exits.enter_context(patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor))
        exits.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        exits.enter_context(Mode())
        yield state


def install():
    """For the rest of this process, as Ray's hook for its workers."""
    state.exits = ExitStack()
    state.exits.enter_context(installed())
