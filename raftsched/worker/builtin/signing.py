"""Signs the requests of `http` tasks by the Standard Webhooks scheme.

The secrets are in a file, since arguments and variables show in lists of processes. It is read for
each request, so that secrets can be rotated without a restart. No error quotes the file's content
or its name, which may be a secret that was given by mistake.
"""

import base64
import hmac
import time
from contextlib import suppress
from pathlib import Path

from raftsched.errors import InvalidArgument

HEADERS = "Webhook-Id", "Webhook-Timestamp", "Webhook-Signature"
_PREFIX = "whsec_"
_KEY_BYTES = range(24, 65)  # as the scheme requires
_FILE = "--http-secret-file"


class Signer:
    def __init__(self, secret_file: Path) -> None:
        self._secret_file = secret_file
        self._keys()  # A bad file stops the worker from starting.

    def headers_for(self, message_id: str, body: bytes) -> dict[str, str]:
        """Has one signature for each secret, so that a receiver may know any of them."""
        timestamp = str(int(time.time()))
        signed = f"{message_id}.{timestamp}.".encode() + body
        digests = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self._keys())
        signatures = " ".join(f"v1,{each.decode()}" for each in digests)
        return dict(zip(HEADERS, (message_id, timestamp, signatures), strict=True))

    def _keys(self) -> list[bytes]:
        try:
            lines = self._secret_file.read_text("utf-8-sig", errors="replace").splitlines()
        except OSError as error:
            raise InvalidArgument(f"{_FILE} cannot be read: {error.strerror}") from None
        keys = [_key(line.strip(), number) for number, line in enumerate(lines, 1) if line.strip()]
        if not keys:
            raise InvalidArgument(f"{_FILE} has no secret")
        return keys


def _key(secret: str, line: int) -> bytes:
    with suppress(ValueError):
        digits = secret.removeprefix(_PREFIX).rstrip("=")
        key = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        if secret.startswith(_PREFIX) and len(key) in _KEY_BYTES:
            return key
    raise InvalidArgument(
        f"{_FILE}, line {line}: a secret is {_PREFIX} and then {_KEY_BYTES[0]} to"
        f" {_KEY_BYTES[-1]} bytes in base64"
    )
