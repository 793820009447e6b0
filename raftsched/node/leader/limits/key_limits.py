"""Copies each queue's per-key limits from the settings into the partition's log.

The state machine enforces these limits, and it may not read the settings cache. When they change,
this module also has the queue's ready tasks sorted into a lane for each key.
"""

import asyncio
from collections.abc import Callable
from itertools import islice

from raftsched.concurrency import Wakeup
from raftsched.core.catalog.records import RecordName
from raftsched.core.catalog.settings import QUEUES
from raftsched.core.limits.keyed.changes import ReviewKeys, SetKeyLimits, SortByKey
from raftsched.core.limits.keyed.records import read_queue
from raftsched.core.machine.entry import Applied
from raftsched.core.machine.segments import first_segments, read_heads
from raftsched.core.tasks.spec import lane_of
from raftsched.node.cluster.dispatch_policy import DispatchPolicy, changed_scopes
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

SORT_STEP = 250
LOAD_STEP = 500


class KeyLimitSync:
    """Works through the changed queues in turn, one step each, so a large one delays no other."""

    def __init__(
        self, group: Group, proposals: Proposals, offer_tenant_again: Callable[[str], None]
    ) -> None:
        self._group = group
        self._proposals = proposals
        self._offer_tenant_again = offer_tenant_again
        self._policy = DispatchPolicy(group.host.settings)
        self._keyed: set[tuple[str, str]] = set()  # queues that have key limits in the log
        self._unsettled: dict[tuple[str, str], None] = {}
        self._unsorted: dict[bytes, None] = {}  # lanes
        self._wakeup = Wakeup()

    def observe(self, applied: Applied) -> None:
        """Notes shared lanes to sort, since timers set before the limits still fire into them."""
        for index, head in applied.heads.items() if self._keyed else ():
            if head.count and index.startswith(keys.READY):
                self._note_lane(index)

    async def run(self) -> None:
        settings = self._group.host.settings
        stop_listening = settings.listen(self._settings_changed)
        try:
            for (tenant, name), queue in settings.of(QUEUES).items():
                if queue.key_limits:
                    self._unsettled[tenant, name] = None
            await self._load()
            while True:
                if not (self._unsettled or self._unsorted):
                    await self._wakeup.wait()
                if self._unsettled:
                    del self._unsettled[queue_name := next(iter(self._unsettled))]
                    await self._settle(*queue_name)
                if self._unsorted:
                    del self._unsorted[index := next(iter(self._unsorted))]
                    await self._sort(index)
                await asyncio.sleep(0)
        finally:
            stop_listening()

    async def _load(self) -> None:
        start, end = keys.KEYED_QUEUES, keys.end_of(keys.KEYED_QUEUES)
        while rows := [row for row, _ in islice(self._group.store.scan(start, end), LOAD_STEP)]:
            self._unsettled.update(dict.fromkeys(map(keys.parts_of_keyed_queue, rows)))
            start = rows[-1] + b"\0"
            await asyncio.sleep(0)

    async def _settle(self, tenant: str, queue: str) -> None:
        store, wanted = self._group.store, self._policy.queue(tenant, queue).key_limits
        if read_queue(store, tenant, queue).limits != wanted:
            await self._proposals.commit(SetKeyLimits(tenant, queue, wanted))
            self._offer_tenant_again(tenant)
        if not wanted:
            self._keyed.discard((tenant, queue))
        elif (tenant, queue) not in self._keyed:
            self._keyed.add((tenant, queue))
            for index, _ in read_heads(store, keys.lanes_of(tenant, queue)):
                self._note_lane(index)
        if read_queue(store, tenant, queue).unreviewed:
            await self._proposals.commit(ReviewKeys(tenant, queue), tasks=SORT_STEP)
            self._unsettled[tenant, queue] = None

    async def _sort(self, index: bytes) -> None:
        """Sorts one batch of a lane by key. If tasks are left, `observe` notes the lane again."""
        segments = first_segments(self._group.store, index, None, SORT_STEP)
        if segments and lane_of(index)[:2] in self._keyed:
            await self._proposals.commit(SortByKey(segments), tasks=2 * SORT_STEP)

    def _note_lane(self, index: bytes) -> None:
        if not (lane := lane_of(index)).key and lane[:2] in self._keyed:
            self._unsorted[index] = None
            self._wakeup.notify()

    def _settings_changed(self, changed: list[tuple[str, RecordName]]) -> None:
        for tenant, (queue, _) in changed_scopes(changed):
            if queue:
                self._unsettled[tenant, queue] = None
                self._wakeup.notify()
