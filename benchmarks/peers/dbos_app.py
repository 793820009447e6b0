"""DBOS's app: `python -m benchmarks.peers.dbos_app PORT NUMBER`.

Workflows are plain functions that are called directly, which is its fastest way. Its `async def`
workflows hand each query to a thread, and its queues poll.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID  # type: ignore[import-not-found]

from benchmarks.durable import apps
from raftsched.addresses import LOOPBACK

# Further callers wait for a thread, since two apps with this many keep two cores busy.
THREADS = 8

advance = DBOS.step()(apps.advance)
announce = DBOS.step()(apps.announce)


def chain(value: int) -> int:
    for _ in range(apps.STEPS):
        value = advance(value)
    return value


def approval() -> int:
    announce(DBOS.workflow_id)
    return int(advance(DBOS.recv("approval")))


class DbosFunctions:
    def __init__(self) -> None:
        self._chain, self._approval = DBOS.workflow()(chain), DBOS.workflow()(approval)
        self._threads = ThreadPoolExecutor(THREADS)

    async def chain(self, id: str, value: int) -> int:
        return await self._call(id, self._chain, value)

    async def approval(self, id: str) -> int:
        return await self._call(id, self._approval)

    async def signal(self, address: str, value: int) -> None:
        await asyncio.wrap_future(self._threads.submit(DBOS.send, address, value, "approval"))

    async def _call(self, id: str, workflow: Callable[..., int], *arguments: int) -> int:
        def call() -> int:
            with SetWorkflowID(id):
                return workflow(*arguments)

        return await asyncio.wrap_future(self._threads.submit(call))


@asynccontextmanager
async def launched(port: str, number: str) -> AsyncIterator[apps.Functions]:
    config = {
        "name": "bench",
        "system_database_url": f"postgresql://bench@{LOOPBACK}:{port}/postgres",
        "executor_id": f"app{number}",
        "log_level": "WARNING",
        "sys_db_pool_size": THREADS + 4,
        # By default it tests a connection before each use, which costs a round trip.
        "db_engine_kwargs": {"pool_pre_ping": False},
    }
    DBOS(config=config)
    functions = DbosFunctions()
    DBOS.launch()
    yield functions


if __name__ == "__main__":
    apps.serve_app(launched(*sys.argv[1:]))
