"""What every system's app shares: the steps' bodies, the callers, and the check of each result.

An app answers each `Request` on its stdin with a `Reply`, as a line of JSON, until stdin closes.
"""

import asyncio
import os
import random
import sys
import time
import traceback
import uuid
from collections import deque
from contextlib import AbstractAsyncContextManager
from functools import reduce
from itertools import pairwise
from typing import Literal, Protocol

import msgspec
import uvloop

from raftsched.bench.roles import say_ready

STEPS = 10
# A function gets this long to begin waiting before its signal is sent.
SETTLE_S = 0.04
PATIENCE_S = 60

_began_s: deque[float] = deque(maxlen=STEPS)  # when the latest calls of `advance` began
_addresses: list[str] = []


class Request(msgspec.Struct):
    """Each caller runs one function after another, for `duration_s` and at least once."""

    function: Literal["chain", "approval"]
    callers: int
    duration_s: float


class Reply(msgspec.Struct):
    wrong: int = 0
    functions_s: list[float] = []
    # These two mean something only if there is one caller and one app.
    steps_s: list[float] = []
    signals_s: list[float] = []


class Functions(Protocol):
    """Each call starts a function under a new id, and returns its result once that is durable."""

    async def chain(self, id: str, value: int) -> int:
        """Pass the value through STEPS steps of `advance`."""

    async def approval(self, id: str) -> int:
        """A step of `announce`, a wait for a signal, and a step of `advance` on its payload."""

    async def signal(self, address: str, value: int) -> None: ...


def advance(value: int) -> int:
    _began_s.append(time.monotonic())
    return _following(value)


async def advance_async(value: int) -> int:
    return advance(value)


def announce(address: str) -> None:
    """Tell this process's caller where to send the signal."""
    _addresses.append(address)


async def announce_async(address: str) -> None:
    announce(address)


def serve_app(launched: AbstractAsyncContextManager[Functions]) -> None:
    async def serve() -> None:
        async with launched as functions:
            say_ready()
            try:
                while line := await asyncio.to_thread(sys.stdin.buffer.readline):
                    reply = await answer(functions, msgspec.json.decode(line, type=Request))
                    print(msgspec.json.encode(reply).decode(), flush=True)
            except Exception:
                traceback.print_exc()
            os._exit(1)  # A library's threads would keep the process alive.

    uvloop.run(serve())


async def answer(functions: Functions, request: Request) -> Reply:
    reply, end_s = Reply(), time.monotonic() + request.duration_s
    call = _call_chain if request.function == "chain" else _call_approval

    async def caller() -> None:
        while True:
            start_s = time.monotonic()
            is_right = await call(functions, reply)
            reply.wrong += not is_right
            reply.functions_s.append(time.monotonic() - start_s)
            if time.monotonic() >= end_s:
                return

    async with asyncio.timeout(request.duration_s + PATIENCE_S):
        await asyncio.gather(*(caller() for _ in range(request.callers)))
    return reply


async def _call_chain(functions: Functions, reply: Reply) -> bool:
    value = random.getrandbits(30)
    expected = reduce(lambda each, _: _following(each), range(STEPS), value)
    result = await functions.chain(uuid.uuid4().hex, value)
    reply.steps_s += (later - earlier for earlier, later in pairwise([*_began_s]))
    return result == expected


async def _call_approval(functions: Functions, reply: Reply) -> bool:
    value = random.getrandbits(30)
    result = asyncio.ensure_future(functions.approval(uuid.uuid4().hex))
    while not (_addresses or result.done()):
        await asyncio.wait([result], timeout=SETTLE_S / 8)
    await asyncio.sleep(SETTLE_S)
    if result.done():
        await result
        return False
    sent_s = time.monotonic()
    await functions.signal(_addresses.pop(), value)
    is_right = await result == _following(value)
    reply.signals_s.append(_began_s[-1] - sent_s)
    return is_right


def _following(value: int) -> int:
    return (value * 48271 + 1) % (2**31 - 1)
