"""Encodes and decodes payloads and results as plain JSON, without annotations."""

import json
import sys
from pathlib import PurePath
from typing import Any

import msgspec

from raftsched import limits


def encode(value: object) -> bytes:
    """Encode as JSON. Raises TypeError or ValueError for a value that JSON cannot hold."""
    data = _encoder.encode(value)
    # msgspec writes NaN and infinity as null, so only a null can hide one.
    if b"null" in data and value is not None and type(value) is not msgspec.Raw:
        _refuse_non_finite(value)
    return data


def decode(data: bytes) -> Any:
    """Decode JSON, or raise ValueError. Empty bytes decode as None."""
    return _decoder.decode(data) if data else None


def is_json(content_type: str) -> bool:
    """Whether the content type is JSON. An empty one is, since JSON is the default."""
    media_type = content_type.partition(";")[0].strip().lower()
    return media_type in ("", limits.DEFAULT_CONTENT_TYPE) or media_type.endswith("+json")


def is_model(kind: object) -> bool:
    """Whether `kind` is a Pydantic model class. Pydantic is not imported just to find out."""
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _encode_other(value: Any) -> Any:
    if is_model(type(value)):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"JSON cannot hold a value of type {type(value).__qualname__}")


def _refuse_non_finite(value: object) -> None:
    plain = msgspec.to_builtins(value, enc_hook=_fields_of_model, str_keys=True)
    try:
        _encode_finite(plain)
    except ValueError:
        raise ValueError(
            "JSON has no NaN or infinity; write None for it, or text such as 'inf'"
        ) from None


def _fields_of_model(value: Any) -> Any:
    """Dump a model in Python mode, since JSON mode would turn NaN into None and hide it."""
    return value.model_dump() if is_model(type(value)) else None


_encoder = msgspec.json.Encoder(enc_hook=_encode_other)
_decoder = msgspec.json.Decoder()
_encode_finite = json.JSONEncoder(allow_nan=False, check_circular=False).encode
