"""Whether a job is large enough to gain from a GPU, and whether it would fill one. Only the job decides that."""

from collections.abc import Sequence
from itertools import pairwise

from trouper.algorithms.configs import OWN, kind_of
from trouper.envs.settings import EnvSettings
from trouper.networks.settings import Body
from trouper.spaces import Spaces
from trouper.spec.job import Job

# Multiply-adds in one forward pass of a minibatch. Below the first, launching kernels takes longer than a CPU does.
_LEAST_FOR_A_GPU, _MOST_TO_SHARE = 2**24, 2**28
_LEAST_TENSOR_ENVS = 256
_USUAL_SEQUENCE = 16
_SMALL_SHARE = 0.25


def has_heavy_learner(job: Job, spaces: Sequence[Spaces] = ()) -> bool:
    """Without the `spaces`, it takes the observations to be small."""
    return _fills_a_gpu(job, spaces) or _multiply_adds(job, spaces) >= _LEAST_FOR_A_GPU


def has_few_tensor_envs(job: Job) -> bool:
    """Whether its only envs that could be on a GPU are built-in ones, of which a CPU steps so few as quickly."""
    envs = [group.env or job.env for group in job.rollout.groups]
    simulators = [env for env in envs if env.may_give_tensors]
    is_few = sum(job.rollout.sizes) < _LEAST_TENSOR_ENVS
    return bool(simulators) and is_few and all(map(_is_built_in, simulators))


def gpu_share(job: Job, spaces: Sequence[Spaces], has_gpu_shards: bool) -> float:
    is_small = not (has_gpu_shards or _fills_a_gpu(job, spaces) or (job.replay and job.replay.on_device is True))
    return _SMALL_SHARE if is_small else 1.0


def _is_built_in(env: EnvSettings) -> bool:
    return env.source == "tensor"


def _fills_a_gpu(job: Job, spaces: Sequence[Spaces]) -> bool:
    """A module or an algorithm of the user's may be of any size."""
    network = job.network
    has_costly_layers = network.own_modules or kind_of(job.algorithm) == OWN or network.memory == "transformer"
    has_pictures = any(own.pictures for own in spaces) or network.encoder == "attention"
    is_parallel = job.resources.learners > 1 or job.rollout.inference == "central"
    return bool(has_costly_layers or has_pictures or is_parallel) or _multiply_adds(job, spaces) > _MOST_TO_SHARE


def _multiply_adds(job: Job, spaces: Sequence[Spaces]) -> int:
    """It counts the policy and each critic of a built-in algorithm."""
    network, algorithm, features = job.network, job.algorithm, max((own.features for own in spaces), default=1)
    steps = sum(job.rollout.sizes) * job.rollout.length
    rows: int = getattr(algorithm, "batch_size", None) or steps // getattr(algorithm, "minibatches", 1)
    core = 0 if network.memory == "none" else 4 * network.memory_size * (features + network.memory_size)
    if core and job.replay and "batch_size" in algorithm.model_fields_set:  # The default is lowered for sequences.
        rows *= job.replay.sequence_length or _USUAL_SEQUENCE
    critics: int = getattr(algorithm, "critics", 1) * _weights_of(network.critic_body, features)
    return rows * (core + _weights_of(network.actor_body, features) + critics)


def _weights_of(body: Body, features: int) -> int:
    blocks = sum(8 * width**2 for width in body.hidden) if body.name == "residual" else 0
    return blocks + sum(inputs * outputs for inputs, outputs in pairwise([features, *body.hidden]))
