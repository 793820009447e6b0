"""Records administrative changes in the cluster's audit log, and in the node's own log.

No change is made until a record of the call is durable, so no crash can leave it out of the audit
log. That record normally goes to the catalog. A catalog without a leader must not block changes
elsewhere, so in that case the record goes to this node's disk, and to the catalog later.
"""

import asyncio
import json
from collections.abc import Iterable, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from google.protobuf.message import Message
from msgspec import DecodeError, msgpack, structs

from raftsched import limits
from raftsched.concurrency import Wakeup
from raftsched.core.api import (
    CATALOG,
    AnnounceCall,
    AppendAudit,
    AuditEntry,
    CatalogWrite,
    SettleCalls,
    pending_call_name,
)
from raftsched.errors import OutcomeUnknown, RaftschedError, Unavailable
from raftsched.gateway.auth.rules import RULES
from raftsched.gateway.call import LEADER_TIMEOUT_S, Call
from raftsched.gateway.request_ids import random_id
from raftsched.log import log
from raftsched.node.node import Node

# A call waits this long for the catalog before its change. It waits again after the change, so that
# a caller who then lists the audit log sees the entry.
CATALOG_WAIT_S = 0.25
RETRY_S = 0.25
BATCH_SIZE = 100
SHOWN_ITEMS = 10
_LEFT_OUT = "tenant", "request_id", "secret", "webhook_url", "routing_key"
# The pending records of these calls stay on the node's disk. In the catalog, a backup would copy
# them and a restore would erase them.
_BACKUPS = "BackupService/"
# This call is never refused for a backlog of entries, since it may be what restores the catalog.
_RECOVER = "RecoveryService/RecoverCluster"


@dataclass
class PendingCall:
    """A call that has been recorded as begun, and whose outcome is not yet known."""

    name: str
    entry: AuditEntry
    may_be_in_catalog: bool = False


class Auditor:
    """Records a call in two steps: `announce` before it, then `confirm` or `withdraw` after it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._on_disk = self._load()
        self._saving = asyncio.Lock()
        # Outcomes that have yet to reach the catalog. None withdraws a call that changed nothing.
        self._unsent: dict[str, AuditEntry | None] = dict(self._on_disk)
        self._recorded = Wakeup()
        self._sent = Wakeup()
        node.tasks.spawn(self._send())

    async def announce(self, name: str, request: Message, call: Call) -> PendingCall:
        """Durably records that a call begins. If this raises, the change must not be made."""
        if len(self._unsent) >= limits.MAX_UNSENT_AUDIT_ENTRIES and name != _RECOVER:
            raise Unavailable("too many changes await the audit log, since the catalog is down")
        shown = json.dumps(_outline(request))[: limits.MAX_AUDIT_DETAIL_BYTES]
        tenant, now_us = ",".join(RULES[name].tenants_of(request)), self._node.env.clock.wall_us()
        entry = AuditEntry(now_us, call.access.name, call.caller, name, tenant, shown, True)
        pending = PendingCall(pending_call_name(entry, random_id(self._node)), entry)
        if self._has_pending_calls and not name.startswith(_BACKUPS):
            # Leave most of the caller's time for the change itself.
            wait_s = min(CATALOG_WAIT_S, (call.answer_by - _now()) / 4)
            try:
                await self._commit(AnnounceCall(pending.name, entry), pending.name, wait_s)
            except RaftschedError as error:
                pending.may_be_in_catalog = isinstance(error, OutcomeUnknown)
            else:
                pending.may_be_in_catalog = True
                return pending
        self._on_disk[pending.name] = entry
        if not await self._save():
            await self.withdraw(pending, call)
            raise Unavailable("neither the catalog nor this node's disk takes the audit entry")
        return pending

    async def confirm(self, pending: PendingCall, call: Call, *, outcome_unknown: bool) -> None:
        entry, now_us = pending.entry, self._node.env.clock.wall_us()
        who = {"actor": entry.actor, "host": entry.host}
        log.info("audit", **who, call=entry.call, tenant=entry.tenant, request=entry.request)
        entry = structs.replace(entry, time_us=now_us, outcome_unknown=outcome_unknown)
        await self._settle(pending, entry, call)

    async def withdraw(self, pending: PendingCall, call: Call) -> None:
        """Removes the record of a call that changed nothing."""
        if pending.may_be_in_catalog:
            await self._settle(pending, None, call)
        else:
            await self._forget([pending.name])

    @property
    def _has_pending_calls(self) -> bool:
        """Whether the catalog can store pending calls. Format 1 has only finished entries."""
        return self._node.peers.formats.in_use >= 2

    async def _settle(self, pending: PendingCall, outcome: AuditEntry | None, call: Call) -> None:
        self._unsent[pending.name] = outcome
        self._recorded.notify()
        await self._sent.wait(call.deadline(CATALOG_WAIT_S) - _now())

    async def _send(self) -> None:
        while True:
            if not self._unsent:
                self._sent.notify()
                await self._recorded.wait()
            outcomes = dict(islice(self._unsent.items(), BATCH_SIZE))
            entries = [entry for entry in outcomes.values() if entry]
            command = SettleCalls(outcomes) if self._has_pending_calls else AppendAudit(entries)
            while True:
                with suppress(RaftschedError):
                    # Every try has the same request id, so that nothing is entered twice.
                    await self._commit(command, min(outcomes), LEADER_TIMEOUT_S)
                    break
                await asyncio.sleep(RETRY_S)
            for name in outcomes:
                del self._unsent[name]
            await self._forget(outcomes)

    async def _commit(
        self, command: AnnounceCall | SettleCalls | AppendAudit, request_id: str, wait_s: float
    ) -> None:
        await self._node.router.ask(CATALOG, CatalogWrite(request_id, "", command), _now() + wait_s)

    async def _forget(self, names: Iterable[str]) -> None:
        if stored := self._on_disk.keys() & names:
            for name in stored:
                del self._on_disk[name]
            await self._save()

    def _load(self) -> dict[str, AuditEntry]:
        """The calls that this node had not settled when it last stopped."""
        stored = self._node.env.disk.read_audit()
        try:
            return msgpack.decode(stored, type=dict[str, AuditEntry]) if stored else {}
        except (DecodeError, UnicodeDecodeError) as error:
            log.error("the audit entries in the data directory are damaged", cause=str(error))
            return {}

    async def _save(self) -> bool:
        try:
            async with self._saving:
                await self._node.env.disk.write_audit(msgpack.encode(self._on_disk))
        except RaftschedError as error:
            log.error("cannot store audit entries", cause=error.message)
            return False
        return True


def _now() -> float:
    return asyncio.get_running_loop().time()


def _outline(value: Any) -> object:
    """Summarises a request for the log. Fields of bytes hold users' data, and show only a size."""
    match value:
        case bytes():
            return f"({len(value)} bytes)"
        case str() | int() | float():
            return value
        case Message():
            fields = (pair for pair in value.ListFields() if pair[0].name not in _LEFT_OUT)
            return {field.name: _outline(each) for field, each in fields}
    assert isinstance(value, Sized)
    more = [f"({len(value)} in all)"] if len(value) > SHOWN_ITEMS else []
    return [*map(_outline, islice(value, SHOWN_ITEMS)), *more]  # type: ignore[call-overload]
