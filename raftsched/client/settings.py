"""Connection settings, from arguments or the environment. Clients and workers share them."""

import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

from raftsched import ids, limits
from raftsched.errors import InvalidArgument

DEFAULT_ENDPOINT = "127.0.0.1:7400"

FileName: TypeAlias = str | os.PathLike[str]

_ENDPOINT = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", re.ASCII)
_TOKEN = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class Settings:
    """Where the cluster is, and the tenant and credentials with which to call it."""

    endpoints: tuple[str, ...] = (DEFAULT_ENDPOINT,)
    tenant: str = limits.DEFAULT_TENANT
    token: str | None = field(default=None, repr=False)
    tls_ca: str | None = None  # a file of authorities; with one, connections use TLS
    operator_cert: str | None = None  # a directory, which replaces `token` and `tls_ca`

    @classmethod
    def resolve(
        cls,
        endpoints: str | Iterable[str] | None = None,
        tenant: str | None = None,
        token: str | None = None,
        tls_ca: FileName | None = None,
        operator_cert: FileName | None = None,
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
        paths = _path(tls_ca, "RAFTSCHED_TLS_CA"), _path(operator_cert, "RAFTSCHED_OPERATOR_CERT")
        return cls(_parse_endpoints(endpoints), tenant, token or None, *paths)

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings as keyword arguments for `resolve` or a client."""
        return asdict(self)

    @property
    def variables(self) -> dict[str, str]:
        """The settings as RAFTSCHED_* environment variables, for another process."""
        given = self.arguments | {"endpoints": ",".join(self.endpoints)}
        return {f"RAFTSCHED_{name.upper()}": value or "" for name, value in given.items()}


def _path(given: FileName | None, variable: str) -> str | None:
    name = given or os.environ.get(variable)
    return str(Path(name).expanduser().absolute()) if name else None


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
