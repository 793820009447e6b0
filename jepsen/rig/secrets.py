"""The certificates and the token of a run over TLS."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from raftsched.addresses import LOOPBACK
from raftsched.certificates import files
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Holder
from raftsched.client.clients import Client
from raftsched.tokens import Role

# Certificates are valid for far longer either way than the faults move a node's clock.
_MARGIN = timedelta(days=100)


@dataclass
class Secrets:
    """Paths of certificates, and a token. All are None in a run without TLS."""

    tls_dir: str | None = None
    tls_ca: str | None = None
    operator_cert: str | None = None
    token: str | None = None

    def make_certificates(self, directory: Path) -> None:
        start = datetime.now(UTC) - _MARGIN
        authority = Authority.create(start, 3 * _MARGIN)
        for holder in Holder:
            issued = authority.issue(holder, "jepsen", [LOOPBACK], start, 3 * _MARGIN)
            issued.write(directory / str(holder))
        self.tls_dir, self.operator_cert = (str(directory / str(holder)) for holder in Holder)
        self.tls_ca = str(Path(self.tls_dir, files.AUTHORITIES))

    def make_token(self, operator: Client) -> None:
        self.token = operator.create_token("jepsen", Role.ADMIN, tenants=None).secret
        self.operator_cert = None
