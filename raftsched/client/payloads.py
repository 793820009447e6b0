"""Payloads and results as JSON."""

from typing import Any

import msgspec

_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder()


def encode(value: object) -> bytes:
    """Raises TypeError for a value that JSON cannot hold."""
    return _encoder.encode(value)


def decode(data: bytes) -> Any:
    """No bytes at all are None. Raises ValueError for bytes that are not JSON."""
    return _decoder.decode(data) if data else None
