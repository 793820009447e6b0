"""Handlers of every kind that outlast a drain. Each holds a lock on its file while it lives."""

import asyncio
import fcntl
import os
import time
from pathlib import Path

import raftsched

app = raftsched.App()


def _begin(path):
    """Note the start, and whether an earlier attempt still runs. Returns the locked file."""
    file = os.open(path, os.O_CREAT | os.O_APPEND | os.O_WRONLY)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.write(file, b"attempt-%d\n" % raftsched.context().attempt)
    except BlockingIOError:
        os.write(file, b"overlap\n")
    return file


def _work(path):
    file = _begin(path)
    while not Path(f"{path}.done").exists():
        time.sleep(0.02)
    os.close(file)


@app.task
def thread(path):
    _work(path)


@app.task(isolate=True)
def isolated(path):
    _work(path)


@app.task
async def coroutine(path):
    file = _begin(path)
    try:
        while not Path(f"{path}.done").exists():  # noqa: ASYNC110, ASYNC240
            await asyncio.sleep(0.02)
    finally:
        os.close(file)


@app.task(isolate=True)
def isolated_polite(path):
    os.close(_begin(path))
    while not raftsched.context().draining:
        time.sleep(0.01)
    return "saw the drain"
