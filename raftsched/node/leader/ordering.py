"""Copies each queue's `ordered` setting into the partition's log, and applies it to stored tasks.

The state machine keeps the order, and it may not read the settings cache. See `core/ordering`.
"""

import asyncio
from collections.abc import Callable
from itertools import islice

from raftsched.concurrency import Wakeup
from raftsched.core.backup import blocks
from raftsched.core.catalog.records import RecordName
from raftsched.core.catalog.settings import QUEUES
from raftsched.core.ordering.commands import (
    STEP_TASKS,
    ReviewPlaces,
    SetOrder,
    SortBacklog,
    is_backlog,
)
from raftsched.core.ordering.records import OrderedQueue, decode_queue, read_ordered_queue
from raftsched.core.tasks.commands import Submit
from raftsched.core.tasks.records import decode_record
from raftsched.core.tasks.spec import decode_spec
from raftsched.node.cluster.dispatch_policy import DispatchPolicy, changed_scopes
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

LOADING_S = 1
LOAD_STEP = 500
FORMAT_WAIT_S = 0.05
# A search of stored tasks commits its position this often, so that a new leader can go on from it.
READS_A_COMMIT = 20

QueueName = tuple[str, str]


class OrderSync:
    """Works through the changed queues in turn, one step each, so a large one delays no other."""

    def __init__(
        self, group: Group, proposals: Proposals, offer_tenant_again: Callable[[str], None]
    ) -> None:
        self._group = group
        self._proposals = proposals
        self._offer_tenant_again = offer_tenant_again
        self._settings = group.host.settings
        self._policy = DispatchPolicy(self._settings)
        # For each queue with work left: the row from which its places have yet to be reviewed.
        self._unsettled: dict[QueueName, bytes] = {}
        self._wakeup = Wakeup()

    async def prepare(self, command: Submit) -> set[str]:
        """Returns the ids of the tasks that are to keep an order, once the log knows of it."""
        for spec in map(decode_spec, command.specs):
            if spec.keyed:
                if not self._settings.is_loaded:
                    await self._settings.loaded(asyncio.get_running_loop().time() + LOADING_S)
                if self._policy.queue(spec.tenant, spec.queue).ordered:
                    await self._copy_setting(spec.tenant, spec.queue)
        return self._policy.ordered_ids(command.specs, command.tasks)

    async def run(self) -> None:
        stop_listening = self._settings.listen(self._settings_changed)
        try:
            for (tenant, name), queue in self._settings.of(QUEUES).items():
                if queue.ordered:
                    self._unsettled[tenant, name] = b""
            await self._load()
            while True:
                while not self._unsettled:
                    await self._wakeup.wait()
                name_of_queue = next(iter(self._unsettled))
                await self._take_step(name_of_queue, self._unsettled.pop(name_of_queue))
                await asyncio.sleep(0)
        finally:
            stop_listening()

    async def _load(self) -> None:
        start, end = keys.ORDERED_QUEUES, keys.end_of(keys.ORDERED_QUEUES)
        while rows := [row for row, _ in islice(self._group.store.scan(start, end), LOAD_STEP)]:
            self._unsettled.update(dict.fromkeys(map(keys.tenant_and_queue, rows), b""))
            start = rows[-1] + b"\0"
            await asyncio.sleep(0)

    def _settings_changed(self, changed: list[tuple[str, RecordName]]) -> None:
        for tenant, (queue, _) in changed_scopes(changed):
            if queue:
                self._unsettled[tenant, queue] = b""
                self._wakeup.notify()

    async def _take_step(self, name: QueueName, unreviewed: bytes) -> None:
        await self._copy_setting(*name)
        queue = read_ordered_queue(self._group.store, *name)
        if queue == OrderedQueue():
            return
        await self._await_format()
        if queue.unsorted:
            await self._sort(name, queue)
            self._unsettled[name] = b""
        elif rest := await self._review(name, queue, unreviewed):
            # If the setting has changed meanwhile, the review begins again.
            self._unsettled.setdefault(name, rest)

    async def _copy_setting(self, tenant: str, name: str) -> None:
        wanted, version = self._policy.queue(tenant, name), self._settings.version
        setting = wanted.ordered, wanted.ordered and wanted.passes_dead_letters
        stored = self._group.store.decoded(keys.ordered_queue(tenant, name), bytes)  # cached
        queue = OrderedQueue() if stored is None else decode_queue(stored)
        if (queue.is_ordered, queue.passes_dead_letters) == setting or queue.is_newer_than(version):
            return
        await self._await_format()
        await self._proposals.commit(SetOrder(tenant, name, *setting, version))
        self._offer_tenant_again(tenant)

    async def _await_format(self) -> None:
        """Only format 2 has the setting, but this node may hear of the setting first."""
        while self._group.host.peers.formats.in_use < 2:  # noqa: ASYNC110
            await asyncio.sleep(FORMAT_WAIT_S)

    async def _sort(self, name: QueueName, queue: OrderedQueue) -> None:
        """Searches the tenant's stored tasks for the next few that the queue must order."""
        start, end = queue.unsorted, keys.end_of(keys.tasks_of(name[0]))
        hint = name[1].encode()  # Most other records can be passed over without decoding them.
        for _ in range(READS_A_COMMIT):
            await asyncio.sleep(0)
            rows = blocks.take(self._group.store.scan(start, end))
            start = rows[-1][0] + b"\0" if rows else b""
            found = [
                key
                for key, stored in rows
                if b"~" in key and hint in stored and is_backlog(decode_record(stored), name[1])
            ]
            if len(found) > STEP_TASKS:
                found, start = found[:STEP_TASKS], found[STEP_TASKS]
            if found or not start:
                break
        command = SortBacklog(*name, queue.switched_us, found, start)
        await self._proposals.commit(command, tasks=4 * len(found), yields=True)

    async def _review(self, name: QueueName, queue: OrderedQueue, start: bytes) -> bytes:
        """Frees the next tasks that the setting no longer holds up. Returns where to go on."""
        if queue.is_ordered and not queue.passes_dead_letters:
            return b""
        prefix = keys.of_queue(keys.HELD_KEYS if queue.is_ordered else keys.PLACES, *name)
        start = start if start.startswith(prefix) else prefix
        rows = list(islice(self._group.store.scan(start, keys.end_of(prefix)), STEP_TASKS))
        is_last = len(rows) < STEP_TASKS
        if rows or not queue.is_ordered:
            ids = [encoded_id.decode() for _, encoded_id in rows]
            command = ReviewPlaces(*name, queue.switched_us, ids, is_last)
            await self._proposals.commit(command, tasks=4 * len(ids), yields=True)
        return b"" if is_last else rows[-1][0] + b"\0"
