"""The trained policy of another run, for an algorithm to learn from."""

import torch
from torch import Tensor

from trouper.actions import Ranges
from trouper.distributions import Distribution
from trouper.networks.model_config import TrainedModel
from trouper.networks.torch_policy import new_model
from trouper.spaces import MASK


class Teacher:
    """It has its own normalisers, and may see keys that its student doesn't. So it takes raw observations."""

    def __init__(self, trained: TrainedModel, device: torch.device) -> None:
        self._model = new_model(trained.config).requires_grad_(False).to(device)
        self._model.take(trained.weights.unpack())

    def __call__(self, observations: dict[str, Tensor]) -> Distribution:
        """Gives its policy at a batch's `observations`, without gradients."""
        names = [leaf.name for leaf in self._model.spaces.visible]
        seen = {name: values for name, values in observations.items() if name in (*names, MASK)}
        return self._model.distribution(self._model.normalize(seen))

    def actions(self, policy: Distribution) -> Tensor:
        """Gives the most likely actions of such a policy, within the bounds that the env would hold them to."""
        action = self._model.spaces.action
        return policy.mode().clamp(-1, 1) if isinstance(action, Ranges) and action.bounded.all() else policy.mode()

    def state_dict(self) -> dict[str, Tensor]:
        """It never changes, so a checkpoint holds none of it."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """See `state_dict`."""
