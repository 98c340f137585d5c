"""A GPU for machines that have none: torch's `meta` device, with real values computed on the CPU.

It refuses what CUDA refuses: mixing devices, `.numpy()`, and a host sync during a capture or under
`torch.cuda.set_sync_debug_mode("error")`. A graph is a tape of kernels. Like CUDA's, it runs nothing as it is captured,
freezes every Python number, and replays on the same memory.

It runs only the operators of `pretend_kernels`. With `pretend_streams` it refuses a race between streams, and counts
the host's waits and the bytes in use.
"""

import threading
import warnings
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pretend_streams as streams
import torch
from pretend_kernels import READS_ON_THE_HOST, objection
from pretend_streams import block_of, current_stream, state, wait
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from trouper.devices import settings
from trouper.devices.cuda import Cuda

aten, PLACE, CPU = torch.ops.aten, torch.device("meta"), torch.device("cpu")
TRANSFERS = {aten._to_copy, aten.copy_}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=PLACE
        )
        tensor.inner, tensor.block = inner, block_of(inner)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        self.inner, self.block = other.inner, other.block

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = OnGpu(self.inner.clone())
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self):
        return f"OnGpu({self.inner})"

    def record_stream(self, stream):
        self.block.recorded.add(stream)


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    there, here = [x for x in tensors if isinstance(x, OnGpu)], [x for x in tensors if not isinstance(x, OnGpu)]
    assert not any(x.is_meta for x in here), "write torch.tensor(data).to(device), which keeps the data"
    wanted, kind = kwargs.get("device"), func.overloadpacket
    if not there and wanted != PLACE:
        return func(*args, **kwargs)
    onto_device = isinstance(args[0], OnGpu) if kind is aten.copy_ else wanted in (None, PLACE)
    indices = args[1] if kind in (aten.index, aten.index_put, aten.index_put_) else ()
    name, is_view = kind.__name__.removesuffix("_"), func.is_view or torch.Tag.inplace_view in func.tags
    has_host_indices = any(i is not None and (i.dtype == torch.bool or i.is_cpu) for i in indices)
    waits = name in READS_ON_THE_HOST or has_host_indices
    if is_transfer := kind in TRANSFERS and (here or not onto_device):
        source = args[1] if kind is aten.copy_ else args[0]
        is_async = kwargs.get("non_blocking", False) or (kind is aten.copy_ and args[2:] == (True,))
        waits = not is_async or state.tape is not None
        if onto_device:
            state.uploaded.append((source.dtype, source.nbytes, is_async))
        else:
            state.downloaded += source.nbytes
    elif not waits and there and any(x.dim() for x in here):
        raise RuntimeError(f"{func} was given tensors on two devices")
    if waits and (state.forbidden or state.tape is not None):
        wait(func)

    def plain(x):
        if isinstance(x, torch.Tensor) and not isinstance(x, OnGpu) and state.tape is not None:
            return x.clone()
        return x.inner if isinstance(x, OnGpu) else CPU if isinstance(x, torch.device) else x

    plain_args, plain_kwargs = tree_map(plain, (args, kwargs))
    given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    if given.get("training"):  # Batch normalisation's schema doesn't say that it changes these.
        written += [given.get("running_mean"), given.get("running_var")]
    written = [] if is_view else [x for x in tree_leaves(written) if isinstance(x, OnGpu)]
    if not is_view and (reason := objection(name, plain_args, plain_kwargs)):
        raise RuntimeError(f"{func} {reason}")
    if state.tape is not None:
        state.undo += [(x.inner, x.inner.clone()) for x in written]
    results = func(*plain_args, **plain_kwargs)
    if state.tape is not None and not is_view:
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
    results = tree_map(wrapped, results)
    if not is_view:
        new = [x for x in tree_leaves(results) if isinstance(x, OnGpu)]
        launch(func, {x.block for x in there}, {x.block for x in written + new})
    if waits:
        wait(func)
    elif is_transfer:
        (start_upload if onto_device else start_download)(source if onto_device else results)
    return results


def launch(func, reads, writes):
    if state.tape is None:
        current_stream().launch(func, reads, writes)
    else:
        state.reads.update(reads)
        state.writes.update(writes)


def start_upload(source):
    """Pinned memory must not be filled again while a copy may still be reading it."""
    if (key := source.untyped_storage()._cdata) in state.pinned:
        if not state.pinned[key][1] <= state.host:
            raise streams.Race("the host has overwritten pinned memory that a copy races to read")
        state.pinned[key][1] = current_stream().clock.copy()


def start_download(target):
    """Until the host has waited, it sees garbage."""
    array = target.numpy()
    state.arriving.append((current_stream().clock.copy(), array, array.copy()))
    array[...] = np.nan if array.dtype.kind == "f" else 1


def pin(tensor):
    state.pinned[tensor.untyped_storage()._cdata] = [tensor, state.host.copy()]
    return tensor


class Graph:
    def replay(self):
        state.replays += 1
        current_stream().launch("a graph", set(self.reads), set(self.writes))
        with torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
            for func, args, kwargs, results in self.tape:
                for old, new in zip(tree_leaves(results), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def capturing(graph, pool, stream, capture_error_mode):
    """The graphs of a pool keep, for good, as much memory as any of their captures had in use at once."""
    streams.synchronize()
    reserved, pool.block = pool.block.size if pool.block else 0, None
    state.tape, state.undo, generator = [], [], torch.get_rng_state()
    state.reads, state.writes = graph.reads, graph.writes = weakref.WeakSet(), weakref.WeakSet()
    peak, state.peak = state.peak, state.bytes
    try:
        yield
    finally:
        pool.block, graph.pool = streams.Block(max(reserved, state.peak - state.bytes)), pool
        graph.tape, state.tape, state.peak = state.tape, None, max(peak, state.peak)
        for tensor, before in reversed(state.undo):
            tensor.data.copy_(before)
        torch.set_rng_state(generator)


def check_rnn_input(layer, inputs, batch_sizes, check=torch.nn.RNNBase.check_input):
    if isinstance(inputs, OnGpu) and torch.is_grad_enabled() and not layer.training:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    check(layer, inputs, batch_sizes)


def run_thread(thread, run=threading.Thread.run):
    """A mode belongs to one thread, and the inference server computes in one of its own."""
    with Mode() if thread.name == "inference" else nullcontext():
        run(thread)


@contextmanager
def installed():
    cuda = {
        "init": lambda: None,
        "set_device": lambda place: None,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_capability": lambda index: (9, 0),
        "get_arch_list": lambda: ["sm_75", "sm_90"],
        "synchronize": streams.synchronize,
        "set_sync_debug_mode": lambda mode: setattr(state, "forbidden", mode == "error"),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "current_stream": current_stream,
        "stream": streams.on_stream,
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": lambda: SimpleNamespace(block=None),
    }
    streams.reset()
    with ExitStack() as exits:
        exits.enter_context(patch.multiple(torch.cuda, **cuda))
        exits.enter_context(
            patch.multiple(Cuda, place=PLACE, generator=lambda _, seed: torch.Generator().manual_seed(seed))
        )
        exits.enter_context(patch.object(settings, "_driver_version", lambda: 13))
        exits.enter_context(patch.object(torch.Tensor, "pin_memory", pin))
        exits.enter_context(patch.object(torch.nn.RNNBase, "check_input", check_rnn_input))
        exits.enter_context(patch.object(threading.Thread, "run", run_thread))
        exits.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        exits.enter_context(Mode())
        yield state


def install():
    """For the rest of this process, as Ray's hook for its workers."""
    state.exits = ExitStack()
    state.exits.enter_context(installed())
