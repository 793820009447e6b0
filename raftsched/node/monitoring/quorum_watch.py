"""Tells the webhooks that the catalog has no leader, which is when no other alert can be raised.

Nothing can be written to the catalog then, so a node calls the webhooks that its own replica
lists, and remembers only in memory which of them it has told.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from msgspec import structs

from raftsched.core.catalog.alerts import WEBHOOKS, Alert, AlertKind, Webhook
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.catalog.records import Reader
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.limits import SECOND_US
from raftsched.node.identity import node_name
from raftsched.node.monitoring.alerter import CHECK_S
from raftsched.node.monitoring.notifier import call
from raftsched.node.monitoring.webhook_formats import FORMATS, REPEAT_S
from raftsched.node.replication.group import Group
from raftsched.node.replication.host import Host
from raftsched.storage.interface import StorageError

# This many checks take far longer than an election, or than a restart of all nodes at once.
LEADERLESS_CHECKS = 6
SUMMARY = "it reaches no majority of the catalog, so tasks may have stopped and no alert can follow"


class QuorumWatch:
    def __init__(self, host: Host, groups: Mapping[int, Group]) -> None:
        self._host = host
        self._groups = groups
        self._told: dict[str, Alert] = {}  # by webhook

    async def run(self) -> None:
        topology, checks = self._host.topology, 0
        while True:
            await asyncio.sleep(CHECK_S)
            if CATALOG not in self._groups or topology.leader_of(CATALOG) is not None:
                checks = 0
                if self._told:
                    await self._resolve()
                continue
            checks += 1
            # Of the replicas that reach each other, only the lowest node sends the alert.
            speaker = min(topology.replicas(CATALOG), default=None)
            if checks >= LEADERLESS_CHECKS and speaker == topology.me:
                await self._fire()
            if self._told and checks % (REPEAT_S // CHECK_S) == 0:
                await self._repeat()

    async def _fire(self) -> None:
        now_us, me = self._host.env.clock.wall_us(), node_name(self._host.topology.me)
        alert = Alert(AlertKind.NO_QUORUM, "", me, SUMMARY, now_us, now_us)
        webhooks = self._webhooks()
        await asyncio.gather(
            *(self._tell(n, each, alert) for n, each in webhooks.items() if n not in self._told)
        )

    async def _repeat(self) -> None:
        await asyncio.gather(
            *(
                self._tell(name, webhook, self._told[name])
                for name, webhook in self._webhooks().items()
                if name in self._told and FORMATS[webhook.format].needs_repeats
            )
        )

    async def _resolve(self) -> None:
        now_us, webhooks = self._host.env.clock.wall_us(), self._webhooks()
        self._told = {name: alert for name, alert in self._told.items() if name in webhooks}
        ended = {
            name: structs.replace(alert, is_resolved=True, notice_us=now_us)
            for name, alert in self._told.items()
        }
        await asyncio.gather(*(self._tell(n, webhooks[n], alert) for n, alert in ended.items()))

    async def _tell(self, name: str, webhook: Webhook, alert: Alert) -> None:
        # Ordinary notices have positive numbers, so a negative one is never taken for a repeat.
        number = -(alert.notice_us // SECOND_US)
        try:
            with suppress(InvalidArgument):  # It would be rejected again.
                await call(self._host, webhook, [(number, alert)])
        except Unavailable:
            return  # The next check tries again.
        if alert.is_resolved:
            del self._told[name]
        else:
            self._told[name] = alert

    def _webhooks(self) -> dict[str, Webhook]:
        # A replica whose storage has failed is reported and rebuilt elsewhere.
        with suppress(StorageError):
            if (group := self._groups.get(CATALOG)) is not None:
                return {name: each for (name,), each in Reader(group.store, 0).scan(WEBHOOKS)}
        return {}
