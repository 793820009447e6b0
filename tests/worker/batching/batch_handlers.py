"""Batch handlers that an isolated process can import."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

import raftsched
from tests.worker.handlers import note_pid

app = raftsched.App()


@dataclass
class Doc:
    id: int


def _measure(docs):
    """Give each item its id, its task's id and its batch's size. Item 3 fails."""
    print("measured")
    return [
        raftsched.PermanentError("three") if doc.id == 3 else [doc.id, item.task_id, len(docs)]
        for doc, item in zip(docs, raftsched.context().items, strict=True)
    ]


@app.batch(5, 600)
def on_thread(docs: list[Doc]):
    return _measure(docs)


@app.batch(5, 600)
async def on_loop(docs: list[Doc]):
    await asyncio.sleep(0)
    return _measure(docs)


@app.batch(5, 600, isolate=True)
def isolated(docs: list[Doc]):
    return _measure(docs)


@app.batch(5, 600, isolate=True)
async def isolated_async(docs: list[Doc]):
    await asyncio.sleep(0)
    return _measure(docs)


@app.batch(5, 600, exclusive=True)
def exclusive(docs: list[Doc]):
    return _measure(docs)


@app.batch(500, 0.05, isolate=True)
def crashing(numbers: list[int]):
    if 137 in numbers:
        os._exit(7)


@app.batch(2, 600, isolate=True)
def heeding(paths: list[str]):
    """Wait until the first item is cancelled, and say what is."""
    context = raftsched.context()
    note_pid(Path(paths[0]))
    next(each for each in context.items if each.task_id == "first").wait_cancelled(30)
    cancelled = [each.task_id for each in context.items if each.cancelled]
    return [[cancelled, context.cancelled]] * 2
