"""The allow-list of hosts for `http` tasks.

The connection is made to the host and port that were checked, never from the URL's text, so a
second URL parser cannot be tricked into reading another host.
"""

import re
import reprlib
import string
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from raftsched.errors import InvalidArgument
from raftsched.worker.builtin.payloads import refusal

_PORTS = {"http": 80, "https": 443}
_AUTHORITY = re.compile(r"(?:([\w.-]+)|\[([0-9a-fA-F:.]+)\])(?::([0-9]{1,5}))?")


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


class AllowedHosts:
    def __init__(self, hosts: Iterable[str]) -> None:
        self._allowed: set[tuple[str, int | None]] = set()
        for entry in (each.strip() for listed in hosts for each in listed.split(",")):
            try:
                self._allowed.add(_host_and_port(entry))
            except ValueError:
                raise InvalidArgument(
                    "an allowed host must be a host name or address with an optional port, such"
                    f" as api.example.com or [::1]:8080; got {reprlib.repr(entry)}"
                ) from None

    def locate(self, url: str) -> tuple[Origin, str]:
        """Check a URL, and return its origin and its path with the query.

        Errors leave out the path and query, which may hold secrets.
        """
        try:
            parts = urlsplit(url)
            host, port = _host_and_port(parts.netloc)
            origin = Origin(parts.scheme, host, port or _PORTS[parts.scheme])
        except (ValueError, KeyError):
            origin = None
        if origin is None or origin.scheme not in _PORTS:
            raise refusal("a URL must start with http:// or https:// and a host, with no user name")
        if self._allowed.isdisjoint([(origin.host, None), (origin.host, origin.port)]):
            raise refusal(f"{origin} is not among this worker's --allow-http hosts")
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return origin, quote(target, safe=string.punctuation)


def _host_and_port(authority: str) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(authority)
    if match is None or not 0 < int(match[3] or 1) < 2**16:
        raise ValueError(authority)
    host = (match[1] or match[2]).encode("idna").decode().lower()
    return host, int(match[3]) if match[3] else None
