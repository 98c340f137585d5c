"""The critics of a trained off-policy algorithm. They stay with the learner, so they are rebuilt from its state."""

import os

import torch

from trouper.algorithms.loading import AlgorithmSpec
from trouper.api.trained import Trained
from trouper.arrays import Array, Tree
from trouper.devices.base import Device
from trouper.devices.context import UpdateContext
from trouper.learner.algorithm_state import AlgorithmState
from trouper.machine import torch_defaults
from trouper.networks.critics import Critics
from trouper.networks.model_config import ModelConfig
from trouper.networks.torch_policy import new_model
from trouper.randomness import GlobalGenerators
from trouper.spec.job_code import code_of
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.configuring import configured


class TrainedCritics:
    """The algorithm's attribute `critics`, which must be a `trouper.networks.Critics`."""

    def __init__(self, trained: Trained, saved: SavedPolicy, config: ModelConfig) -> None:
        job, device = trained.draft().job(), Device()
        if job.algorithm.named_teacher:
            raise ValueError("this policy learned from a teacher, and has no critics that can be built without it")
        if (state := saved.algorithm_state(trained.learner_state())) is None:
            raise ValueError("this policy has no critics of its own, since it learned in a team or was frozen")
        trained.untrusted.refuse_any_in(job, ["algorithm"])
        spec = AlgorithmSpec.of(configured(job, None).algorithm, code_of(job, ["algorithm"], [os.getcwd()]))
        with torch_defaults(), GlobalGenerators(0, "acting").active(), UpdateContext(device, kernels=False).active():
            self._model = new_model(config)
            algorithm = spec.build(self._model)
            if not isinstance(critics := getattr(algorithm, "critics", None), Critics):
                raise ValueError(f"{job.algorithm.name} has no `critics`, so its policy has no action values")
            self._model.take(saved.weights.unpack())
            AlgorithmState(algorithm, self._model, device).load(state)
        self._critics = critics

    @torch.no_grad()
    def values(self, observations: Tree, actions: Array | None) -> Array:
        """Gives the lowest critic's values, as [N] or [N, options]."""
        inputs = self._model.normalize({name: torch.tensor(values) for name, values in observations.items()})
        values = self._critics.evaluate(inputs, None if actions is None else torch.tensor(actions))
        found: Array = self._critics.means(values).amin(0).numpy()
        return found
