"""Where the cluster is and who is calling."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from raftsched import ids, limits
from raftsched.errors import InvalidArgument

DEFAULT_ENDPOINT = "127.0.0.1:7400"

_ENDPOINT = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", re.ASCII)
_TOKEN = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class Settings:
    endpoints: tuple[str, ...] = (DEFAULT_ENDPOINT,)
    tenant: str = limits.DEFAULT_TENANT
    token: str | None = field(default=None, repr=False)

    @classmethod
    def resolve(
        cls,
        endpoints: str | Iterable[str] | None = None,
        tenant: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Take each setting from its argument, else its RAFTSCHED_* variable, else the default."""
        if endpoints is None:
            endpoints = os.environ.get("RAFTSCHED_ENDPOINTS") or DEFAULT_ENDPOINT
        if tenant is None:
            tenant = os.environ.get("RAFTSCHED_TENANT") or limits.DEFAULT_TENANT
        token = (token or os.environ.get("RAFTSCHED_TOKEN", "")).strip()
        ids.check_name(tenant, "tenant")
        if token and not _TOKEN.fullmatch(token):
            raise InvalidArgument("token must be printable ASCII without spaces")
        return cls(_parse_endpoints(endpoints), tenant, token or None)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata that goes with every call."""
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


def _parse_endpoints(endpoints: str | Iterable[str]) -> tuple[str, ...]:
    text = endpoints if isinstance(endpoints, str) else ",".join(endpoints)
    parsed = tuple(dict.fromkeys(text.replace(",", " ").split()))
    for endpoint in parsed or (text,):
        match = _ENDPOINT.fullmatch(endpoint)
        if not match or not 0 < int(match[1]) < 2**16:
            raise InvalidArgument(
                f"endpoints must be HOST:PORT, separated by commas; got {endpoint!r}"
            )
    return parsed
