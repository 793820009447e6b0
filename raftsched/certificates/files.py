"""Reads and writes PEM files. Their names are those of a Kubernetes TLS secret."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from raftsched.errors import FailedPrecondition, InvalidArgument
from raftsched.limits import MAX_PEM_BYTES

AUTHORITIES = "ca.crt"
AUTHORITY_KEY = "ca.key"
CERTIFICATE = "tls.crt"
KEY = "tls.key"

Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

_PEM = serialization.Encoding.PEM


def read_certificates(path: Path) -> list[x509.Certificate]:
    content = _read(path)
    try:
        return x509.load_pem_x509_certificates(content)
    except (ValueError, x509.InvalidVersion):
        raise InvalidArgument(
            f"{path} must hold certificates as PEM text (-----BEGIN CERTIFICATE-----), in full"
        ) from None


def read_key(path: Path) -> Key:
    content = _read(path)
    try:
        key = serialization.load_pem_private_key(content, password=None)
    except TypeError:
        raise InvalidArgument(f"{path} is encrypted; it must have no passphrase") from None
    except (ValueError, UnsupportedAlgorithm):
        raise InvalidArgument(f"{path} must hold a private key as PEM text, in full") from None
    if not isinstance(key, Key):
        raise InvalidArgument(f"{path} must hold an ECDSA or RSA key")
    return key


def encode_certificates(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(_PEM) for certificate in certificates)


def encode_key(key: Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def write(path: Path, content: bytes, *, is_secret: bool = False) -> None:
    """Replaces a file atomically. A secret is never readable by other users, even briefly."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, 0o600 if is_secret else 0o644)
            os.fsync(descriptor)
        Path(temporary).replace(path)
    except OSError as error:
        raise FailedPrecondition(f"cannot write {path}: {error.strerror}") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_PEM_BYTES + 1)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_PEM_BYTES:
        raise InvalidArgument(f"{path} must be at most {MAX_PEM_BYTES} bytes")
    return content
