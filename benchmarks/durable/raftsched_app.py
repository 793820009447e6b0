"""raftsched's app: `python -m benchmarks.durable.raftsched_app ENDPOINTS def|async NUMBER`."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.durable import apps
from raftsched import App, AsyncClient, Worker, context

SLOTS = 500


def chain(value: int) -> int:
    ctx = context()
    for _ in range(apps.STEPS):
        value = ctx.step("advance", apps.advance, value)
    return value


async def chain_async(value: int) -> int:
    ctx = context()
    for _ in range(apps.STEPS):
        value = await ctx.step_async("advance", apps.advance_async, value)
    return value


def approval() -> int:
    ctx = context()
    ctx.step("announce", apps.announce, ctx.task_id)
    return ctx.step("advance", apps.advance, ctx.receive("approval", int))


async def approval_async() -> int:
    ctx = context()
    await ctx.step_async("announce", apps.announce_async, ctx.task_id)
    value = await ctx.receive_async("approval", int)
    return await ctx.step_async("advance", apps.advance_async, value)


class RaftschedFunctions:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    async def chain(self, id: str, value: int) -> int:
        await self._client.submit("chain", {"value": value}, id=id)
        return await self._result_of(id)

    async def approval(self, id: str) -> int:
        await self._client.submit("approval", id=id)
        return await self._result_of(id)

    async def signal(self, address: str, value: int) -> None:
        await self._client.signal(address, "approval", value)

    async def _result_of(self, id: str) -> int:
        task = await self._client.wait(id)
        task.raise_unless_succeeded()
        return int(task.result)


@asynccontextmanager
async def launched(endpoints: str, style: str, number: str) -> AsyncIterator[apps.Functions]:
    app = App(endpoints=endpoints)
    app.task(name="chain")(chain if style == "def" else chain_async)
    app.task(name="approval")(approval if style == "def" else approval_async)
    async with (
        Worker(app, concurrency=SLOTS, name=f"app{number}"),
        AsyncClient(endpoints) as client,
    ):
        yield RaftschedFunctions(client)


if __name__ == "__main__":
    apps.serve_app(launched(*sys.argv[1:]))
