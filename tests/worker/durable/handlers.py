"""Durable functions that other processes can import. Their steps leave lines in a file."""

import asyncio
import os
from decimal import Decimal
from pathlib import Path

import raftsched
from raftsched import context

app = raftsched.App()


def note(path: str, line: str) -> Decimal:
    with Path(path).open("a") as file:
        print(line, file=file)
    return Decimal("1.50")


def lines_of(path) -> list[str]:
    return Path(path).read_text().split() if Path(path).exists() else []


@app.task
def double(amount: Decimal) -> Decimal:
    return 2 * amount


def _plain(path: str, is_fresh: bool):
    ctx = context()
    if not is_fresh:
        ctx.restart(path, True)
    paid = ctx.step("charge", note, path, "charge")
    ctx.sleep(0.01)
    try:
        count = ctx.receive("count", int)
    except raftsched.Cancelled:
        ctx.step("refund", note, path, "refund")
        raise
    return sum(ctx.join([ctx.start(double.new_task(paid)) for _ in range(count)]))


async def _coroutine(path: str, is_fresh: bool):
    ctx = context()
    if not is_fresh:
        ctx.restart(path, True)
    paid, _ = await asyncio.gather(
        ctx.step_async("charge", note, path, "charge"), ctx.sleep_async(0.01)
    )
    try:
        count = await ctx.receive_async("count", int)
    except raftsched.Cancelled:
        await ctx.step_async("refund", note, path, "refund")
        raise
    children = [await ctx.start_async(double.new_task(paid)) for _ in range(count)]
    return sum(await ctx.join_async(children))


@app.task
def on_thread(path: str, is_fresh: bool = False) -> Decimal:
    return _plain(path, is_fresh)


@app.task(isolate=True)
def in_process(path: str, is_fresh: bool = False) -> Decimal:
    return _plain(path, is_fresh)


@app.task
async def on_loop(path: str, is_fresh: bool = False) -> Decimal:
    return await _coroutine(path, is_fresh)


@app.task(isolate=True)
async def on_loop_in_process(path: str, is_fresh: bool = False) -> Decimal:
    return await _coroutine(path, is_fresh)


def fail_twice(path: str) -> None:
    note(path, "second")
    if lines_of(path).count("second") <= 2:
        raise ConnectionError


@app.task(max_attempts=1)
def backs_off(path: str) -> None:
    context().step("first", note, path, "first")
    context().options(max_attempts=4, retry_delay=3600).step("second", fail_twice, path)


@app.task
async def ten_together() -> list[list[int]]:
    async def index_and_pid(index: int) -> list[int]:
        await asyncio.sleep(index * 7 % 10 / 1000)
        return [index, os.getpid()]

    steps = [context().step_async("part", index_and_pid, index) for index in range(10)]
    results = await asyncio.gather(*steps)
    await context().receive_async("go")
    return results
