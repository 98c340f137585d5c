"""The layers under an actor-critic's two MLPs: its encoders and its memory. Only they need autograd."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trouper.algorithms.lanes import WORTHWHILE_FROM, Lanes
from trouper.algorithms.optimiser import FlatAdam
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.encoder import Inputs
from trouper.networks.memory import Unrolling

_PICTURES_AT_ONCE = 128  # on a CPU, where more would leave the cache


class Features(NamedTuple):
    for_policy: Tensor
    for_critic: Tensor
    encoded: Tensor
    halves: Sequence[list[Tensor]]  # the pieces that `encoded` was joined from, if each lane has a graph of its own


class Trunk:
    """On a CPU, each lane takes half of the pictures. The halves are the same with no second thread."""

    def __init__(self, model: ActorCritic, optimiser: FlatAdam, lanes: Lanes) -> None:
        self._model, self._optimiser, self._lanes = model, optimiser, lanes
        heads = {*model.policy.in_order, *model.critic.in_order, model.log_std}
        own = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in heads]
        halved = own and own[0].is_cpu and not model.blueprint.network.own_encoder  # which may keep state
        self._halved: list[Tensor] = list(model.encoder.parameters()) if halved else []
        self._whole = [parameter for parameter in own if parameter not in set(self._halved)]
        self.learns = bool(own)

    def run(self, inputs: Inputs, sequences: Unrolling | None, learning: bool = True) -> Features:
        halves = self._encode_halves(inputs, learning) if self._halved else ()
        with torch.set_grad_enabled(learning):
            if halves:
                encoded = torch.cat([piece.detach() for half in halves for piece in half]).requires_grad_(learning)
            else:
                encoded = self._model.encoder.forward(inputs)
            return Features(*self._model.features(inputs, sequences, encoded), encoded, halves)

    def backward(self, features: Features, of_policy: Tensor, of_critic: Tensor) -> None:
        """Sets the parameters' gradients. The policy's may be of the first rows only."""
        if not self.learns:
            return
        if missing := len(features.for_policy) - len(of_policy):
            of_policy = torch.nn.functional.pad(of_policy, (0, 0, 0, missing))
        both = (features.for_policy, of_policy), (features.for_critic, of_critic)
        pairs = [pair for pair in both if pair[0].requires_grad]
        if not pairs:  # The user's encoder has parameters that it doesn't use.
            return
        outputs, gradients = zip(*pairs, strict=True)
        wanted = self._whole + [features.encoded] * bool(features.halves)
        found = list(torch.autograd.grad(outputs, wanted, gradients, materialize_grads=True))
        if features.halves:
            found += self._differentiate_halves(features.halves, found.pop())
        torch._foreach_copy_(self._optimiser.gradients(self._whole + self._halved), found)

    def _encode_halves(self, inputs: Inputs, learning: bool) -> tuple[list[Tensor], list[Tensor]]:
        count = math.ceil(len(next(iter(inputs.values()))) / (2 * _PICTURES_AT_ONCE)) or 1
        pieces = {key: values.tensor_split(2 * count) for key, values in inputs.items()}

        def encode(numbers: range) -> list[Tensor]:
            with torch.set_grad_enabled(learning):
                return [self._model.encoder.forward({key: own[i] for key, own in pieces.items()}) for i in numbers]

        second = self._lanes.start(partial(encode, range(count, 2 * count)), WORTHWHILE_FROM)
        return encode(range(count)), second.result()

    def _differentiate_halves(self, halves: Sequence[list[Tensor]], gradient: Tensor) -> list[Tensor]:
        first, second = halves
        gradients = gradient.split([len(piece) for piece in first + second])
        work = partial(torch.autograd.grad, second, self._halved, gradients[len(first) :])
        beside = self._lanes.start(work, WORTHWHILE_FROM)
        own = torch.autograd.grad(first, self._halved, gradients[: len(first)])
        return [one.add_(other) for one, other in zip(own, beside.result(), strict=True)]
