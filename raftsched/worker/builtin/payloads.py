"""Checks the payload of a built-in handler."""

from typing import Any, TypeVar

import msgspec

from raftsched.worker.handler import AttemptFailed

T = TypeVar("T")


def read_payload(kind: type[T], raw: tuple[bytes, ...], fields: dict[str, Any]) -> T:
    """Convert a handler's arguments to `kind`. `raw` is set only if the payload is not JSON."""
    if raw:
        raise refusal("the payload's content type must be JSON")
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise refusal(f"the payload is not valid: {error}") from None


def refusal(message: str) -> AttemptFailed:
    """An error that fails the task with no retry."""
    return AttemptFailed(message, permanent=True)
