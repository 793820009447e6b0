"""An app with every hook, for workers in other processes."""

import asyncio
import os
import time
from contextvars import ContextVar
from pathlib import Path

import raftsched

app = raftsched.App(codec=raftsched.Encryption("A" * 86 + "=="))
seen = ContextVar("seen")


def note(event):
    with Path(os.environ["HOOKED_JOURNAL"]).open("a") as journal:
        journal.write(f"{event}\n")


@app.lifespan
async def lifespan():
    app.state.loop, app.state.pid = asyncio.get_running_loop(), os.getpid()
    note("enter")
    yield
    note("exit")


@app.middleware
def middleware(ctx):
    seen.set(ctx.headers.get("h"))
    yield


@app.task
def gated(gate: str):
    note("start")
    while not Path(gate).exists():
        time.sleep(0.01)
    note("end")


@app.task(isolate=True)
async def isolated(word: str) -> list:
    print(word)
    return [word, seen.get(), app.state.pid, app.state.loop is asyncio.get_running_loop()]
