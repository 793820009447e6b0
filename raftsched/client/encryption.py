"""`Encryption`, the codec that leaves the cluster only ciphertext."""

import base64
import hashlib
import secrets
from collections.abc import Iterable

from raftsched.errors import InvalidArgument

_KEY_BYTES = 64
# A value begins with a byte for this format, and then four that identify its key.
_FORMAT = b"\x01"
_PREFIX_BYTES = 5


class Encryption:
    """A codec that encrypts with AES-256-SIV, for `App(codec=...)` and `Client(codec=...)`.

    `keys` come from `generate_key`, as a list or separated by commas. The first encrypts, and all
    of them decrypt. Equal values give equal ciphertext, so that the cluster can still recognise a
    repeated submission or an unchanged schedule.
    """

    def __init__(self, keys: str | Iterable[str]) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV  # slow to import

        texts = keys.replace(",", " ").split() if isinstance(keys, str) else list(keys)
        if not texts:
            raise InvalidArgument("keys must hold at least one key")
        parsed = [_parse(text, number) for number, text in enumerate(texts, 1)]
        self._ciphers = {_prefix_of(key): AESSIV(key) for key in parsed}
        self._prefix = _prefix_of(parsed[0])

    @staticmethod
    def generate_key() -> str:
        """Return a new random key. Whatever is encrypted with it is lost if the key is."""
        return base64.urlsafe_b64encode(secrets.token_bytes(_KEY_BYTES)).decode()

    def encode(self, data: bytes, /) -> bytes:
        # The added byte is there because OpenSSL before 3.5 cannot encrypt an empty value.
        return self._prefix + self._ciphers[self._prefix].encrypt(_FORMAT + data, [self._prefix])

    def decode(self, data: bytes, /) -> bytes:
        from cryptography.exceptions import InvalidTag

        prefix = data[:_PREFIX_BYTES]
        if (cipher := self._ciphers.get(prefix)) is None:
            known = ", ".join(each[1:].hex() for each in self._ciphers)
            raise ValueError(f"it needs the key {prefix[1:].hex()}, and the keys here are {known}")
        try:
            return cipher.decrypt(data[_PREFIX_BYTES:], [prefix])[1:]
        except InvalidTag:
            raise ValueError("it has been altered or damaged") from None


def _parse(text: str, number: int) -> bytes:
    try:
        key = base64.urlsafe_b64decode(text)
    except (TypeError, ValueError):
        key = b""
    if len(key) != _KEY_BYTES:  # The message must not quote what may be most of a secret.
        raise InvalidArgument(
            f"key {number} must be {_KEY_BYTES} bytes in base64, as from Encryption.generate_key()"
        )
    return key


def _prefix_of(key: bytes) -> bytes:
    return _FORMAT + hashlib.blake2b(b"key id", key=key, digest_size=_PREFIX_BYTES - 1).digest()
