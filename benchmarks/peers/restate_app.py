"""Restate's app: `python -m benchmarks.peers.restate_app NUMBER`.

It uses the lightest of Restate's ways: a plain service, whose steps are coroutines, and an
awakeable for the signal. One HTTP request both starts a function and waits for its result.
"""

import asyncio
import itertools
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import restate  # type: ignore[import-not-found]

from benchmarks.durable import apps
from benchmarks.peers.restate_servers import ADMIN_URL, INGRESS_URLS
from raftsched.addresses import LOOPBACK
from raftsched.local_cluster import free_port

REGISTER_S = 60
# Without the type, the SDK would inspect the function's signature at each step.
RETURNS_INT = restate.RunOptions(type_hint=int)


async def chain(ctx: restate.Context, value: int) -> int:
    for _ in range(apps.STEPS):
        value = await ctx.run_typed("advance", apps.advance_async, RETURNS_INT, value)
    return value


async def approval(ctx: restate.Context, unused: int) -> int:
    address, signal = ctx.awakeable(type_hint=int)
    await ctx.run_typed("announce", apps.announce_async, address=address)
    return int(await ctx.run_typed("advance", apps.advance_async, RETURNS_INT, await signal))


class RestateFunctions:
    """Calls the ingress with aiohttp, which takes less CPU than the SDK's client on httpx."""

    def __init__(self, session: aiohttp.ClientSession, service: str) -> None:
        self._session = session
        self._ingresses = itertools.cycle(INGRESS_URLS)
        self._service = service

    async def chain(self, id: str, value: int) -> int:
        return int(await self._post(f"{self._service}/chain", value, {"idempotency-key": id}))

    async def approval(self, id: str) -> int:
        return int(await self._post(f"{self._service}/approval", 0, {"idempotency-key": id}))

    async def signal(self, address: str, value: int) -> None:
        await self._post(f"restate/awakeables/{address}/resolve", value, {})

    async def _post(self, path: str, value: int, headers: dict[str, str]) -> bytes:
        url = f"{next(self._ingresses)}/{path}"
        async with self._session.post(url, json=value, headers=headers) as response:
            response.raise_for_status()
            return await response.read()


async def _until_accepted(session: aiohttp.ClientSession, url: str, body: object) -> None:
    """Repeat a request while the cluster forms, and while its nodes learn of the service."""
    async with asyncio.timeout(REGISTER_S):
        while True:
            try:
                async with session.post(url, json=body, raise_for_status=True):
                    return
            except aiohttp.ClientError as error:
                print(error, file=sys.stderr)
                await asyncio.sleep(0.1)


@asynccontextmanager
async def launched(number: str) -> AsyncIterator[apps.Functions]:
    # Each app has a service of its own, so that no load balancer is needed.
    service, port = restate.Service(f"app{number}"), free_port()
    service.handler()(chain)
    service.handler()(approval)
    server = asyncio.create_task(restate.serve(restate.app([service]), host=LOOPBACK, port=port))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await _until_accepted(
            session, f"{ADMIN_URL}/deployments", {"uri": f"http://{LOOPBACK}:{port}"}
        )
        for ingress in INGRESS_URLS:
            await _until_accepted(session, f"{ingress}/{service.name}/chain", 0)
        yield RestateFunctions(session, service.name)
    server.cancel()


if __name__ == "__main__":
    # uvicorn would log each request, and to stdout, which carries the replies.
    logging.disable(logging.INFO)
    apps.serve_app(launched(*sys.argv[1:]))
