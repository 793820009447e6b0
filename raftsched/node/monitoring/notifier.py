"""Delivers alert notices to webhooks from the catalog's leader, in order and with retries."""

import asyncio
import hmac
from itertools import islice

from raftsched.concurrency import Tasks, Wakeup
from raftsched.core.catalog.alerts import (
    ALERTS,
    WEBHOOKS,
    NoteCall,
    NoteRejection,
    Webhook,
    notices_after,
)
from raftsched.core.catalog.records import Reader, RecordName
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.limits import MAX_KEPT_NOTICES
from raftsched.log import log
from raftsched.node.monitoring.webhook_formats import FORMATS, REPEAT_S, Delivery, Notices
from raftsched.node.replication.group import Group
from raftsched.node.replication.host import Host
from raftsched.node.replication.proposals import Proposals

FIRST_RETRY_S = 1
LONGEST_RETRY_S = 60
SIGNATURE_HEADER = "Raftsched-Signature"


class Notifier:
    def __init__(self, group: Group, proposals: Proposals, tasks: Tasks) -> None:
        self._group = group
        self._proposals = proposals
        self._tasks = tasks
        self._served: set[str] = set()
        self.changed = Wakeup()

    async def run(self) -> None:
        """Serves each webhook separately, so that one that is down holds up no other."""
        while True:
            for (name,), _ in self._reader().scan(WEBHOOKS):
                if name not in self._served:
                    self._served.add(name)
                    self._tasks.spawn(self._serve(name))
            await self.changed.wait()

    async def _serve(self, name: str) -> None:
        retry_s, singly_through, rejected_through = FIRST_RETRY_S, 0, 0
        tried: set[int] = set()  # notices sent out of order since the last progress
        loop = asyncio.get_running_loop()
        repeat_at_s = loop.time()  # The leader before this one may have been gone for a while.
        while (webhook := self._reader().get(WEBHOOKS, (name,))) is not None:
            format = FORMATS[webhook.format]
            most = 1 if webhook.delivered < singly_through else format.notices_a_call
            if not (notices := notices_after(self._reader(), webhook.delivered, most)):
                if not format.needs_repeats:
                    await self.changed.wait()
                elif (left_s := repeat_at_s - loop.time()) > 0:
                    await self.changed.wait(left_s)
                else:
                    repeat_at_s = loop.time() + REPEAT_S
                    await self._repeat(name, webhook)
                continue
            own, last = _only_for(name, notices), notices[-1][0]
            try:
                if own:
                    await call(self._group.host, webhook, own)
            except Unavailable as error:
                if error.message != webhook.error:
                    await self._proposals.commit(NoteCall(name, 0, error.message))
                has_lasted = retry_s == LONGEST_RETRY_S
                if has_lasted and len(notices) > 1:
                    singly_through = last
                    continue
                if not (has_lasted and await self._takes_a_later_one(name, webhook, last, tried)):
                    await asyncio.sleep(retry_s)
                    retry_s = min(2 * retry_s, LONGEST_RETRY_S)
                    continue
                # The webhook is up, but may have only just recovered, so the notice gets one more
                # try before it is dropped.
                if await self._takes(webhook, own):
                    await self._proposals.commit(NoteCall(name, last, ""))
                else:
                    await self._drop(name, last, error.message)
            except InvalidArgument as error:
                if last <= rejected_through:
                    await self._drop(name, last, error.message)
                else:  # Each gets one more try, alone, so that only those at fault are lost.
                    singly_through = rejected_through = last
                    await asyncio.sleep(FIRST_RETRY_S)
            else:
                await self._proposals.commit(NoteCall(name, last, "" if own else webhook.error))
            retry_s = FIRST_RETRY_S
            tried.clear()
        self._served.remove(name)

    async def _repeat(self, name: str, webhook: Webhook) -> None:
        """Sends the firing alerts again, to a receiver that would otherwise let them expire."""
        after: RecordName | None = None
        most, error = FORMATS[webhook.format].notices_a_call, ""
        while firing := list(islice(self._reader().scan(ALERTS, after=after), most)):
            after = firing[-1][0]
            try:
                await call(self._group.host, webhook, [(0, alert) for _, alert in firing])
            except InvalidArgument as rejection:
                error = rejection.message
            except Unavailable as failure:
                error = failure.message
                break
        if after is not None and error != webhook.error:
            await self._proposals.commit(NoteCall(name, 0, error))

    async def _takes_a_later_one(
        self, name: str, webhook: Webhook, after: int, tried: set[int]
    ) -> bool:
        """Sends a later notice, to tell a webhook that is down from one that fails on one notice.

        The newest is tried first, as the most urgent. It is sent again in its turn, so that the
        webhook ends up with each alert's latest state.
        """
        later = dict(_only_for(name, notices_after(self._reader(), after, MAX_KEPT_NOTICES)))
        if not later:
            return False
        if later.keys() <= tried:
            tried.clear()
        tried.add(number := max(later.keys() - tried))
        return await self._takes(webhook, [(number, later[number])])

    async def _takes(self, webhook: Webhook, notices: Notices) -> bool:
        try:
            await call(self._group.host, webhook, notices)
        except (InvalidArgument, Unavailable):
            return False
        return True

    async def _drop(self, name: str, number: int, error: str) -> None:
        log.warning("a webhook rejected a notice", webhook=name, notice=number, error=error)
        noted = NoteRejection(name, number, error)
        can_count = noted.since_format <= self._group.host.peers.formats.in_use
        await self._proposals.commit(noted if can_count else NoteCall(name, number, error))

    def _reader(self) -> Reader:
        return Reader(self._group.store, 0)


async def call(host: Host, webhook: Webhook, notices: Notices) -> None:
    """Raises InvalidArgument if the webhook rejects them, and Unavailable if the call fails."""
    delivery = Delivery(host.topology.map.cluster_id, webhook, notices, host.env.clock.wall_us())
    body = FORMATS[webhook.format].body(delivery)
    headers = {"Content-Type": "application/json"}
    if webhook.secret:
        digest = hmac.digest(webhook.secret.encode(), body, "sha256")
        headers[SIGNATURE_HEADER] = f"sha256={digest.hex()}"
    await host.env.post(webhook.url, headers, body)


def _only_for(name: str, notices: Notices) -> Notices:
    return [(number, each) for number, each in notices if each.only_for in ("", name)]
