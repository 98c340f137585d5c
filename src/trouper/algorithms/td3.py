"""TD3 (Fujimoto et al., 2018, arXiv:1802.09477). With one critic, no delay and no target noise, it is DDPG."""

from functools import partial

from torch import Tensor

from trouper.algorithms.base import Lesson, Round
from trouper.algorithms.critics import Critics, Target
from trouper.algorithms.lanes import Lanes
from trouper.algorithms.minibatch import Minibatch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.off_policy import Td3Settings
from trouper.arrays import State
from trouper.networks.model import ActingModel
from trouper.networks.tower import Tower


class Td3:
    def __init__(self, model: ActingModel, settings: Td3Settings) -> None:
        self._policy, self._settings = Tower(model.encoder, model.policy), settings
        self._target_policy = Target(self._policy, settings)
        self._critics = Critics(model, settings)
        self._optimiser = FlatAdam(self._policy, settings.max_grad_norm, epsilon=1e-8)
        self._lanes = Lanes()

    def update(self, batch: Minibatch, now: Round, update: int) -> Lesson:
        lr = now.value(self._settings.lr)
        differentiate_critics = partial(self._differentiate_critics, batch, now.normal(*batch.actions.shape))
        if update % self._settings.policy_delay:
            errors, metrics = differentiate_critics()
        else:
            (errors, metrics), loss = self._lanes.both(
                differentiate_critics,
                partial(self._differentiate_policy, batch),
                len(batch.rewards) * self._critics.size,
            )
            metrics |= {"policy_loss": loss, "policy_grad_norm": self._optimiser.step(lr)}
        self._target_policy.follow(update)
        return errors, metrics | self._critics.step(lr, update)

    def _differentiate_critics(self, batch: Minibatch, noise: Tensor) -> Lesson:
        reach = self._settings.target_noise_clip
        smoothing = (noise * self._settings.target_noise).clamp_(-reach, reach)
        actions = (self._target_policy.network(batch.next_inputs).tanh() + smoothing).clamp_(-1, 1)
        next_values = self._critics.target.network(batch.next_inputs, actions)[..., 0].amin(0)
        return self._critics.differentiate(batch, next_values)

    def _differentiate_policy(self, batch: Minibatch) -> Tensor:
        actions = self._policy(batch.inputs).tanh()
        loss = -self._critics.online.frozen(batch.inputs, actions, member=0).mean()
        self._optimiser.differentiate(loss)
        return loss.detach()

    def state(self) -> State:
        return {
            "critics": self._critics.state(),
            "target_policy": self._target_policy.state(),
            "optimiser": self._optimiser.state(),
        }

    def load(self, state: State) -> None:
        self._critics.load(state["critics"])
        self._target_policy.load(state["target_policy"])
        self._optimiser.load(state["optimiser"])
