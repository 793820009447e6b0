"""`Codec`, and the envelope in which its output is stored.

The cluster joins results into JSON, and needs a run's parameters to be a JSON object. So what a
codec returns is stored as `{"$raftsched.encoded":"BASE64"}`. The envelope also tells encoded values
from those that were stored before the app had a codec, and can be found inside a joined result.
"""

import base64
import re
from collections.abc import Mapping
from typing import Protocol

from raftsched.errors import FailedPrecondition

MARK = "$raftsched.encoded"

_OPENING = b'{"%b":"' % MARK.encode()
# Within a JSON string the quotes would be escaped, so this matches only a real object.
_ENVELOPE = re.compile(re.escape(_OPENING) + rb'([A-Za-z0-9+/=]*)"\}')
_CUT = b"\n[...]\n"


class Codec(Protocol):
    """Transforms what a program stores in the cluster. Any thread may call it."""

    def encode(self, data: bytes, /) -> bytes:
        """Return the bytes to store. Returning `data` itself stores it readably."""

    def decode(self, data: bytes, /) -> bytes:
        """Undo `encode`, or raise. It is not called for data that `encode` left as it was."""


def is_encoded(data: bytes) -> bool:
    return _ENVELOPE.fullmatch(data) is not None


def holds_encoded(data: bytes) -> bool:
    return _OPENING in data


def encode(codec: Codec, data: bytes) -> bytes:
    """Encode one value. One that is encoded already, as in a copied definition, stays as it is."""
    if is_encoded(data) or (encoded := codec.encode(data)) == data:
        return data
    return b'%b%b"}' % (_OPENING, base64.b64encode(encoded))


def decode(codec: Codec | None, data: bytes, what: str) -> bytes:
    """Decode every envelope in `data`. If that fails, raise an error that names it as `what`."""
    if not holds_encoded(data):
        return data
    if codec is None:
        raise FailedPrecondition(f"{what} is encoded, and this app has no codec", "ENCODED")
    try:
        return _ENVELOPE.sub(lambda found: codec.decode(base64.b64decode(found[1])), data)
    except Exception as error:
        raise FailedPrecondition(
            f"the codec cannot decode {what}: {type(error).__name__}: {error}", "ENCODED"
        ) from error


def encode_headers(codec: Codec, headers: Mapping[str, str]) -> dict[str, str]:
    """Encode each value by itself, since the cluster merges a run's headers with its steps'."""
    return {name: encode(codec, value.encode()).decode() for name, value in headers.items()}


def encode_text(codec: Codec, text: str, most_bytes: int) -> str:
    """Encode an error, a log or a message, and drop as much of its middle as it takes to fit.

    The cluster would otherwise cut the envelope, and none of it could be decoded. This does not
    raise, because an attempt must be reported even if the codec is broken.
    """
    kept = whole = text.encode()
    try:
        while kept and len(encoded := encode(codec, kept)) > most_bytes:
            half = len(kept) * min(9, 10 * most_bytes // len(encoded)) // 20 - len(_CUT)
            cut = whole[:half] + _CUT + whole[-half:] if half > 0 else b""
            kept = cut.decode(errors="ignore").encode()
    except Exception as error:
        return f"[left out, because the codec raised {type(error).__name__}]"
    return encoded.decode() if kept else ""
