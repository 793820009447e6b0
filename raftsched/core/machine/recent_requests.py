"""Remembers the answers to recent writes, so that a repeated request is not applied twice.

A caller that gets no answer sends its request again with the same id. Each answer is listed in the
history index, which deletes it after `REQUEST_MEMORY_US`.
"""

from msgspec import Struct, msgpack

from raftsched.core.machine.requests import Refusal
from raftsched.core.machine.transaction import Transaction
from raftsched.limits import REQUEST_MEMORY_US
from raftsched.storage import keys
from raftsched.timing.clock import ceil_ms


class Remembered(Struct, array_like=True):
    # A refusal is kept too: a delayed copy must not succeed after the caller was told no.
    refusal: Refusal | None


def recall(txn: Transaction, request_key: bytes) -> Remembered | None:
    stored = txn.get(request_key)
    return None if stored is None else msgpack.decode(stored, type=Remembered)


def remember(txn: Transaction, request_key: bytes, refusal: Refusal | None = None) -> None:
    remember_answer(txn, request_key, Remembered(refusal))


def remember_answer(
    txn: Transaction, request_key: bytes, answer: object, memory_us: int = REQUEST_MEMORY_US
) -> None:
    txn.put(request_key, msgpack.encode(answer))
    txn.segments.add(keys.HISTORY, ceil_ms(txn.now_us + memory_us), b"", request_key, 0)
