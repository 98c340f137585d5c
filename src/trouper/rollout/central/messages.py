"""What actors and the inference server say to each other."""

from typing import NamedTuple, Protocol

from trouper.arrays import Array, Tree

SERVER = "the inference server"


class Question(NamedTuple):
    """One step of one shard."""

    shard: int
    version: int  # of the weights
    observations: Tree
    memory: Array | None  # None stands for blank hidden states
    is_last: bool  # of its fragment


class Answer(NamedTuple):
    shard: int
    scores: Array
    memory: Array  # the next hidden states


class Link(Protocol):
    """An actor's connection. A shard has at most one question open, and the answers come in any order."""

    def send(self, question: Question) -> None: ...

    def receive(self) -> Answer: ...

    def close(self) -> None: ...


class Endpoint(Protocol):
    def connect(self) -> Link: ...
