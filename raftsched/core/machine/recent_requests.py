"""The memory of recent requests, which makes every write safe to repeat."""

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


def remember_answer(txn: Transaction, request_key: bytes, answer: object) -> None:
    txn.put(request_key, msgpack.encode(answer))
    txn.segments.add(keys.HISTORY, ceil_ms(txn.now_us + REQUEST_MEMORY_US), b"", request_key, 0)
