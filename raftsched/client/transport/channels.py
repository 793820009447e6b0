"""Sets up the gRPC channels of clients and workers: options, TLS, proxy and credentials."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import grpc

from raftsched import limits
from raftsched.addresses import Address
from raftsched.client.settings import Settings
from raftsched.errors import InvalidArgument

if TYPE_CHECKING:
    from raftsched.certificates.bundle import Bundle

CHANNEL_OPTIONS: tuple[tuple[str, int | str], ...] = (
    # Otherwise gRPC would use a proxy that the environment names for other programs.
    ("grpc.enable_http_proxy", 0),
    ("grpc.address_http_proxy_enabled_addresses", ""),
    # gRPC's own backoff grows to minutes, long after a node has come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 1500),
    # gRPC would resend a call that a stopping node did not take. If it then cannot connect, a
    # stream's read may never return, even after a cancel. We retry on another node anyway.
    ("grpc.enable_retries", 0),
    # A new channel gets a new connection, rather than sharing one that may be dead.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", limits.MAX_CALL_BYTES),
)


class Credentials:
    """Makes channels and call metadata from the settings.

    It rereads the certificate files, so that a running program survives a change of certificate
    authority. `cryptography` is slow to import, so it is imported only for TLS.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._proxy = _proxy()
        for endpoint in settings.endpoints:
            require_no_exposure(endpoint, settings)
        self._authorities = self._read_authorities()
        self._operator = self._read_operator()

    def authorities(self) -> bytes | None:
        """The trusted CA certificates, or the last good ones if their file cannot be read now."""
        with suppress(InvalidArgument):
            self._authorities = self._read_authorities()
        return self._authorities

    def channel(self, endpoint: str) -> grpc.Channel:
        options: dict[str, int | str] = dict(CHANNEL_OPTIONS)
        if self._proxy:
            options |= {"grpc.enable_http_proxy": 1, "grpc.http_proxy": self._proxy}
        if (authorities := self.authorities()) is None:
            return grpc.insecure_channel(endpoint, [*options.items()])
        trust = grpc.ssl_channel_credentials(authorities)
        return grpc.secure_channel(endpoint, trust, [*options.items()])

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The authorization header for one call."""
        token = self._settings.token
        if self._operator is not None:
            from raftsched.certificates import proof

            with suppress(InvalidArgument):
                self._operator = self._read_operator() or self._operator
            token = proof.sign(self._operator, datetime.now(UTC))
        return (("authorization", f"Bearer {token}"),) if token else ()

    def _read_authorities(self) -> bytes | None:
        tls_ca, operator_cert = self._settings.tls_ca, self._settings.operator_cert
        if not (tls_ca or operator_cert):
            return None
        from raftsched.certificates import files

        path = Path(tls_ca or Path(operator_cert or "", files.AUTHORITIES))
        return files.encode_certificates(files.read_certificates(path))

    def _read_operator(self) -> "Bundle | None":
        if not self._settings.operator_cert:
            return None
        from raftsched.certificates.bundle import Bundle

        return Bundle.read(Path(self._settings.operator_cert))


def require_no_exposure(endpoint: str, settings: Settings) -> None:
    """Raise if the token would leave this machine without TLS."""
    if not settings.token or settings.tls_ca or settings.operator_cert:
        return
    for hop in filter(None, [endpoint, urlsplit(_proxy()).netloc.rpartition("@")[2]]):
        if not Address.parse(hop, "endpoints").is_loopback:
            raise InvalidArgument(
                f"the token would go to {hop} unencrypted; name the cluster's ca.crt with"
                " --tls-ca, tls_ca or RAFTSCHED_TLS_CA"
            )


def _proxy() -> str:
    """Return RAFTSCHED_PROXY, checked here because gRPC would silently bypass a malformed one."""
    url = os.environ.get("RAFTSCHED_PROXY", "").strip()
    with suppress(ValueError):
        parts = urlsplit(url)
        if not url or (parts.scheme == "http" and parts.hostname and parts.port):
            return url
    # The value is not shown, since it may hold a password.
    raise InvalidArgument("RAFTSCHED_PROXY must be http://HOST:PORT or http://USER:PASS@HOST:PORT")
