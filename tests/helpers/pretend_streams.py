"""The pretend GPU's streams and memory: which work is sure to come before which, and how many bytes are in use.

A clock says, for each stream, how many of its kernels are known to have finished. A kernel that touches memory which
another stream's kernel has touched, with a write among the two, must know that one to have finished.
"""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

state = SimpleNamespace()
_local = threading.local()


def reset():
    vars(state).update(forbidden=False, tape=None, busy=0, replays=0, uploaded=[], downloaded=0)
    vars(state).update(waits=0, bytes=0, peak=0, host=Counter(), streams=[], arriving=[], pinned={})
    state.blocks, state.default = weakref.WeakValueDictionary(), Stream()


class Race(RuntimeError):
    pass


class Stream:
    def __init__(self, priority=0):
        self.clock, self.freed = Counter(), Counter()  # The second is of the last uses of the blocks that it got back.
        state.streams.append(self)

    def launch(self, what, reads, writes):
        self.clock |= state.host
        for block in {*reads, *writes}:
            self.require(block.written | block.read if block in writes else block.written, what)
        self.clock[self] += 1
        for block in reads:
            block.read[self] = self.clock[self]
        for block in writes:
            block.written, block.read = Counter({self: self.clock[self]}), Counter()

    def require(self, clock, what):
        if not clock <= self.clock | state.host:
            raise Race(f"{what} races with a kernel on another stream")

    def wait_stream(self, other):
        self.clock |= other.clock

    def synchronize(self):
        wait("a stream's synchronize", self.clock)

    def query(self):
        """Says for `state.busy` polls that there is work left."""
        state.busy -= 1
        return state.busy < 0


class Event:
    def __init__(self):
        self.clock = Counter()

    def record(self):
        self.clock = current_stream().clock.copy()

    def synchronize(self):
        """It is no wait for the device's work, since it is only ever asked about an old copy."""
        state.host |= self.clock


class Block:
    """The memory that a tensor and its views share. Like torch's allocator, a stream reuses its own blocks at once."""

    def __init__(self, size):
        self.size, self.stream, self.recorded, self.epoch = size, current_stream(), set(), state.default
        self.written, self.read = Counter(), Counter()
        if state.tape is None:
            self.stream.require(self.stream.freed, "reusing freed memory")
        state.bytes += size
        state.peak = max(state.peak, state.bytes)

    def __del__(self):
        if self.epoch is state.default:
            state.bytes -= self.size
            uses = self.written | self.read
            self.stream.freed |= Counter({own: uses[own] for own in uses.keys() - self.recorded})


def block_of(tensor):
    storage = tensor.untyped_storage()
    return state.blocks.get(storage._cdata) or state.blocks.setdefault(storage._cdata, Block(storage.nbytes()))


def current_stream():
    stream, epoch = getattr(_local, "stream", (None, None))
    return stream if epoch is state.default else state.default


@contextmanager
def on_stream(stream):
    before, _local.stream = current_stream(), (stream, state.default)
    try:
        yield
    finally:
        _local.stream = before, state.default


def wait(what, clock=None):
    """The host waits for a stream, which is when the copies that were on their way arrive."""
    if state.forbidden or state.tape is not None:
        raise RuntimeError(f"{what} makes the host wait for the device")
    state.waits += 1
    state.host |= current_stream().clock if clock is None else clock
    arriving, state.arriving = state.arriving, []
    for done, target, values in arriving:
        if done <= state.host:
            target[...] = values
        else:
            state.arriving.append((done, target, values))


def synchronize():
    wait("synchronize", Counter({stream: stream.clock[stream] for stream in state.streams}))


reset()
