"""A running attempt's notes: its output, its progress and what it is waiting for.

Heartbeats carry them to the cluster, where `explain` and `logs` show them.
"""

import threading
from typing import NamedTuple

from raftsched import limits

_MARKER_BYTES = 64


class Transcript:
    """A bounded buffer that keeps the start and end of some output. Any thread may add to it."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._kept = bytearray()
        self._lock = threading.RLock()
        self.dropped = 0
        self.preface = ""

    def add(self, data: bytes) -> None:
        half = self._most_bytes // 2
        with self._lock:
            self._kept += data
            excess = max(0, len(self._kept) - self._most_bytes)
            del self._kept[half : half + excess]
            self.dropped += excess

    def text(self) -> str:
        half = self._most_bytes // 2
        with self._lock:
            cut = b"\n[%d bytes left out]\n" % self.dropped if self.dropped else b""
            kept = self._kept[:half] + cut + self._kept[half:]
        return self.preface + kept.decode(errors="replace")


class Awaited(NamedTuple):
    """A task that a handler waits for."""

    id: str
    type: str
    queue: str
    queued: bool


class Notes:
    """One attempt's notes. `revision` grows with each change, so heartbeats send only changes."""

    def __init__(self) -> None:
        self.output = Transcript(limits.MAX_LOG_BYTES - _MARKER_BYTES)
        self.progress: float | None = None
        self.message = ""
        self.stopping = False  # The handler has been told to stop, and has not yet.
        self.deferred = False  # It has waited for its batch, so its timeout ends later.
        self.holdup = ""  # why the attempt cannot end, or cannot go on
        self.awaited: Awaited | None = None
        self.revision = 0

    def write(self, text: str | bytes) -> None:
        self.output.add(text if isinstance(text, bytes) else text.encode(errors="backslashreplace"))
        self.revision += 1

    def set_progress(self, progress: float | None, message: str) -> None:
        self.progress = progress
        kept = message.encode(errors="backslashreplace")[: limits.MAX_PROGRESS_MESSAGE_BYTES]
        self.message = kept.decode(errors="ignore")
        self.revision += 1

    def mark_stopping(self) -> None:
        if not self.stopping:
            self.stopping = True
            self.revision += 1

    def mark_deferred(self) -> None:
        if not self.deferred:
            self.deferred = True
            self.revision += 1

    def follow(self, batch: "Notes", output: Transcript) -> None:
        """Make an item's notes say what its batch's do."""
        self.output, self.holdup, self.awaited = output, batch.holdup, batch.awaited
        self.stopping |= batch.stopping
        if batch.progress is not None:
            self.progress, self.message = batch.progress, batch.message
        self.revision += 1

    def set_holdup(self, holdup: str) -> None:
        if holdup != self.holdup:
            self.holdup = holdup
            self.revision += 1

    def set_awaited(self, awaited: Awaited | None) -> None:
        if awaited != self.awaited:
            self.awaited = awaited
            self.revision += 1
