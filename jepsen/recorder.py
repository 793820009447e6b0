"""Writes events as they happen. Each process has a file of its own, and they are joined last."""

import time
from pathlib import Path

from jepsen.history import Event, Incident, line_of

PARTS = "events"


def now_us() -> int:
    """True time. Every process of a run shares this host's clock, which no fault touches."""
    return time.time_ns() // 1000


class Recorder:
    """Any thread may record. Nothing is buffered, so a kill loses nothing that was recorded."""

    def __init__(self, directory: Path, name: str) -> None:
        (directory / PARTS).mkdir(exist_ok=True)
        self._file = (directory / PARTS / f"{name}.jsonl").open("ab", buffering=0)

    def record(self, event: Event) -> None:
        self._file.write(line_of(event))

    def incident(self, what: str) -> None:
        self.record(Incident(now_us(), what))

    def close(self) -> None:
        self._file.close()


def join_parts(directory: Path, history: Path) -> None:
    with history.open("wb") as joined:
        for part in sorted((directory / PARTS).iterdir()):
            with part.open("rb") as lines:
                # Drop a partial last line: a process killed while writing it had not yet acted on
                # the event.
                joined.writelines(line for line in lines if line.endswith(b"\n"))
            part.unlink()
    (directory / PARTS).rmdir()
