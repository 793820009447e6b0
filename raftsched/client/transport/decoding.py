"""Applies a client's codec to the answers that it gets."""

import logging
from typing import Any

from google.protobuf.message import Message

from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.steps import Steps
from raftsched.client.values import codecs
from raftsched.client.values.codecs import Codec
from raftsched.errors import FailedPrecondition

logger = logging.getLogger("raftsched.client")

# The fields, in whichever message, that may hold what a codec has encoded.
_ENCODED_FIELDS = {"payload", "result", "error", "log", "text", "message", "progress_message"}


class DecodingNodes(Nodes):
    """Nodes whose answers come back decoded."""

    codec: Codec | None = None

    def write(self, method: str, request: Message, tries: Tries | None = None) -> Steps[Any]:
        answer = yield from super().write(method, request, tries)
        if self.codec is not None:
            decode_fields(self.codec, answer)
        return answer

    def read_as_stored(self, method: str, request: Message) -> Steps[Any]:
        return super().write(method, request)


def decode_fields(codec: Codec, message: Message) -> None:
    """Decode in place. What cannot be decoded stays, so that one task does not spoil a list."""
    for field, value in message.ListFields():
        if field.name == "headers":
            value.update({name: _decoded(codec, each, "a header") for name, each in value.items()})
        elif isinstance(value, Message):
            decode_fields(codec, value)
        elif field.message_type is not None:
            for each in value:
                if isinstance(each, Message):
                    decode_fields(codec, each)
        elif field.name in _ENCODED_FIELDS and isinstance(value, str | bytes):
            setattr(message, field.name, _decoded(codec, value, f"a {field.name}"))


def _decoded(codec: Codec, value: str | bytes, what: str) -> str | bytes:
    try:
        if isinstance(value, bytes):
            return codecs.decode(codec, value, what)
        return codecs.decode(codec, value.encode(), what).decode(errors="replace")
    except FailedPrecondition as error:
        logger.warning("%s", error.message)
        return value
