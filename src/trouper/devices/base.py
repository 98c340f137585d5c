"""What workers and algorithms ask of a device, as the CPU answers it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trouper.arrays import mapped
from trouper.devices.tensors import borrowed

F = TypeVar("F", bound=Callable[..., Any])


class Device:
    place = torch.device("cpu")
    has_graphs = False

    def upload(self, nest: Any) -> Any:
        """With a tensor in place of each array. Here they are `borrowed`, so copy them before any arithmetic."""
        return mapped(lambda x: borrowed(x) if isinstance(x, np.ndarray) else x, nest)

    def download(self, nest: Any) -> Any:
        """With an array in place of each tensor, after one wait for the device. Here they are views."""
        return mapped(lambda x: x.detach().numpy() if isinstance(x, Tensor) else x, nest)

    def restore(self, nest: Any) -> Any:
        """Undoes `on_host`. It keeps every dtype, and is not meant to be quick."""
        return mapped(lambda x: torch.from_numpy(x.copy()).to(self.place) if isinstance(x, np.ndarray) else x, nest)

    def scalar(self, value: float) -> Tensor:
        """A number that a graph reads anew at each replay, where a Python one would be frozen into it."""
        return torch.full((), value, dtype=torch.float32, device=self.place)

    def generator(self, seed: int) -> torch.Generator:
        """For draws outside a graph."""
        return torch.Generator(self.place).manual_seed(seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seeds torch's global generators, which graphs follow too, and puts their states back afterwards."""
        with self.keeping_generators():
            for generator in self.global_generators():
                generator.manual_seed(seed)
            yield

    @contextmanager
    def keeping_generators(self) -> Iterator[None]:
        """Puts the states of torch's global generators back afterwards."""
        states = [(generator, generator.get_state()) for generator in self.global_generators()]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Applies the job's precision, and leaves the process's own settings as it found them."""
        yield

    def graphed(self, function: F) -> F:
        """`function`, made quick to launch. `devices/graphs.py` says what it may do."""
        return function

    def can_capture(self, function: Callable[[], object]) -> bool:
        """Calls it once, and says whether it could be part of a graph."""
        return False

    def busy(self) -> bool:
        """Whether work that has been launched is still running."""
        return False

    def global_generators(self) -> list[torch.Generator]:
        return [torch.default_generator]
