"""What a running handler has written, and how far it says that it has got."""

import threading

from raftsched import limits

_MARKER_BYTES = 64


class Transcript:
    """The start and the end of a stream. Any thread may add to it."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._kept = bytearray()
        self._lock = threading.RLock()
        self.dropped = 0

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
            return (self._kept[:half] + cut + self._kept[half:]).decode(errors="replace")


class Notes:
    """`revision` grows with each change."""

    def __init__(self) -> None:
        self.output = Transcript(limits.MAX_LOG_BYTES - _MARKER_BYTES)
        self.progress: float | None = None
        self.message = ""
        self.revision = 0

    def write(self, text: str | bytes) -> None:
        self.output.add(text if isinstance(text, bytes) else text.encode(errors="backslashreplace"))
        self.revision += 1

    def set_progress(self, progress: float | None, message: str) -> None:
        self.progress = progress
        kept = message.encode(errors="backslashreplace")[: limits.MAX_PROGRESS_MESSAGE_BYTES]
        self.message = kept.decode(errors="ignore")
        self.revision += 1

    def replace_output(self, text: str) -> None:
        """With what another process has captured, and cut."""
        output = Transcript(len(encoded := text.encode()))
        output.add(encoded)
        self.output = output
        self.revision += 1
