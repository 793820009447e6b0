"""A cluster's own certificate authority, which issues the certificates of nodes and operators."""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from raftsched.certificates import files
from raftsched.certificates.bundle import Bundle, Holder, spell
from raftsched.errors import FailedPrecondition, InvalidArgument

# Certificates start this far in the past, so that a machine whose clock is behind accepts them.
BACKDATED = timedelta(hours=1)

_MAX_NAME_BYTES = 64  # of a common name, in X.509
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_HOST_NAME = re.compile(rf"(\*\.)?({_LABEL}\.)*(?![0-9]+$){_LABEL}")


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: files.Key
    # Its own certificate and, during a rotation, the other authority's.
    trusted: list[x509.Certificate]

    @classmethod
    def create(cls, now: datetime, lifetime: timedelta) -> Self:
        key = _new_key()
        # The name is unique, since two authorities with one name would be confused during a
        # rotation.
        name = _subject(f"raftsched CA {x509.random_serial_number():x}"[:25])
        certificate = (
            _begin(name, key, now, now + lifetime, signs_certificates=True)
            .issuer_name(name)
            .sign(key, hashes.SHA256())
        )
        return cls(certificate, key, [certificate])

    @classmethod
    def read(cls, directory: Path) -> Self:
        trusted = files.read_certificates(directory / files.AUTHORITIES)
        key = files.read_key(directory / files.AUTHORITY_KEY)
        for certificate in trusted:
            if certificate.public_key() == key.public_key():
                return cls(certificate, key, trusted)
        raise InvalidArgument(
            f"{directory / files.AUTHORITY_KEY} is not the key of {files.AUTHORITIES}"
        )

    def write(self, directory: Path) -> None:
        files.write(directory / files.AUTHORITIES, files.encode_certificates(self.trusted))
        files.write(directory / files.AUTHORITY_KEY, files.encode_key(self.key), is_secret=True)

    def issue(
        self, holder: Holder, name: str, hosts: Sequence[str], now: datetime, lifetime: timedelta
    ) -> Bundle:
        """Makes a new key and its certificate, which expires no later than the authority does."""
        last = self.certificate.not_valid_after_utc
        if last <= now:
            raise FailedPrecondition(f"the authority expired at {spell(last)}")
        key, purposes = _new_key(), [ExtendedKeyUsageOID.CLIENT_AUTH]
        if holder is Holder.NODE:
            purposes.append(ExtendedKeyUsageOID.SERVER_AUTH)
        names = [x509.UniformResourceIdentifier(holder.value), *map(_host, hosts)]
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        certificate = (
            _begin(_subject(name), key, now, min(now + lifetime, last), signs_certificates=False)
            .issuer_name(self.certificate.subject)
            .add_extension(signer, critical=False)
            .add_extension(x509.SubjectAlternativeName(dict.fromkeys(names)), critical=False)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .sign(self.key, hashes.SHA256())
        )
        return Bundle([certificate], key, self.trusted)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _subject(name: str) -> x509.Name:
    if not name.isprintable() or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise InvalidArgument(f"name must be 1 to {_MAX_NAME_BYTES} bytes of printable text")
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _host(given: str) -> x509.GeneralName:
    with suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(given.strip("[]")))
    if not _HOST_NAME.fullmatch(name := given.lower().removesuffix(".")):
        raise InvalidArgument(
            f"host must be an IP address or an ASCII host name, without a port; got {given!r}"
        )
    return x509.DNSName(name)


def _begin(
    subject: x509.Name, key: files.Key, now: datetime, end: datetime, *, signs_certificates: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(signs_certificates, 0 if signs_certificates else None)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - BACKDATED)
        .not_valid_after(end)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
