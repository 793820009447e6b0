"""Network addresses as people type them."""

from typing import NamedTuple
from urllib.parse import urlsplit

from raftsched.errors import InvalidArgument

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 7400


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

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
            f"{field} must be HOST:PORT, with a port from 1 to 65535; got {text!r}"
        )
