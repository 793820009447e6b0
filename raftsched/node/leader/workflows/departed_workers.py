"""Skips a broadcast's copy of a task when the worker that it was meant for has left."""

import asyncio

from raftsched import limits
from raftsched.concurrency import Wakeup
from raftsched.core.machine.segments import first_segments
from raftsched.core.workflows.commands import Abandon
from raftsched.core.workflows.work_budget import ENTRY_BUDGET
from raftsched.node.leader.leasing.sessions import Sessions
from raftsched.node.leader.workflows.indexes import indexes_in
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

CHECK_S = 0.5


class DepartedWorkers:
    def __init__(self, group: Group, proposals: Proposals, sessions: Sessions) -> None:
        self._group = group
        self._proposals = proposals
        self._sessions = sessions
        self._lanes: dict[bytes, None] = {}
        self._first_lane = Wakeup()

    def note(self, lane: bytes) -> None:
        self._lanes[lane] = None
        self._first_lane.notify()

    async def run(self) -> None:
        store = self._group.store
        async for lane in indexes_in(store, keys.READY):
            if keys.is_addressed(lane):
                self.note(lane)
        # A new leader knows only the sessions that hold leases. The others get one lease period to
        # attach before they count as gone.
        loop = asyncio.get_running_loop()
        all_heard_at = loop.time() + limits.DEFAULT_LEASE_US / limits.SECOND_US
        while True:
            if not self._lanes:
                await self._first_lane.wait()
            await asyncio.sleep(CHECK_S)
            for lane in list(self._lanes):
                session = keys.addressee_of(lane)
                is_gone = loop.time() >= all_heard_at and self._sessions.has_left(session)
                if not (copies := first_segments(store, lane, None, ENTRY_BUDGET)):
                    del self._lanes[lane]
                elif is_gone or self._sessions.is_draining(session):
                    await self._proposals.commit(Abandon(copies), tasks=ENTRY_BUDGET)
