"""Delivers dependency messages from this partition's outbox to the partitions that they are for.

A message stays in the outbox until its recipient has committed it, so a failover loses none. A
restore can lose some, because each partition is restored to a different moment. So the relay also
asks again, now and then, about every dependency that this partition's tasks still wait for.
"""

import asyncio
from collections import defaultdict
from itertools import islice

from raftsched import ids
from raftsched.concurrency import Tasks
from raftsched.core.machine.segments import MAX_SEGMENT_BYTES, read_segments
from raftsched.core.workflows.commands import Deliver, Delivered
from raftsched.core.workflows.records import Message, decode_message, decode_watch
from raftsched.errors import RaftschedError
from raftsched.node.leader.workflows.indexes import indexes_in
from raftsched.node.network.router import Router
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

STEP = 250  # messages
TIMEOUT_S = 5
RETRY_S = 0.1
ASKING_PAUSE_S = 0.1  # between steps
ASK_AGAIN_S = 60


class DependencyRelay:
    def __init__(self, group: Group, proposals: Proposals, router: Router, tasks: Tasks) -> None:
        self._group = group
        self._proposals = proposals
        self._router = router
        # The outbox indexes that may hold messages, by the partition that they are for.
        self._unsent: dict[int, dict[bytes, None]] = {}
        self._tasks = tasks

    def note(self, index: bytes) -> None:
        """Each partition is served separately, so that one without a leader holds up no other."""
        if (partition := self._owner_of(keys.slot_of_outbox(index))) not in self._unsent:
            self._unsent[partition] = {}
            self._tasks.spawn(self._serve(partition))
        self._unsent[partition][index] = None

    async def run(self) -> None:
        """Takes up the messages that earlier leaders left."""
        async for index in indexes_in(self._group.store, keys.OUTBOX):
            self.note(index)

    async def ask_again(self) -> None:
        while True:
            start, end, is_heard = keys.ASKS, keys.end_of(keys.ASKS), True
            while rows := list(islice(self._group.store.scan(start, end), STEP)):
                asks: defaultdict[int, list[Message]] = defaultdict(list)
                for ask in (decode_watch(stored) for _, stored in rows):
                    slot = ids.slot_of(keys.tenant_of(ask.key), keys.id_of(ask.key))
                    asks[self._owner_of(slot)].append(ask)
                is_heard &= all(await asyncio.gather(*map(self._send, asks, asks.values())))
                start = rows[-1][0] + b"\0"
                await asyncio.sleep(ASKING_PAUSE_S)
            await asyncio.sleep(ASK_AGAIN_S if is_heard else TIMEOUT_S)

    async def _serve(self, partition: int) -> None:
        """Runs only while there are messages, or idle leaders would cost partitions squared."""
        while True:
            segments, messages = self._next_batch(self._unsent[partition])
            if not messages:
                del self._unsent[partition]
                return
            if await self._send(partition, messages):
                await self._proposals.commit(Delivered(segments))
            else:
                await asyncio.sleep(RETRY_S)

    def _next_batch(self, unsent: dict[bytes, None]) -> tuple[list[bytes], list[Message]]:
        segments: list[bytes] = []
        encoded: list[bytes] = []
        size = 0
        for index in list(unsent):
            del unsent[index]
            for key, segment in read_segments(self._group.store, index):
                unsent[index] = None  # It goes to the back, and is dropped when found empty.
                segments.append(key)
                encoded += segment.members
                size += len(segment.members) * segment.member_bytes
                if len(encoded) >= STEP or size >= MAX_SEGMENT_BYTES:
                    return segments, list(map(decode_message, encoded))
        return segments, list(map(decode_message, encoded))

    async def _send(self, partition: int, messages: list[Message]) -> bool:
        deadline = asyncio.get_running_loop().time() + TIMEOUT_S
        try:
            await self._router.ask(partition, Deliver(messages), deadline)
        except RaftschedError:
            return False
        return True

    def _owner_of(self, slot: int) -> int:
        return self._group.host.topology.map.partition_of_slot[slot]
