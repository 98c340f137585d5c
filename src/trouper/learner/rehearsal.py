"""Building the user's own networks and algorithm once, so that a mistake in them refuses the job."""

import logging
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trouper.arrays import Tree, on_host
from trouper.devices.base import Device
from trouper.devices.context import UpdateContext
from trouper.devices.recording import Unrecordable, recording
from trouper.envs.faults import refusing_the_job
from trouper.errors import JobError
from trouper.learner.algorithm_state import AlgorithmState
from trouper.learner.learner import new_algorithm
from trouper.learner.models import AnyModel, new_trained_model, policies_of
from trouper.learner.plan import LearnerPlan
from trouper.learner.repeatability import unrepeatable_operations
from trouper.learner.state_encoding import GENERATORS, state_of
from trouper.networks.bodies import BatchNorm
from trouper.networks.encoder import Inputs
from trouper.networks.model import Model
from trouper.networks.settings import OwnModule
from trouper.networks.torch_policy import new_model
from trouper.optim import Adam
from trouper.randomness import GlobalGenerators

log = logging.getLogger(__name__)

_ROWS = 5

Stage = Callable[[Model, slice | Tensor], Tensor]
"""One part of a model's policy, applied to some rows of fixed random inputs."""


class Rehearsal(NamedTuple):
    weights_bytes: int
    inexact: list[str]  # why a run would not repeat
    mixing_rows: list[str]  # the centrally served modules in which a row's rounding may depend on the other rows


def rehearse(plan: LearnerPlan, has_central_inference: bool) -> Rehearsal:
    plan = next(iter(plan.by_owner().values()))
    config, device = plan.setup.model_config, Device()
    modules = config.network.own_modules
    with GlobalGenerators(0, "rehearsal").active(), UpdateContext(device, kernels=False).active():
        names, key = " with ".join(dict.fromkeys(own.name for own in modules)), modules[0].key if modules else ()
        with refusing_the_job(names, "build and run", key if len(modules) == 1 else ("network",)):
            model = new_trained_model(plan)
            policy = next(iter(policies_of(model).values()))
            for own, stage in _stages(policy):
                if fault := _impurity(stage, policy, new_model(config)):
                    raise JobError(f"{own.name} would differ between the learner and actors: {fault}", own.key)
            _require_one_recurrence(policy)
            served = _stages(policy) if has_central_inference else ()
            mixing = [own.name for own, stage in served if own.key[-1] != "head" and _mixes_rows(stage, policy)]
            unrepeatable = list(_unrepeatable_modules(policy)) if plan.device.name == "cuda" else []
        with refusing_the_job(plan.algorithm.name, "start", ("algorithm", "name")):
            shapes = _policy_shapes(policy)
            algorithm = new_algorithm(plan, model)
            if changed := sorted(shapes ^ _policy_shapes(policy)):
                raise JobError(
                    f"{plan.algorithm.name} changes the model's {changed[0][0]}, so the actors and the learner would "
                    "compute different policies. Actors build the policy from the job: name your layers under `network`"
                )
            state = AlgorithmState(algorithm, model, device)
            state.load(state.save())
            unseeded = _unseeded_generators(plan) if _generators(state) else []
    _warn_of_untrained_parameters(plan.algorithm.name, algorithm, model, state)
    if plan.learners > 1:
        _require_shared_steps(plan.algorithm.name, algorithm)
    return Rehearsal(sum(array.nbytes for array in _arrays(policy).values()), unseeded + unrepeatable, mixing)


def _unrepeatable_modules(model: Model) -> Iterator[str]:
    for own, stage in _stages(model):
        if found := unrepeatable_operations(partial(stage, model, slice(None)), list(model.parameters())):
            reason = f"{own.name} uses {', '.join(found)}, whose sums don't repeat on a GPU"
            log.warning(f"the run will not be reproducible: {reason}. Use other layers, or resources.device=cpu")
            yield reason


def _generators(state: AlgorithmState) -> dict[str, bytes]:
    found = {path: own for path, own in state.objects.items() if isinstance(own, GENERATORS)}
    return {path: pickle.dumps(on_host(state_of(own))) for path, own in found.items()}


def _unseeded_generators(plan: LearnerPlan) -> list[str]:
    states = []
    for _ in range(2):
        with GlobalGenerators(0, "rehearsal").active():
            model = new_trained_model(plan)
            states.append(_generators(AlgorithmState(new_algorithm(plan, model), model, Device())))
    reasons = [f"the algorithm's {path} has no seed" for path, state in states[0].items() if state != states[1][path]]
    for reason in reasons:
        log.warning(f"the run will not be reproducible: {reason}. Seed it with np.random.randint(2**31)")
    return reasons


def _warn_of_untrained_parameters(name: str, algorithm: Any, model: AnyModel, state: AlgorithmState) -> None:
    """It judges only an algorithm whose optimisers are all Trouper's, since any other may train what it likes."""
    optimizers = [own for own in state.objects.values() if hasattr(own, "step") and hasattr(own, "state_dict")]
    if not optimizers or not all(isinstance(own, Adam) for own in optimizers):
        return
    trained = {parameter for own in optimizers for parameter in own.parameters} | set(model.parameters())
    for path, own in (vars(algorithm) | state.objects).items():
        parameters = own.parameters() if isinstance(own, nn.Module) else [own] if isinstance(own, nn.Parameter) else []
        if any(parameter.requires_grad and parameter not in trained for parameter in parameters):
            log.warning(
                f"no optimiser of {name} trains its {path}; give it to one, or call requires_grad_(False) on it"
            )


def _stages(model: Model) -> Iterator[tuple[OwnModule, Stage]]:
    """Gives each module of the user's that actors run."""
    network, features = model.config.network, torch.rand(_ROWS, model.feature_size)
    if own := network.own("encoder"):
        inputs = Inputs({leaf.name: torch.rand(_ROWS, *leaf.input_shape) for leaf in model.spaces.visible})
        yield own, lambda model, rows: model.encoder(inputs.rows(rows))
    if (own := network.own("memory")) and model.memory:
        x, state = torch.rand(_ROWS, model.encoder.width), torch.zeros(_ROWS, model.memory.width)
        yield own, lambda model, rows: torch.cat(model.memory.step(x[rows], state[rows]), 1)  # type: ignore[union-attr]
    if own := network.actor_body.own:
        yield own, lambda model, rows: model.policy(features[rows])
    if own := network.own("head"):
        outputs = model.policy(features).detach()
        yield own, lambda model, rows: model.to_distribution(outputs[rows], None).mode().float()


@torch.no_grad()
def _impurity(stage: Stage, model: Model, other: Model) -> str:
    """Says why a row's outputs don't follow from its inputs and the broadcast weights alone, if they don't."""
    before, outputs = _arrays(model), stage(model, slice(None))
    if changed := [name for name, array in _arrays(model).items() if array.tobytes() != before[name].tobytes()]:
        return f"its forward pass changes {changed[0].partition('module.')[2]}; leave running statistics to `normalize`"
    if not _are_close(outputs, stage(model, slice(None))):
        return "it gives other outputs for the same inputs; draw no random numbers, and keep no state, in forward"
    if not _are_close(outputs[:2], stage(model, slice(2))):
        return "one observation's features depend on the others in its batch; use LayerNorm for batch statistics"
    other.take(before)
    if not _are_close(outputs, stage(other, slice(None))):
        return "it holds random values outside its state_dict; keep them with register_buffer"
    return ""


@torch.no_grad()
def _mixes_rows(stage: Stage, model: Model) -> bool:
    """A mixture of experts does, by the sizes of its products, and so does subtracting a whole batch's maximum."""
    try:
        with recording(model.device, [torch.default_generator]):
            outputs = stage(model, slice(None))
    except Unrecordable:  # The values may decide what it computes.
        return True
    alone = torch.stack([stage(model, torch.full((_ROWS,), row))[row] for row in range(_ROWS)])
    return not torch.allclose(outputs, alone, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def _require_one_recurrence(model: Model) -> None:
    """Actors call a core's `step`, and the learner its `unroll`."""
    own, core = model.config.network.own("memory"), model.memory
    if not (own and core and core.can_unroll):
        return
    x, first = torch.rand(4, _ROWS, model.encoder.width), torch.zeros(_ROWS, core.width)
    state, stepped = first, []
    for row in x:
        features, state = core.step(row, state)
        stepped.append(features[:, model.encoder.width :])
    if not _are_close(torch.stack(stepped), core.unroll(x, first)):
        message = "its unroll gives other outputs than its step; correct it, or remove it"
        raise JobError(f"{own.name} would differ between the learner and actors: {message}", own.key)


def _require_shared_steps(name: str, algorithm: Any) -> None:
    """Only Trouper's optimiser and its batch normalisation keep several learners the same."""
    parts = [part for own in vars(algorithm).values() for part in _members(own)]
    layers = [layer for part in parts if isinstance(part, nn.Module) for layer in part.modules() if layer.training]
    if any(isinstance(part, torch.optim.Optimizer) for part in parts) or not any(
        isinstance(own, Adam) for own in parts
    ):
        problem = "takes its own gradient steps, which learners can't share; use trouper.optim.Adam"
    elif any(getattr(layer, "track_running_stats", False) and not isinstance(layer, BatchNorm) for layer in layers):
        problem = "keeps batch statistics that learners can't share; use trouper.networks.BatchNorm"
    else:
        return
    raise JobError(f"{name} {problem}, or set resources.learners=1", ("resources", "learners"))


def _policy_shapes(model: Model) -> set[tuple[str, torch.Size]]:
    parts = ("encoder", "memory", "policy", "head", "log_std")
    return {(name, own.shape) for name, own in model.state_dict().items() if name.partition(".")[0] in parts}


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)


def _arrays(model: Model) -> Tree:
    return dict(on_host(model.state_dict()))
