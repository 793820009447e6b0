"""The processes of a benchmark: starting them, ending them, and what CPU they have used."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from raftsched.errors import FailedPrecondition


def process_tree(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    return []


def cpu_s(pid: int) -> float:
    """User and system time of a process and its descendants, including those that have ended."""
    total_s = 0.0
    for process in process_tree(pid):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total_s += times.user + times.system + times.children_user + times.children_system
    return total_s


class BenchProcess:
    """A client or worker process. It exits when its stdin closes, so it cannot be left behind."""

    def __init__(
        self, name: str, command: Sequence[str], variables: Mapping[str, str], directory: Path
    ) -> None:
        self.name = name
        self._log_path = directory / f"{name}.log"
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        self.pid = self._process.pid

    def write_line(self, line: bytes) -> None:
        assert self._process.stdin is not None
        # The process has ended; the next read or `check` reports why.
        with suppress(BrokenPipeError):
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()

    def read_line(self) -> bytes:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            self._process.wait()
            self.check()
        return line

    def check(self) -> None:
        if self._process.poll() is not None:
            last_words = self._log_path.read_text(errors="replace").strip().rpartition("\n")[2]
            raise FailedPrecondition(f"the benchmark's {self.name} has ended: {last_words}")

    def kill(self) -> None:
        if self._process.poll() is None:
            for process in process_tree(self.pid):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.communicate()
