"""Encoders and algorithms as users write them, with their habits and mistakes."""

import math
import threading
import time

import torch
from torch import nn


class Habits(nn.Module):
    """Dropout, batch normalisation, a frozen layer, an unused one, and a change to its input."""

    def __init__(self, shapes, width=(6, 5)):
        super().__init__()
        assert isinstance(width, tuple)
        self.frozen = nn.Linear(sum(map(math.prod, shapes.values())), width[0]).requires_grad_(False)
        self.layers = nn.Sequential(nn.Linear(*width), nn.BatchNorm1d(width[1]), nn.Dropout(), nn.GELU())
        self.register_buffer("attention_mask", torch.tensor([0, -math.inf]))
        self.unused = nn.Linear(1, 1)

    def forward(self, observations):
        return self.layers(self.frozen(torch.cat([x.mul_(2).flatten(1) for x in observations.values()], 1)))


class Shapeless(nn.Module):
    def __init__(self, shapes):
        super().__init__()

    def forward(self, observations):
        return observations["obs"].sum()


class Mismatched(Shapeless):
    def forward(self, observations):
        return nn.Linear(99, 1)(observations["obs"])


class Fickle(Shapeless):
    def forward(self, observations):
        return observations["obs"] + 100 * torch.compiler.is_exporting()


class Impure(nn.Module):
    def __init__(self, shapes, how):
        super().__init__()
        self.how, self.loose = how, torch.randn(4)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, observations):
        x = observations["obs"]
        if self.how == "running":
            self.mean += x.mean(0)
        return {"random": torch.rand_like(x), "batch": x - x.mean(0), "loose": x * self.loose}.get(self.how, x)


class Stashing(nn.Module):
    """Keeps its work in an attribute, and notes the threads that call it."""

    threads = set()

    def __init__(self, shapes):
        super().__init__()
        self.linear = nn.Linear(shapes["obs"][0], 8)

    def forward(self, observations):
        self.threads.add(threading.get_ident())
        self.work = self.linear(observations["obs"])
        return self.work.tanh()


class Curved:
    """Turns training mode on, and takes a second derivative."""

    def __init__(self, model):
        self.model = model.train()

    def update(self, rollout):
        log_probs, last = rollout.evaluate().log_probs, next(self.model.parameters())
        (gradient,) = torch.autograd.grad(log_probs.sum(), last, create_graph=True)
        curvature = torch.autograd.grad(gradient.square().sum(), last)[0].abs().max()
        return {"gap": (log_probs - rollout.log_probs).abs().max(), "curvature": curvature}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Jitter:
    """Draws from torch's global generator, and has state of many kinds."""

    def __init__(self, model, size=0.01, fail_at=None):
        self.model, self.fail_at = model, fail_at
        self.state = {"sizes": (size, [2]), 7: torch.zeros(()), "none": None}

    def update(self, rollout):
        if rollout.env_steps == self.fail_at:
            raise ZeroDivisionError("my mistake")
        assert isinstance(self.state["sizes"], tuple)
        self.state[7] += 1
        for parameter in self.model.parameters():
            parameter.data = parameter.data + self.state["sizes"][0] * self.state[7] * torch.randn_like(parameter)
        return {"updates": 3, "mine": self.state[7]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Dawdler(Jitter):
    def update(self, rollout):
        time.sleep(0.03)


class Forgetful:
    def __init__(self, model):
        pass

    def update(self, rollout):
        pass

    def state_dict(self):
        return {}


class Unit(torch.nn.Module):
    """Its features are NaN for an observation of zeros."""

    def __init__(self, shapes):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(shapes["obs"]))

    def forward(self, inputs):
        scaled = inputs["obs"] * self.scale
        return scaled / scaled.norm(dim=1, keepdim=True)


class Plain:
    """A policy gradient with momentum, whose state is on the model's device."""

    def __init__(self, model):
        self.parameters = list(model.parameters())
        self.momenta = [torch.zeros_like(parameter) for parameter in self.parameters]

    def update(self, rollout):
        found = rollout.evaluate()
        loss = (found.values - rollout.rewards - found.next_values).square().mean() - found.log_probs.mean()
        gradients = torch.autograd.grad(loss, self.parameters)
        self.momenta = [0.9 * momentum + new for momentum, new in zip(self.momenta, gradients, strict=True)]
        for parameter, momentum in zip(self.parameters, self.momenta, strict=True):
            parameter.detach().sub_(momentum, alpha=0.01)

    def state_dict(self):
        return {"momenta": self.momenta}

    def load_state_dict(self, state):
        self.momenta = state["momenta"]
