"""Worker processes for tests, and what can be seen of them from outside."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.worker.scripted import until

ROOT = Path(__file__).parents[2]
RAFTCTL = [sys.executable, "-c", "from raftsched.cli import main; main()"]


def raftctl(*arguments):
    return subprocess.run([*RAFTCTL, *arguments], cwd=ROOT, capture_output=True, text=True)


@contextlib.contextmanager
def worker_process(settings, *flags, app=("tests.worker.handlers:app",), cwd=ROOT, **popen):
    process = subprocess.Popen(
        [*RAFTCTL, "worker", "run", *app, *flags],
        cwd=cwd,
        env={
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "RAFTSCHED_ENDPOINTS": ",".join(settings.endpoints),
            "RAFTSCHED_TENANT": settings.tenant,
        },
        **popen,
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def pid_in(path):
    until(path.exists)
    return int(path.read_text())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
