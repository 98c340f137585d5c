"""Requests for fragments, and the calls that carry them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from trouper.arrays import State
from trouper.envs.calls import EnvCall
from trouper.learner.worker import SingleAgentWorker
from trouper.rollout.actor import Actor
from trouper.runtime.base import Future, Worker, awaited
from trouper.training.learners import Collected
from trouper.weights import Weights

T = TypeVar("T")

_LARGEST_BATCH = 16  # fragments from one call, since an actor holds them all until the last is done


@dataclass(eq=False)
class Request:
    """For one fragment. Its futures are replaced if the fragment has to be collected again."""

    shard: int
    version: int
    weights: Future[Weights]
    calls: list[EnvCall]  # of callbacks, which come before it
    fragment: Collected = field(init=False)
    receipt: Future[Sequence[State] | None] = field(init=False)  # of the changes to its batch's snapshots
    place: int = 0  # in its batch, which is the fragments that one call gives
    batch_size: int = 1
    changes: State | None = None
    arrived: bool = False


def grouped(requests: Sequence[Request], key: Callable[[Request], T]) -> dict[T, list[Request]]:
    groups: dict[T, list[Request]] = {}
    for request in requests:
        groups.setdefault(key(request), []).append(request)
    return groups


def send_to_actor(actor: Worker[Actor], requests: Sequence[Request]) -> None:
    """They are for one version. Several go in one call, because each call takes a millisecond of the runner's time."""
    weights = awaited(requests[0].weights)
    for batch in (requests[first : first + _LARGEST_BATCH] for first in range(0, len(requests), _LARGEST_BATCH)):
        shards = [(request.shard, request.calls) for request in batch]
        receipt, *fragments = actor.call_for_many(1 + len(batch), Actor.deliver_several, shards, weights)
        for place, (request, fragment) in enumerate(zip(batch, fragments, strict=True)):
            request.fragment, request.receipt = fragment, receipt
            request.place, request.batch_size = place, len(batch)


def send_to_learner(learner: Worker[SingleAgentWorker], requests: Sequence[Request], learned: Sequence[int]) -> None:
    """Takes how many of each shard's fragments the learner has been given."""
    for request in requests:
        request.fragment, request.receipt = learner.call_for_two(
            SingleAgentWorker.keep, request.shard, awaited(request.weights), learned[request.shard], request.calls
        )
