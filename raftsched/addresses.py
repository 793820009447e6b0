"""Network addresses as people type them."""

import ipaddress
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from raftsched.errors import FailedPrecondition, InvalidArgument

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 7400
MAX_PORT = 65_535


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """No name but localhost counts, since what a name stands for can change."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def check_free(self, flag: str) -> None:
        """Raise with the cause unless a server could listen here."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            socket.create_server(self, family=family).close()
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (")[0]
            raise FailedPrecondition(f"{flag}: cannot listen on {self}: {cause}") from None

    @staticmethod
    def parse(text: str, field: str) -> "Address":
        """HOST:PORT, or :PORT for loopback."""
        try:
            parts = urlsplit(f"//{text.strip()}")
            if parts.port and not (parts.path or parts.query or parts.fragment or parts.username):
                return Address(parts.hostname or LOOPBACK, parts.port)
        except ValueError:
            pass
        raise InvalidArgument(
            f"{field} must be HOST:PORT, with a port from 1 to {MAX_PORT}; got {text!r}"
        )
