"""Algorithms as users write them on the public API."""

import random
import threading
from collections import deque
from enum import Enum
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

import trouper
from trouper.algorithms import Count, Fraction, OffPolicyConfig, PpoConfig, Retunable, SacConfig, Schedule
from trouper.algorithms.ppo import Ppo
from trouper.algorithms.sac import Sac
from trouper.networks import Critics, Target
from trouper.optim import Adam


class TunedConfig(PpoConfig):
    epochs: Count = 2
    mix: Retunable[Fraction] = 0.5
    fade: Schedule = 0.25
    note: str = ""


class Tuned(Ppo):
    def __init__(self, model, config: "TunedConfig"):
        super().__init__(model, config)
        self.mix = config.mix

    def update(self, rollout):
        own = {"mix": self.mix, "fade": trouper.scheduled(self.config.fade), "note": len(self.config.note)}
        return super().update(rollout) | own


class Tracker:
    def __init__(self, owner):
        self.owner, self.total = owner, 0.0


class Hoarder(nn.Module):
    """Its updates depend on state of many kinds, and it has no state_dict of its own."""

    def __init__(self, model, config: OffPolicyConfig):
        super().__init__()
        self.model, self.helper, self.scale = model, nn.Linear(1, 1), nn.Parameter(torch.ones(()))
        self.optimizers = {"all": torch.optim.Adam([*model.parameters(), *self.helper.parameters(), self.scale], 0.01)}
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizers["all"], 0.99)
        self.count, self.recent, self.tracker, self.later = 0, deque(maxlen=2), Tracker(self), None
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)

    def update(self, batch):
        self.count += 1
        self.recent.append(batch.rewards.mean())
        self.tracker.total += self.generators[0].random() + self.generators[1].random() + np.random.rand()
        self.later = torch.rand(1, generator=self.generators[2]) + (0 if self.later is None else 0.5 * self.later)
        target = self.helper(self.later) * self.scale + sum(self.recent) + self.tracker.total / self.count
        self.optimizers["all"].zero_grad()
        (self.model(batch.inputs).mode() - target).square().mean().backward()
        self.optimizers["all"].step()
        self.schedule.step()


class Counting(Sac):
    """A compiled update that counts in Python, and so can't be replayed."""

    count = 0

    @trouper.compiled
    def update(self, batch):
        self.count += 1
        return super().update(batch._replace(rewards=batch.rewards + self.count % 3))


class SometimesNoisy(Sac):
    """Every fourth update draws numbers that can't be drawn ahead, and only that one gives two more metrics."""

    @trouper.compiled
    def update(self, batch):
        if not batch.every(4):
            return super().update(batch)
        rewards = nn.functional.dropout(batch.rewards, 0.5)
        return super().update(batch._replace(rewards=rewards)) | {"kept": (rewards != 0).sum(), "dropout": 0.5}


class Numbering(Sac):
    """It returns a tensor that it goes on to change."""

    def __init__(self, model, config: SacConfig):
        super().__init__(model, config)
        self.number = torch.zeros(())

    def update(self, batch):
        return super().update(batch) | {"number": self.number.add_(1)}


class CompiledNumbering(Numbering):
    update = trouper.compiled(Numbering.update)


class Meddler:
    def __init__(self, model, how):
        self.model, self.how, self.optimizer = model, how, Adam(model, 0.01)
        if how == "a new layer":
            model.policy.insert(1, nn.Threshold(9, 9))
        if how == "an extra head":
            model.extra = nn.Linear(1, 1)

    def update(self, rollout):
        self.optimizer.step(-rollout.mean(rollout.evaluate().log_probs * rollout.rewards))
        if self.how == "an attribute":
            self.model.policy[0].module.gain = 30.0
        if self.how == "a hook":
            self.model.policy[-1].register_forward_hook(lambda layer, inputs, outputs: outputs + 1)
        return {"vector": rollout.rewards} if self.how == "a vector" else None


class Unsaveable:
    def __init__(self, model):
        self.lock = threading.Lock()

    def update(self, rollout):
        pass

    def state_dict(self):
        return {"lock": self.lock}

    def load_state_dict(self, state):
        pass


class Phase(Enum):
    EARLY, LATE = 1, 3


class Annealer(nn.Module):
    def __init__(self):
        super().__init__()
        self.number, self.tensor, self.dropout = 1.0, torch.ones(()), nn.Dropout(0.0)


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


class ChangingConfig(SacConfig):
    how: str = ""


class Changing(Sac):
    """At its third update, it changes something that no state_dict holds."""

    def __init__(self, model, config: ChangingConfig):
        super().__init__(model, config)
        self.count, self.phase, self.annealer, self.later = 0, Phase.EARLY, Annealer(), None
        self.first, self.second = (shared := [1.0]), shared
        self.options, self.lock, self.spaces = SimpleNamespace(scale=1.0), threading.Lock(), model.spaces
        self.evaluate, self.advance = partial(self.critics.evaluate), counter()
        if config.how == "no seed":
            self.generator = np.random.default_rng()
        if config.how == "no optimiser":
            self.dynamics = nn.Linear(1, 1)

    def update(self, batch):
        self.count += 1
        if self.count == 3:
            self.change(self.config.how)
        self.first[0] *= 0.9
        scale = self.annealer.number * self.annealer.tensor * self.phase.value * self.second[0] * self.options.scale
        return super().update(batch._replace(rewards=self.annealer.dropout(batch.rewards) * scale))

    def change(self, how):
        if how == "plain values":
            self.annealer.number, self.annealer.dropout.p, self.options.scale, self.phase = 2.0, 0.5, 3.0, Phase.LATE
            self.annealer.tensor.mul_(2)
        if how == "modes":
            self.log_temperature.requires_grad_(False)
            self.model.policy[0].requires_grad_(False)
            self.critics.eval()
        if how in ("a reset", "half a reset"):
            self.critics = Critics(self.model, self.config.critics)
            self.critic_optimizer = Adam(self.critics, self.config.lr, **self.config.adam)
            self.evaluate = partial(self.critics.evaluate)
        if how == "a reset":
            self.target_critics = Target(self.critics)
        if how == "another rate":
            self.critic_optimizer = Adam(self.critics, 0.1)
        if how == "a late module":
            self.later = nn.Linear(1, 1)
        if how == "a closure":
            self.advance()
