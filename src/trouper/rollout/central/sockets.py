"""The connections between actors and the inference server.

A call through Ray would take longer than most steps do. Each side proves that it has the server's key, which only Ray
has carried, before anything is unpickled.
"""

import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from queue import SimpleQueue

from trouper.errors import RunError, WorkerLost
from trouper.rollout.central.messages import SERVER, Answer, Question

_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class SocketEndpoint:
    address: str
    port: int
    key: bytes = field(repr=False)

    def connect(self) -> "SocketLink":
        return SocketLink(self)


class SocketLink:
    def __init__(self, endpoint: SocketEndpoint) -> None:
        self._place = f"{endpoint.address}:{endpoint.port}"
        with self._reaching():
            self._connection = _wrapped(socket.create_connection((endpoint.address, endpoint.port), _CONNECT_SECONDS))
            answer_challenge(self._connection, endpoint.key)
            deliver_challenge(self._connection, endpoint.key)

    def send(self, question: Question) -> None:
        with self._reaching():
            self._connection.send(question)

    def receive(self) -> Answer:
        with self._reaching():
            answer: Answer | RunError = self._connection.recv()
        if isinstance(answer, RunError):
            raise answer
        return answer

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, AuthenticationError) as error:
            reason = str(error) or "it closed the connection"
            raise WorkerLost(f"an actor can't reach {SERVER} at {self._place}: {reason}", SERVER) from None


Replies = SimpleQueue[Answer | RunError | None]
"""What is put here goes to one actor."""


class Listener:
    """Each actor has a thread that reads and one that writes, so that no actor holds up the server or another actor.

    `on_question` gets the actor's `Replies` with each question, and then with None when the actor has gone.
    """

    def __init__(self, address: str, on_question: Callable[[Replies, Question | None], None]) -> None:
        self._on_question = on_question
        self._socket = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        self.endpoint = SocketEndpoint(address, self._socket.getsockname()[1], secrets.token_bytes(32))
        threading.Thread(target=self._accept, name="inference-listener", daemon=True).start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)  # which ends the wait in `accept`
        self._socket.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection = _wrapped(self._socket.accept()[0])
                threading.Thread(target=self._read, args=[connection], name="inference-reader", daemon=True).start()

    def _read(self, connection: Connection) -> None:
        replies: Replies = SimpleQueue()
        threading.Thread(target=_write, args=[connection, replies], name="inference-writer", daemon=True).start()
        with suppress(OSError, EOFError, AuthenticationError):
            deliver_challenge(connection, self.endpoint.key)
            answer_challenge(connection, self.endpoint.key)
            while True:
                self._on_question(replies, connection.recv())
        self._on_question(replies, None)
        replies.put(None)


def _write(connection: Connection, replies: Replies) -> None:
    with connection:
        while (reply := replies.get()) is not None:
            with suppress(OSError):  # The reader will find that the actor has gone.
                connection.send(reply)


def _wrapped(end: socket.socket) -> Connection:
    end.setblocking(True)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(end.detach())
