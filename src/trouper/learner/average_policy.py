"""A league's average policy. Self-play circles an equilibrium, and the mean of its policies is near the centre."""

import math

import torch
from torch import Tensor

from trouper.accel.compiling import compiled
from trouper.arrays import State, Tree, on_host
from trouper.batches.metrics import Metrics, mean_metrics
from trouper.batches.rollout import Minibatch, Rollout
from trouper.devices.base import Device
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.targets import Target
from trouper.optim import Adam

_MINIBATCHES = 2
_MOST_VERSIONS, _MOST_BYTES = 256, 2**25
_LEAST_VERSIONS = 32  # that a large network may keep, whatever their bytes
_COPYING_ROUNDS = 16  # Until then the result is the policy itself, since a new Adam's steps would only add noise.
_SMOOTHING_ROUNDS, _SMOOTHING_SHARE = 4, 0.05  # The result is the student's mean weights over both together.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class DistilledAverage:
    """A student network that imitates past versions of the policy, on the observations of each round.

    The versions are evenly spaced over the run, and each counts by the square of its round. Averaging their weights
    instead would average logits and not probabilities, which leaves about twice the exploitability in Leduc poker.
    """

    def __init__(self, model: ActorCritic) -> None:
        self._distillation = _Distillation(model)
        self._smoothed = Target(self._distillation.student.network)
        self._versions: list[Tensor] = []
        self._rounds, self._interval = 0, 1

    def learn(self, rollout: Rollout) -> Metrics:
        """Call it after each of the algorithm's updates."""
        distillation, steps = self._distillation, list[Metrics]()
        self._rounds += 1
        distillation.follow_the_model(wholly=self._rounds <= _COPYING_ROUNDS)
        if self._rounds % self._interval == 0:
            self._add(distillation.current_version())
        if self._rounds <= _COPYING_ROUNDS:
            self._smoothed.update(1.0)
            return {}
        count = min(_MINIBATCHES, len(rollout.valid))  # Several learners agree on the length, but not on the envs.
        for index, batch in enumerate(rollout.minibatches(count)):
            # Multiples of the golden ratio cover the range more evenly than random numbers would.
            uniform = (self._rounds * _MINIBATCHES + index) * _GOLDEN_RATIO % 1
            distillation.teach_as(self._versions[int(len(self._versions) * uniform ** (1 / 3))])
            steps.append(distillation.step(batch))
        self._smoothed.update(1 / (_SMOOTHING_ROUNDS + _SMOOTHING_SHARE * self._rounds))
        return mean_metrics(steps)

    def arrays(self) -> Tree:
        """Gives a whole model's, or none before the first round."""
        return dict(on_host(dict(self._smoothed.network.state_dict()))) if self._rounds else {}

    def state(self) -> State:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {**on_host({**parts, "versions": self._versions}), "rounds": self._rounds, "interval": self._interval}

    def load(self, state: State, device: Device) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(device.restore(state[name]))
        self._versions = device.restore(state["versions"])
        self._rounds, self._interval = state["rounds"], state["interval"]

    def _add(self, version: Tensor) -> None:
        """Once there are too many, it drops every other one and doubles the interval."""
        self._versions.append(version)
        count, most = len(self._versions), min(_MOST_VERSIONS, max(_LEAST_VERSIONS, _MOST_BYTES // version.nbytes))
        if count >= most and count % 2 == 0:
            self._versions, self._interval = self._versions[1::2], 2 * self._interval

    def _parts(self) -> dict[str, Target[ActorCritic] | Adam]:
        return {"student": self._distillation.student, "adam": self._distillation.optimizer, "smoothed": self._smoothed}


class _Distillation:
    """The student, and a teacher that takes any version's weights.

    Where the encoder has weights, the student's features are its own, so its critic has to imitate the model's too.
    Otherwise it is a copy.
    """

    def __init__(self, model: ActorCritic) -> None:
        self._model, self.student, self._teacher = model, Target(model), Target(model)
        self._trains_critic = any(own.requires_grad for own in model.encoder.parameters())
        learned = [name for name, own in model.named_parameters() if own.requires_grad]
        of_policy = [name for name in learned if not name.startswith(("critic.", "critic_encoder."))]
        for name in learned if self._trains_critic else of_policy:
            self.student.network.get_parameter(name).requires_grad_()
        self._originals = [model.get_parameter(name) for name in of_policy]
        self._taught = [self._teacher.network.get_parameter(name) for name in of_policy]
        self.optimizer = Adam(self.student.network, 1e-3 if model.spaces.pictures else 1e-2)

    @torch.no_grad()
    def follow_the_model(self, wholly: bool) -> None:
        """Gives the student the parts of the model that it doesn't learn, or else all of them."""
        self._teacher.update(1.0)
        self.student.update(float(wholly))
        for own, original in zip(self.student.network.parameters(), self._model.parameters(), strict=True):
            if not own.requires_grad:
                own.copy_(original)

    @torch.no_grad()
    def current_version(self) -> Tensor:
        return torch.cat([own.flatten() for own in self._originals])

    @torch.no_grad()
    def teach_as(self, version: Tensor) -> None:
        for own, values in zip(self._taught, version.split([own.numel() for own in self._taught]), strict=True):
            own.copy_(values.view_as(own))

    @compiled
    def step(self, batch: Minibatch) -> Metrics:
        student, model, inputs = self.student.network, self._model, batch.inputs
        features = student.features(inputs)
        policy = student.to_distribution(student.policy(features), inputs.mask)
        loss = kl = batch.mean(self._teacher.network.distribution(inputs).kl(policy))
        if self._trains_critic:
            with torch.no_grad():
                values = model.run_critic(model.features(inputs), inputs)
            loss = loss + batch.mean((student.run_critic(features.detach(), inputs) - values).square().mean(1))
        self.optimizer.step(loss)
        return {"average_kl": kl}
