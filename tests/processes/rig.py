"""raftctl as a user runs it: in processes of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
RAFTCTL = ["-m", "raftsched"]


def until(condition, timeout_s=60):
    """Wait for the condition's first true value."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(0.05)
    return value


@contextmanager
def python(*arguments, output=subprocess.PIPE, **variables):
    """It leads a process group, as a terminal's job does, and is killed when the block ends."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAFTSCHED_")}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=inherited | {"RAFTSCHED_CONFIG": os.devnull} | variables,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def raftctl(*arguments, code=0):
    """Run a command to its end, and return its stdout and stderr."""
    with python(*RAFTCTL, *arguments) as process:
        stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == code, stderr
    return stdout, stderr


def raftctl_json(*arguments):
    return json.loads(raftctl(*arguments, "-o", "json")[0])


def worker(cluster, app, *flags):
    command = ["worker", "run", app, "--endpoints", cluster.endpoints, *flags]
    return python(*RAFTCTL, *command, output=None)


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}
