"""The inference server: the worker that decides when each group of shards is served."""

import threading
import time
from collections import deque
from contextlib import AbstractContextManager
from dataclasses import replace
from queue import Empty, SimpleQueue

from trouper.envs.faults import failing_the_run
from trouper.errors import RunError
from trouper.machine import keep_freed_memory, use_one_thread
from trouper.rollout.central.batching import Batcher, InferencePlan
from trouper.rollout.central.messages import SERVER, Answer, Endpoint, Question
from trouper.rollout.central.sockets import Listener, Replies
from trouper.weights import Weights

_PATIENCE_SECONDS = 0.25  # for a group's slowest shard, which must not hold up the others if its env hangs

Event = tuple[Replies, Question | None] | Weights | None


class InferenceServer:
    def __init__(self, plan: InferencePlan) -> None:
        keep_freed_memory()
        use_one_thread()
        self._batcher = Batcher(plan)
        self._service: _Service | None = None

    def open(self, address: str | None) -> Endpoint:
        """Listens at its node's address. With none, it serves only an actor in this process."""
        if address is None:
            return _DirectLink(self._batcher)
        self._service = _Service(self._batcher, address)
        return self._service.listener.endpoint

    def load(self, weights: Weights) -> None:
        if self._service:  # A view would pin Ray's object store.
            self._service.events.put(replace(weights, data=weights.data.copy()))
        else:
            self._batcher.add(weights)

    def close(self) -> None:
        if self._service:
            self._service.listener.close()
            self._service.events.put(None)


def _blaming_the_policy() -> AbstractContextManager[None]:
    return failing_the_run(SERVER, lambda: "acting", "the policy")


class _DirectLink:
    """An endpoint and a link in one, which answers when the actor has nothing else to do."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._questions, self._answers = list[Question](), deque[Answer]()

    def connect(self) -> "_DirectLink":
        return _DirectLink(self._batcher)

    def send(self, question: Question) -> None:
        self._questions.append(question)

    def receive(self) -> Answer:
        if not self._answers:
            with _blaming_the_policy():
                self._answers.extend(self._batcher.answer(self._questions))
            self._questions = []
        return self._answers.popleft()

    def close(self) -> None:
        """It holds nothing but arrays."""


class _Service:
    """A thread that serves a group once each of its shards that is in the middle of a fragment has asked."""

    def __init__(self, batcher: Batcher, address: str) -> None:
        self._batcher = batcher
        self.events: SimpleQueue[Event] = SimpleQueue()
        self._open: dict[int, tuple[Replies, Question, float]] = {}  # by shard, oldest first, with when it came
        self._expected: dict[int, Replies] = {}  # the shards that will ask again soon
        self.listener = Listener(address, lambda actor, question: self.events.put((actor, question)))
        threading.Thread(target=self._run, name="inference", daemon=True).start()

    def _run(self) -> None:
        use_one_thread()
        while True:
            group, seconds = self._next_group()
            try:
                event = self.events.get(timeout=seconds)
            except Empty:
                self._serve(group)
                continue
            if event is None:
                return
            if isinstance(event, Weights):
                self._batcher.add(event)
            else:
                self._take(*event)

    def _take(self, actor: Replies, question: Question | None) -> None:
        if question:
            self._open.pop(question.shard, None)  # An actor that has been replaced may have left one.
            self._open[question.shard] = actor, question, time.monotonic()
            self._expected.pop(question.shard, None)
        else:
            self._open = {shard: own for shard, own in self._open.items() if own[0] is not actor}
            self._expected = {shard: own for shard, own in self._expected.items() if own is not actor}

    def _next_group(self) -> tuple[int, float | None]:
        """Gives the group to serve next, and how long to wait first. With nothing to serve, that is for ever."""
        group_of = self._batcher.group_of
        incomplete = {group_of[shard] for shard in self._expected}
        asking = [(group_of[shard], came) for shard, (_, own, came) in self._open.items() if self._has_weights(own)]
        for group, _ in asking:
            if group not in incomplete:
                return group, 0
        if not asking:
            return 0, None
        group, came = asking[0]
        return group, max(0, came + _PATIENCE_SECONDS - time.monotonic())

    def _serve(self, group: int) -> None:
        group_of = self._batcher.group_of
        self._expected = {shard: own for shard, own in self._expected.items() if group_of[shard] != group}
        shards = [i for i, (_, own, _) in self._open.items() if group_of[i] == group and self._has_weights(own)]
        asked = {shard: self._open.pop(shard) for shard in shards}
        answers: dict[int, Answer | RunError]
        try:
            with _blaming_the_policy():
                answers = {own.shard: own for own in self._batcher.answer([own[1] for own in asked.values()])}
        except RunError as error:
            answers = dict.fromkeys(asked, error)
        for shard, (actor, question, _) in asked.items():
            actor.put(answers[shard])
            if not question.is_last:
                self._expected[shard] = actor

    def _has_weights(self, question: Question) -> bool:
        """An actor may get a version a moment before the server does."""
        return question.version in self._batcher.versions
