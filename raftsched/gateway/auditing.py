"""Gets administrative changes into the audit log, and into the node's own.

An entry follows its change, so that a catalog without a leader holds up no change elsewhere.
"""

import asyncio
import json
from collections import deque
from collections.abc import Sized
from contextlib import suppress
from itertools import islice
from typing import Any

from google.protobuf.message import Message

from raftsched import limits
from raftsched.concurrency import Signal
from raftsched.core.catalog.audit import Audit, AuditEntry
from raftsched.core.catalog.machine import CatalogWrite
from raftsched.core.cluster_map import CATALOG
from raftsched.errors import RaftschedError
from raftsched.gateway.call import PATIENCE_S, Call
from raftsched.gateway.rules import RULES
from raftsched.gateway.submitting import random_id
from raftsched.log import log
from raftsched.node.node import Node

# The caller's answer waits this long for the entry, so that a list that follows it shows it.
ANSWER_WAIT_S = 0.25
RETRY_S = 0.25
MAX_UNSENT = 10_000
STEP = 100
SHOWN_ITEMS = 10
_LEFT_OUT = "tenant", "request_id", "secret", "webhook_url"


class Auditor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._unsent: deque[AuditEntry] = deque(maxlen=MAX_UNSENT)
        self._recorded = Signal()
        self._sent = Signal()
        node.tasks.spawn(self._send())

    async def record(
        self, name: str, request: Message, call: Call, outcome_unknown: bool = False
    ) -> None:
        shown = json.dumps(_outline(request))[: limits.MAX_AUDIT_DETAIL_BYTES]
        tenant, actor = ",".join(RULES[name].tenants_of(request)), call.access.name
        log.info("audit", actor=actor, host=call.caller, call=name, tenant=tenant, request=shown)
        now_us = self._node.env.clock.wall_us()
        entry = AuditEntry(now_us, actor, call.caller, name, tenant, shown, outcome_unknown)
        self._unsent.append(entry)
        self._recorded.notify()
        await self._sent.wait(ANSWER_WAIT_S)

    async def _send(self) -> None:
        while True:
            if not self._unsent:
                self._sent.notify()
                await self._recorded.wait()
            entries = [self._unsent.popleft() for _ in range(min(len(self._unsent), STEP))]
            write = CatalogWrite(random_id(self._node), "", Audit(entries))
            while not await self._try(write):  # noqa: ASYNC110
                await asyncio.sleep(RETRY_S)

    async def _try(self, write: CatalogWrite) -> bool:
        with suppress(RaftschedError):
            deadline = asyncio.get_running_loop().time() + PATIENCE_S
            await self._node.router.ask(CATALOG, write, deadline)
            return True
        return False


def _outline(value: Any) -> object:
    """Users' data is in fields of bytes, so those show only their size."""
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
