"""Frozen views of groups' states, which a backup reads in blocks while writes go on."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from raftsched import limits
from raftsched.core.backup import blocks
from raftsched.errors import FailedPrecondition
from raftsched.node.network.router import group_name
from raftsched.node.recovery.messages import ReadSnapshot
from raftsched.node.replication.group import Group
from raftsched.storage.interface import Store


@dataclass
class _Snapshot:
    group_id: int
    store: Store
    items: Iterator[blocks.Item]
    expiry: asyncio.TimerHandle
    number: int = -1  # of `block`, which is kept in case its answer is lost
    block: bytes = b""


def snapshot_lost(group_id: int) -> FailedPrecondition:
    return FailedPrecondition(
        f"the snapshot of {group_name(group_id)} has ended, or its replica has", "SNAPSHOT_LOST"
    )


class Snapshots:
    """The open snapshots. Each pins files on disk, so they are few and expire when unread."""

    def __init__(self) -> None:
        self._open: dict[int, _Snapshot] = {}  # least recently read first

    def open(self, group: Group) -> int:
        same_group = [name for name, each in self._open.items() if each.group_id == group.id]
        if len(same_group) == limits.MAX_BACKUPS_AT_ONCE:
            self._open.pop(same_group[0]).expiry.cancel()
        name = group.host.env.random.getrandbits(62)
        self._open[name] = _Snapshot(group.id, group.store, group.store.freeze(), self._timer(name))
        return name

    def is_reading(self, group: Group) -> bool:
        """Whether a backup has yet to read the end of a snapshot of this replica."""
        return any(
            each.store is group.store and (each.block or each.number < 0)
            for each in self._open.values()
        )

    def read(self, group: Group, request: ReadSnapshot) -> bytes:
        snapshot = self._open.get(request.snapshot)
        # Closing a store cuts its frozen items short, which must not pass for their end.
        if snapshot is None or snapshot.store is not group.store:
            raise snapshot_lost(group.id)
        if request.number == snapshot.number + 1:
            items = blocks.take(snapshot.items)
            snapshot.number, snapshot.block = request.number, blocks.encode(items) if items else b""
        elif request.number != snapshot.number:
            raise FailedPrecondition(f"the snapshot's next block is {snapshot.number + 1}")
        snapshot.expiry.cancel()
        snapshot.expiry = self._timer(request.snapshot)
        self._open[request.snapshot] = self._open.pop(request.snapshot)
        return snapshot.block

    def _timer(self, name: int) -> asyncio.TimerHandle:
        idle_s = limits.SNAPSHOT_IDLE_US / limits.SECOND_US
        return asyncio.get_running_loop().call_later(idle_s, self._open.pop, name)
