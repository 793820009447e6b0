"""A node or a worker as a child process, and its log."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
from msgspec import json

from jepsen.recorder import Recorder
from jepsen.rig.arguments import SERVING, NodeArguments, WorkerArguments

T = TypeVar("T")

START_S = 60
STOP_S = 15


def wait_for(condition: Callable[[], T], timeout_s: float, period_s: float = 0.05) -> T:
    """Poll until the condition is true or the time is up, and return its last value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(period_s)
    return value


class Process:
    def __init__(
        self,
        module: str,
        arguments: NodeArguments | WorkerArguments,
        directory: Path,
        recorder: Recorder,
        variables: Mapping[str, str],
    ) -> None:
        self.name = arguments.name
        self.log_path = directory / f"{self.name}.log"
        self.log_path.touch()
        self.release: Path | None = None  # A checkout to run from, in place of this one.
        self._command = [sys.executable, "-m", module, json.encode(arguments).decode()]
        self._recorder = recorder
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAFTSCHED_")}
        self._environment = {**inherited, **variables, "PYTHONPATH": os.pathsep.join(sys.path)}
        self._child: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    @property
    def is_running(self) -> bool:
        child = self._child
        return child is not None and child.poll() is None

    @property
    def log_end(self) -> int:
        return self.log_path.stat().st_size

    def start(self) -> None:
        """Start it unless it is running. If it has died unexpectedly, record an incident."""
        if self.is_running:
            return
        self.kill()
        self._log_start = self.log_end
        with self.log_path.open("ab") as log:
            # The child stops when its stdin closes, so it does not outlive the harness.
            self._child = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.release,  # `python -m` imports from there first.
                env=self._environment,
                start_new_session=True,
            )

    def wait_until_serving(self) -> bool:
        wait_for(lambda: not self.is_running or self.find(SERVING, self._log_start), START_S)
        return self.is_running and bool(self.find(SERVING, self._log_start))

    def kill(self, *, may_be_dead: bool = False) -> bool:
        """Returns whether it was running until this SIGKILL."""
        child, self._child = self._child, None
        if child is None:
            return False
        was_running = child.poll() is None
        if not was_running and not may_be_dead:
            self._recorder.incident(
                f"{self.name} died unasked, with status {child.returncode}: {self.last_words()}"
            )
        child.kill()
        child.communicate()
        return was_running and child.returncode == -signal.SIGKILL

    def terminate(self) -> bool:
        """Returns whether it stopped cleanly on SIGTERM."""
        if (child := self._child) is None or not self.is_running:
            return self.kill()
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(STOP_S)
        self.kill(may_be_dead=True)
        if child.returncode:
            self._recorder.incident(f"{self.name} met SIGTERM with status {child.returncode}")
        return not child.returncode

    def pause(self) -> bool:
        """Returns whether the kernel shows it as stopped."""
        if self._child is None or not self.is_running:
            return False
        process = psutil.Process(self._child.pid)
        process.suspend()
        return wait_for(lambda: process.status() == psutil.STATUS_STOPPED, 5, 0.001)

    def resume(self) -> None:
        if self._child is not None:
            self._child.send_signal(signal.SIGCONT)

    def lines(self, start: int = 0) -> Iterator[tuple[int, str]]:
        """The log from an offset on, each line with its own offset."""
        with self.log_path.open("rb") as log:
            log.seek(start)
            for line in log:
                yield start, line.decode(errors="replace").rstrip("\n")
                start += len(line)

    def find(self, text: str, start: int) -> str:
        """The first line with this text, from the text on."""
        found = (line[line.index(text) :] for _, line in self.lines(start) if text in line)
        return " ".join(next(found, "").split())

    def last_words(self) -> str:
        return ["", *(line for _, line in self.lines(self._log_start))][-1]
