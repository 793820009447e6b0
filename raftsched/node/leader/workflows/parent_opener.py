"""Opens parent tasks as they fall due, which means having them create their children.

The leader supplies what the state machine cannot look up: a workflow's graph, which may be in
another partition, and the workers that a broadcast goes to.
"""

import asyncio
from itertools import islice

from raftsched.concurrency import Wakeup
from raftsched.core.catalog.settings import QUEUES
from raftsched.core.machine.segments import read_segments
from raftsched.core.tasks.spec import ModeKind
from raftsched.core.workflows.commands import Open
from raftsched.core.workflows.queries import GetWorkflow
from raftsched.core.workflows.records import WorkflowVersion
from raftsched.core.workflows.versions import version_for_run
from raftsched.core.workflows.work_budget import ENTRY_BUDGET
from raftsched.errors import RaftschedError
from raftsched.node.leader.leasing.sessions import Sessions
from raftsched.node.leader.time import LeaderTime
from raftsched.node.leader.workflows.indexes import indexes_in
from raftsched.node.network.router import Router
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

LANES_AT_ONCE = 16
TIMEOUT_S = 1
RETRY_S = 0.1
# Cluster time can leap, so no lane is left alone for longer than this.
LONGEST_WAIT_S = 0.5


class ParentOpener:
    def __init__(
        self,
        group: Group,
        proposals: Proposals,
        time: LeaderTime,
        sessions: Sessions,
        router: Router,
    ) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._sessions = sessions
        self._router = router
        self._loop = asyncio.get_running_loop()
        # Workers find a new leader one by one, so broadcasts wait until all have had time to
        # attach.
        self._workers_found_at = self._loop.time() + group.host.env.tuning.roll_call_s
        self._ready: dict[bytes, None] = {}  # lanes to look at, in turn
        self._busy: set[bytes] = set()
        self._sleeping: dict[bytes, asyncio.TimerHandle] = {}
        self._unserved: dict[bytes, None] = {}  # broadcasts' lanes that wait for a worker
        self._wakeup = Wakeup()

    def note(self, lane: bytes) -> None:
        if timer := self._sleeping.pop(lane, None):
            timer.cancel()
        if lane not in self._busy:
            self._ready[lane] = None
            self._wakeup.notify()

    def worker_attached(self) -> None:
        while self._unserved:
            self.note(self._unserved.popitem()[0])

    async def run(self) -> None:
        async for lane in indexes_in(self._group.store, keys.OPENINGS):
            self.note(lane)
        await asyncio.gather(*(self._take_turns() for _ in range(LANES_AT_ONCE)))

    async def _take_turns(self) -> None:
        while True:
            if not self._ready:
                await self._wakeup.wait()
                continue
            del self._ready[lane := next(iter(self._ready))]
            self._busy.add(lane)
            wait_s = await self._open_first(lane)
            self._busy.remove(lane)
            if wait_s == 0:
                self.note(lane)
            elif wait_s is not None:
                self._sleeping[lane] = self._loop.call_later(wait_s, self.note, lane)

    async def _open_first(self, lane: bytes) -> float | None:
        """Opens a lane's due parents.

        Returns when to check again, or None to wait for a change.
        """
        store, cluster_us = self._group.store, self._time.cluster_us()
        if not (segments := list(islice(read_segments(store, lane), ENTRY_BUDGET))):
            return None
        if cluster_us is None:
            return RETRY_S
        tenant, queue, name, kind = keys.parts_of_opening(lane)
        horizon_ms = self._time.horizon_ms(cluster_us)
        due = {key: each for key, each in segments if keys.time_ms_of(key) <= horizon_ms}
        if not due:
            return min((keys.time_ms_of(segments[0][0]) - horizon_ms) / 1000, LONGEST_WAIT_S)
        command = Open(list(due))
        if kind == ModeKind.BROADCAST:
            if (left_s := self._workers_found_at - self._loop.time()) > 0.001:
                return left_s
            command.sessions = self._sessions.serving(tenant, queue, name)
            if not command.sessions:
                self._unserved[lane] = None
                return None
        elif kind == ModeKind.RUN:
            runs = [key for segment in due.values() for key in segment.members][:ENTRY_BUDGET]
            if any(store.get(keys.plan(key)) is None for key in runs):
                try:
                    command.workflow_version = await self._latest(tenant, name)
                except RaftschedError:
                    return RETRY_S
            else:  # Later segments may hold runs that have no graph yet.
                command.parents = command.parents[:1]
        await self._proposals.commit(command, tasks=ENTRY_BUDGET)
        return 0

    async def _latest(self, tenant: str, name: str) -> WorkflowVersion | None:
        home, deadline = self._router.partition_of(tenant, name), self._loop.time() + TIMEOUT_S
        found = await self._router.ask(home, GetWorkflow(tenant, name), deadline)
        if found is None:
            return None
        # Without its settings a node still opens runs, as it still fires schedules.
        settings = self._group.host.settings
        return version_for_run(
            found[0].version, found[1], settings.of(QUEUES) if settings.is_loaded else {}
        )
