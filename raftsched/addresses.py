"""Parses and checks HOST:PORT addresses."""

import ipaddress
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from raftsched.errors import FailedPrecondition, InvalidArgument

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 7400
MAX_PORT = 65_535
PORT_SPACING = 10  # between the ports of nodes that share a machine


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """True for a loopback IP or `localhost`. Any other name might resolve elsewhere later."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def check_free(self, flag: str) -> None:
        """Raise FailedPrecondition, naming `flag` and the cause, if no server could listen here."""
        try:
            socket.create_server(self, family=self.family).close()
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (")[0]
            raise FailedPrecondition(f"{flag}: cannot listen on {self}: {cause}") from None

    @staticmethod
    def parse(text: str, field: str) -> "Address":
        """Parse HOST:PORT, or :PORT for loopback. `field` names the value in an error."""
        try:
            parts = urlsplit(f"//{text.strip()}")
            if parts.port and not (parts.path or parts.query or parts.fragment or parts.username):
                return Address(parts.hostname or LOOPBACK, parts.port)
        except ValueError:
            pass
        raise InvalidArgument(
            f"{field} must be HOST:PORT, with a port from 1 to {MAX_PORT}; got {text!r}"
        )
