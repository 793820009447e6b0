"""A node's or an operator's certificate, with its key and the authorities that it trusts."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from raftsched.certificates import files
from raftsched.errors import InvalidArgument


class Holder(Enum):
    """Whom a certificate is for. The value is a URI among its subject alternative names."""

    NODE = "urn:raftsched:node"
    OPERATOR = "urn:raftsched:operator"

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Bundle:
    chain: list[x509.Certificate]  # the holder's own, then any intermediates
    key: files.Key
    authorities: list[x509.Certificate]

    @classmethod
    def read(cls, directory: Path) -> Self:
        chain = files.read_certificates(directory / files.CERTIFICATE)
        key = files.read_key(directory / files.KEY)
        if key.public_key() != chain[0].public_key():
            raise InvalidArgument(f"{directory / files.KEY} is not the key of {files.CERTIFICATE}")
        return cls(chain, key, files.read_certificates(directory / files.AUTHORITIES))

    def write(self, directory: Path) -> None:
        files.write(directory / files.AUTHORITIES, files.encode_certificates(self.authorities))
        files.write(directory / files.KEY, files.encode_key(self.key), is_secret=True)
        files.write(directory / files.CERTIFICATE, files.encode_certificates(self.chain))


def verify(
    chain: Sequence[x509.Certificate],
    holder: Holder,
    authorities: list[x509.Certificate],
    now: datetime,
) -> x509.Certificate:
    """Checks a chain, and returns whichever certificate on its path expires first."""
    own = chain[0]
    if holder_of(own) is not holder:
        raise InvalidArgument(f"the certificate was not made by `raftctl cert {holder}`")
    if now > own.not_valid_after_utc:
        raise InvalidArgument(f"the certificate expired at {spell(own.not_valid_after_utc)}")
    if now < own.not_valid_before_utc:
        raise InvalidArgument(f"the certificate begins at {spell(own.not_valid_before_utc)}")
    verifier = PolicyBuilder().store(Store(authorities)).time(now).build_client_verifier()
    try:
        path = verifier.verify(own, list(chain[1:])).chain
    except VerificationError as error:
        raise InvalidArgument(
            f"no current authority in the node's {files.AUTHORITIES} vouches for the certificate"
        ) from error
    return min(path, key=lambda each: each.not_valid_after_utc)


def holder_of(certificate: x509.Certificate) -> Holder | None:
    names = _alternative_names(certificate)
    return next((h for h in Holder if x509.UniformResourceIdentifier(h.value) in names), None)


def name_of(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[0].value) if names else f"{certificate.serial_number:x}"


def hosts_of(certificate: x509.Certificate) -> list[str]:
    names = _alternative_names(certificate)
    return [str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]


def instant(time_us: int) -> datetime:
    return datetime.fromtimestamp(time_us // 1_000_000, UTC)


def spell(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%S}Z"


def _alternative_names(certificate: x509.Certificate) -> list[x509.GeneralName]:
    try:
        return list(
            certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        )
    except x509.ExtensionNotFound:
        return []
