"""The gateway's client for the catalog, the Raft group that holds cluster-wide settings."""

import asyncio

from raftsched.core.catalog.changes import GetVersion
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.catalog.machine import CatalogWrite, Preview
from raftsched.core.catalog.records import CatalogCommand, CatalogQuery, Version
from raftsched.core.machine.requests import Answer
from raftsched.errors import Unavailable
from raftsched.node.network.calls import decode_answer
from raftsched.node.network.router import Router
from raftsched.node.replication.host import Host

SPREAD_S = 1


class CatalogCalls:
    """Reads and writes the catalog through its leader. Deadlines are in the event loop's time."""

    def __init__(self, host: Host, router: Router) -> None:
        self._host = host
        self._router = router

    async def write(
        self, command: CatalogCommand[Answer], deadline: float, *, request_id: str, actor: str = ""
    ) -> Answer:
        """Commits the command, then waits up to a second for every reachable node to see it."""
        write = CatalogWrite(request_id, actor, command)
        written = await self._router.ask(CATALOG, write, deadline)
        if written.refusal is not None:
            raise written.refusal.error()
        await self._spread(written.version, deadline)
        return decode_answer(command, written.answer)

    async def preview(self, command: CatalogCommand[Answer], deadline: float) -> Answer:
        """What `write` would answer or raise."""
        answer = await self._router.ask(CATALOG, Preview(command), deadline)
        return decode_answer(command, answer)

    async def read(self, query: CatalogQuery[Answer], deadline: float) -> Answer:
        return await self._router.ask(CATALOG, query, deadline)

    async def catch_up(self, deadline: float) -> None:
        """Returns once this node's copy has every write that was acknowledged before the call."""
        version = await self.read(GetVersion(), deadline)
        if not await self._host.settings.reaches(version, deadline):
            raise Unavailable("this node's copy of the settings is behind the catalog")

    async def catch_up_everywhere(self, deadline: float) -> None:
        """Like `catch_up`, and also waits up to a second for the other reachable nodes."""
        await self.catch_up(deadline)
        await self._spread(self._host.settings.version, deadline)

    async def _spread(self, version: Version, deadline: float) -> None:
        topology, loop = self._host.topology, asyncio.get_running_loop()
        until = min(deadline, loop.time() + SPREAD_S)
        while loop.time() < until and any(
            status.settings_version < version for _, status in topology.live()
        ):
            await topology.changed.wait(until - loop.time() + 0.001)
