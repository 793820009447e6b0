"""Sends probe calls to the node's own public port, for `grpc_backlog.py`.

A probe queues behind the clients' calls, so the time that it takes shows how long that queue is.
"""

from contextlib import suppress

import grpc

from raftsched.addresses import Address
from raftsched.certificates import files
from raftsched.certificates.bundle import Bundle, hosts_of
from raftsched.node.network.certificate import NodeCertificate

TIMEOUT_S = 30
_NO_MESSAGE = b"\xff"  # Not a valid request, so the call is refused as soon as gRPC hands it over.


class PortProbe:
    def __init__(self, listen: Address, certificate: NodeCertificate | None) -> None:
        self._listen = listen
        self._certificate = certificate
        self._channel: grpc.aio.Channel | None = None
        self._trusted: Bundle | None = None

    async def probe(self, path: str) -> None:
        """Returns once gRPC has handed over the calls that were queued for this method."""
        if self._certificate is not None and self._certificate.bundle is not self._trusted:
            self._trusted = self._certificate.bundle
            await self.close()
        self._channel = self._channel or self._connect()
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(path)
        with suppress(grpc.RpcError):
            await call(_NO_MESSAGE, timeout=TIMEOUT_S)

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close(TIMEOUT_S)

    def _connect(self) -> grpc.aio.Channel:
        options: list[tuple[str, object]] = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.address_http_proxy_enabled_addresses", ""),
        ]
        if self._trusted is None:
            return grpc.aio.insecure_channel(str(self._listen), options)
        # The listening address may not be in the certificate, so expect a name that is.
        for host in hosts_of(self._trusted.chain[0])[:1]:
            options.append(("grpc.ssl_target_name_override", host))
        trust = grpc.ssl_channel_credentials(files.encode_certificates(self._trusted.authorities))
        return grpc.aio.secure_channel(str(self._listen), trust, options)
