"""HOST:PORT, as users write it."""

import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from trouper.errors import JobError

DEFAULT_SERVER = "127.0.0.1:50051"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @staticmethod
    def parse(text: str, option: str) -> "Address":
        with suppress(ValueError):
            parts = urlsplit(f"//{text.strip()}")
            if parts.hostname and parts.port is not None and parts.netloc == text.strip() and "@" not in text:
                return Address(parts.hostname, parts.port)
        raise JobError(f"{option} takes HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000, and not {text!r}")

    @property
    def is_loopback(self) -> bool:
        """Whether every address that the host stands for is."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return False
        return all(ipaddress.ip_address(place[0]).is_loopback for *_, place in found)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
