"""Bounds the memory held by answers that a slow client has not read, for each connection."""

import asyncio
from collections import Counter

from raftsched import limits
from raftsched.errors import ResourceExhausted

_CALL_BYTES = 16 * limits.KIB  # Roughly what gRPC holds for a call, beside its answer.


class UnreadAnswers:
    def __init__(self) -> None:
        self._bytes: Counter[str] = Counter()  # by connection

    def require_room(self, connection: str) -> None:
        if self._bytes[connection] > limits.MAX_UNREAD_BYTES:
            raise ResourceExhausted(
                "this connection has too many answers that it has not read",
                retry_after_us=limits.OVERLOAD_RETRY_US,
            )

    def count(self, connection: str, answer: bytes) -> None:
        """Counts an answer until it is sent.

        Call this from the handler's own task, which gRPC ends once it has sent the answer.
        """
        size, task = len(answer) + _CALL_BYTES, asyncio.current_task()
        assert task is not None
        self._bytes[connection] += size
        task.add_done_callback(lambda _: self._sent(connection, size))

    def _sent(self, connection: str, size: int) -> None:
        self._bytes[connection] -= size
        if not self._bytes[connection]:
            del self._bytes[connection]
