"""Handlers that other processes can import. They leave their traces in files."""

import asyncio
import ctypes
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import raftsched

app = raftsched.App()


def note_pid(path, pid=None):
    draft = Path(f"{path}.{os.getpid()}")
    draft.write_text(str(pid or os.getpid()))
    draft.replace(path)


def _wait_for_file(started, gate):
    note_pid(started)
    while not Path(gate).exists() and not raftsched.context().wait_cancelled(0.01):
        pass
    return raftsched.context().attempt


@app.task
def pid():
    return os.getpid()


@app.task
def gated(started, gate):
    return _wait_for_file(started, gate)


@app.task
def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)  # like a long computation in C, without the heat
    return raftsched.context().attempt


@app.task
async def block_loop(seconds):
    time.sleep(seconds)  # noqa: ASYNC251
    return raftsched.context().attempt


def _narrate(gate):
    print("begun")
    raftsched.context().report_progress(0.5, "half way")
    _wait_for_file(f"{gate}.started", gate)
    print("ended", file=sys.stderr)


@app.task
def narrate(gate):
    _narrate(gate)


@app.task(isolate=True)
def isolated_narrate(gate):
    _narrate(gate)


@app.task
def warn():
    logging.getLogger("shop").warning("two\nlines")


@app.task
def kill_worker():
    os._exit(2)


@app.task(isolate=True)
def isolated_pid():
    return os.getpid()


@app.task(isolate=True)
async def isolated_async(value):
    await asyncio.sleep(0)
    return [value, raftsched.context().task_id]


@app.task(isolate=True)
def isolated_gated(started, gate):
    return _wait_for_file(started, gate)


@app.task(isolate=True)
def isolated_exit():
    os._exit(7)


@app.task(isolate=True)
def isolated_sleep(started):
    note_pid(started)
    time.sleep(120)


@app.task(isolate=True)
def isolated_stubborn(started, grandchild):
    note_pid(
        grandchild, subprocess.Popen([sys.executable, "-c", "__import__('time').sleep(120)"]).pid
    )
    note_pid(started)
    ctypes.PyDLL(None).sleep(120)
