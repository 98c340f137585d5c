"""A compiled function means what the plain one does, whatever its author keeps in Python."""

import itertools
import random
import sys
from collections import deque
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

from trouper import compiled, scheduled
from trouper.accel import compiling, program, scheduling
from trouper.algorithms import Schedule
from trouper.devices.base import Device
from trouper.devices.context import UpdateContext, current
from trouper.optim import Adam

CALLS = [0]
FADING = Schedule(start=1, end=0)


class Learner:
    shared = 0

    def __init__(self, habit):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        self.habit, self.count, self.scale, self.cache = habit, 0, 1.0, None
        self.network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Tanh(), nn.Linear(4, 1))
        self.optimizer, self.history = Adam(self.network, 0.05, eps=1e-3), deque(maxlen=3)
        self.generator, self.array, self.average = np.random.default_rng(0), np.ones(2), torch.zeros(())
        self.own_generator = torch.Generator().manual_seed(0)
        self.ticks = itertools.count() if habit is ticks else None
        CALLS[0] = Learner.shared = 0

    def step(self, x):
        loss = self.network(x).square().mean()
        norm = self.optimizer.step(loss * self.habit(self, loss.detach()))
        return {"loss": loss.detach(), "norm": norm}


def counts(self, loss):
    self.count += 1
    return self.count % 3 + 1


def counts_then_reads(self, loss):
    self.count += 1
    self.history.append(self.count)
    return sum(self.history) + loss.item()


def counts_in_a_global(self, loss):
    CALLS[0] += 1
    return CALLS[0]


def counts_in_the_class(self, loss):
    Learner.shared += 1
    return Learner.shared + float(loss)


def counts_in_an_array(self, loss):
    self.array[0] += 1
    return float(self.array[0])


def ticks(self, loss):
    return next(self.ticks) + 1


def caches(self, loss):
    if self.cache is None:
        self.cache = torch.full((), 2.0)
    return self.cache


def rebinds_a_tensor(self, loss):
    self.average = 0.5 * self.average + loss
    return self.average


def swallows_errors(self, loss):
    try:
        return loss.item()
    except Exception:
        return 0


def infers(self, loss):
    with torch.inference_mode():
        doubled = loss.double().float() * 2
    return doubled.clone()


def reseeds(self, loss):
    torch.manual_seed(1)
    return torch.rand(())


def freezes(self, loss):
    self.network[0].requires_grad_(self.scale != 2)
    return 1


def imports(self, loss):
    import counts_of_a_test

    counts_of_a_test.CALLS[0] += 1
    return counts_of_a_test.CALLS[0]


STEADY = {
    "freezing": freezes,
    "a literal tensor": lambda self, loss: torch.tensor([1.0]).add_(loss).sum(),
    "a compiled helper": lambda self, loss: compiled(lambda x: x * 2)(loss),
    "nothing": lambda self, loss: 1,
    "a tensor changed in place": lambda self, loss: self.average.add_(loss).clone(),
    "a schedule": lambda self, loss: scheduled(FADING),
    "an interval": lambda self, loss: 3 if current().every(3) else 1,
    "a generator of torch's": lambda self, loss: torch.rand((), generator=self.own_generator),
    "a number that each round changes": lambda self, loss: self.scale,
    "a cache": caches,
}
UNSTEADY = {
    **{own.__name__: own for own in (counts, counts_then_reads, counts_in_a_global, counts_in_the_class)},
    **{own.__name__: own for own in (counts_in_an_array, ticks, rebinds_a_tensor, swallows_errors)},
    **{own.__name__: own for own in (infers, reseeds, imports)},
    "a tensor of tensors": lambda self, loss: torch.tensor([loss, loss]).sum(),
    "a branch": lambda self, loss: 2 if loss > 0.05 else 1,
    "numpy": lambda self, loss: float(loss.numpy()),
    "a list": lambda self, loss: loss[None].tolist()[0],
    "a mask": lambda self, loss: torch.arange(9.0)[torch.arange(9) < 40 * loss].sum() + 1,
    "random": lambda self, loss: random.random(),
    "numpy's global generator": lambda self, loss: np.random.rand(),
    "a generator of numpy's": lambda self, loss: self.generator.random(),
    "env steps": lambda self, loss: 1 + current().env_steps,
}


def trained(habit, wrap):
    learner, context, metrics = Learner(habit), UpdateContext(Device(), total_steps=4), []
    step = wrap(learner.step)
    with context.active():
        for round_number in range(3):
            context.begin_round(round_number)
            learner.scale = 1.0 + round_number
            for _ in range(6):
                context.updates += 1
                metrics.append(step(torch.randn(8, 3)))
    return metrics, learner.network.state_dict(), learner.count


@pytest.mark.parametrize("name", STEADY | UNSTEADY)
def test_it_trains_as_the_plain_function_does_and_says_if_that_needs_python(name, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "counts_of_a_test", module := ModuleType("counts_of_a_test"))
    module.CALLS = CALLS
    habit = (STEADY | UNSTEADY)[name]
    torch.testing.assert_close(trained(habit, compiled), trained(habit, lambda own: own), atol=1e-4, rtol=1e-3)
    assert caplog.text.count("Learner.step runs eagerly") == (name in UNSTEADY)


def test_python_runs_once_for_each_shape_and_again_after_a_change_that_it_can_reach(monkeypatch):
    recorded, record = [], compiling.recording
    monkeypatch.setattr(compiling, "recording", lambda *args: recorded.append(1) or record(*args))

    class Scaler:
        def __init__(self, scale):
            self.scale, self.layer = scale, nn.Dropout(1.0).eval()

        @compiled
        def apply(self, x, shift=0):
            return self.layer(x) * self.scale + shift

    with UpdateContext(Device()).active():
        first, second = Scaler(2), Scaler(3)
        assert [own.apply(torch.ones(n)).sum() for own in (first, second) for n in (1, 2, 1, 2)] == [
            2,
            4,
            2,
            4,
            3,
            6,
            3,
            6,
        ]
        assert len(recorded) == 4
        first.layer.train()
        assert (first.apply(torch.ones(1)), first.apply(torch.ones(1), shift=5), len(recorded)) == (0, 5, 6)


def test_a_change_to_an_argument_reaches_the_caller_and_results_are_the_callers_own():
    function, values = compiled(lambda x: x.add_(1) * 2), torch.zeros(3)
    with UpdateContext(Device()).active():
        results = [function(values) for _ in range(3)]
    assert (values.tolist(), [own[0] for own in results]) == ([3, 3, 3], [2, 4, 6])


def test_an_argument_may_be_a_dict_that_it_fills_or_a_tensor_that_it_also_reaches():
    kept = torch.zeros(())

    def fill(found):
        found["sum"] = found["x"] + 1

    def bump(x):
        kept.add_(1)
        return x * 1

    fill, bump = compiled(fill), compiled(bump)
    with UpdateContext(Device()).active():
        for count in (1, 2, 3):
            fill(found := {"x": torch.tensor(count)})
            assert (found["sum"], bump(kept)) == (count + 1, count)


def test_an_error_on_either_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(compiling, "usable_cpus", lambda: 2)
    monkeypatch.setattr(scheduling, "_LONG_SECONDS", 1e-6)
    monkeypatch.setattr(scheduling, "_WAKING_SECONDS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    function, x = compiled(lambda x, a, b: (x @ x)[a].sum() + (x.T @ x)[b].sum()), torch.ones(200, 200)
    good, bad = torch.tensor([0]), torch.tensor([200])
    with UpdateContext(Device()).active():
        for indices in ((bad, good), (good, bad)):
            assert function(x, good, good) == 80_000
            with pytest.raises(IndexError):
                function(x, *indices)
    assert [program.is_worth_sharing([own.replay]) for own in function._recordings.values()] == [True]
