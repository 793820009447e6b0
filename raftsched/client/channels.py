"""How clients and workers set up a gRPC channel, and say who they are."""

from datetime import UTC, datetime
from pathlib import Path

import grpc

from raftsched import limits
from raftsched.addresses import Address
from raftsched.client.settings import Settings
from raftsched.errors import InvalidArgument

CHANNEL_OPTIONS: tuple[tuple[str, int], ...] = (
    # gRPC's own backoff grows to minutes, long after a node has come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 1500),
    # A new channel gets a new connection, rather than sharing one that may be dead.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", limits.MAX_CALL_BYTES),
)


class Credentials:
    """Its files are read once, here. Only TLS needs `cryptography`, which is slow to import."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._operator = self.tls = None
        for endpoint in settings.endpoints:
            require_no_exposure(endpoint, settings)
        if settings.tls_ca or settings.operator_cert:
            from raftsched.certificates import bundle, files

            if settings.operator_cert:
                self._operator = bundle.Bundle.read(Path(settings.operator_cert))
            path = Path(settings.tls_ca or Path(settings.operator_cert or "", files.AUTHORITIES))
            authorities = files.encode_certificates(files.read_certificates(path))
            self.tls = grpc.ssl_channel_credentials(authorities)

    def channel(self, endpoint: str) -> grpc.Channel:
        if self.tls is None:
            return grpc.insecure_channel(endpoint, CHANNEL_OPTIONS)
        return grpc.secure_channel(endpoint, self.tls, CHANNEL_OPTIONS)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For one call."""
        token = self._settings.token
        if self._operator is not None:
            from raftsched.certificates import proof

            token = proof.sign(self._operator, datetime.now(UTC))
        return (("authorization", f"Bearer {token}"),) if token else ()


def require_no_exposure(endpoint: str, settings: Settings) -> None:
    is_plain = not (settings.tls_ca or settings.operator_cert)
    if settings.token and is_plain and not Address.parse(endpoint, "endpoints").is_loopback:
        raise InvalidArgument(
            f"the token would go to {endpoint} unencrypted; name the cluster's ca.crt with"
            " --tls-ca, tls_ca or RAFTSCHED_TLS_CA"
        )
