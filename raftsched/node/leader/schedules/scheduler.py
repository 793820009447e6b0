"""Fires schedules' ticks as they come, and plans the writes that users make to schedules.

Unlike a timer, a tick does not take effect ahead of its time. So an update, a pause or a delete has
nothing to take back. Where the replicas are far apart, a tick is proposed early enough to commit on
time. Overlap is judged then, and later calls about schedules wait until the tick's time has come.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

from msgspec import structs

from raftsched import limits
from raftsched.concurrency import Wakeup
from raftsched.core.limits import quota_costs
from raftsched.core.machine.entry import Applied
from raftsched.core.machine.requests import Answer, Refusal, Request
from raftsched.core.machine.segments import first_segments, read_head, read_segments
from raftsched.core.schedules import queries, writes
from raftsched.core.schedules.commands import (
    ChangeResult,
    ChangeSchedule,
    DueTicks,
    Plan,
    PutEffect,
    PutSchedules,
    ScheduleAction,
    ScheduleToPut,
    Tick,
)
from raftsched.core.schedules.records import ScheduleRecord, decode_definition, decode_schedule
from raftsched.errors import NotFound
from raftsched.log import log
from raftsched.node.leader.admission import admit_new_work, admit_other_write, overloaded
from raftsched.node.leader.limits.quotas import QuotaEnforcer
from raftsched.node.leader.schedules import plans
from raftsched.node.leader.schedules.queue_defaults import QueueDefaults
from raftsched.node.leader.time import LeaderTime
from raftsched.node.messages import ScheduleRequest
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

TICK_STEP = 500
TICK_STEP_BYTES = limits.MIB
# Cluster time can leap, as when a slow clock is set right, so no sleep is longer than this.
LONGEST_WAIT_MS = 500
# A schedule whose zone this node lacks is looked at again this often, perhaps by another leader.
UNKNOWN_ZONE_RETRY_US = 10 * limits.SECOND_US
# A new leader checks the stored ticks against its own time-zone data, at this pace.
REVIEW_STEP = 100
REVIEW_PAUSE_S = 0.05
_MAKING_RUNS = ScheduleAction.TRIGGER, ScheduleAction.BACKFILL


class Scheduler:
    def __init__(
        self, group: Group, proposals: Proposals, time: LeaderTime, quotas: QuotaEnforcer
    ) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._quotas = quotas
        self._wakeup = Wakeup()
        # Only one plan is made at a time. Otherwise a schedule that ticks often could keep making
        # the plan for a user's write out of date.
        self._planning = asyncio.Lock()
        # Writes line up here first, so that a tick waits for one of them at most.
        self._writing = asyncio.Lock()
        self._writes = 0
        self._ticks_come_at = 0.0  # In loop time: when those that were proposed early are due.

    def observe(self, applied: Applied) -> None:
        if keys.TICKS in applied.heads:
            self._wakeup.notify()

    async def run(self) -> None:
        review_from: bytes | None = keys.SCHEDULES
        loop = asyncio.get_running_loop()
        review_at = loop.time()
        while True:
            async with self._planning:
                if review_from is not None and loop.time() >= review_at:
                    review_from = await self._review(review_from)
                    review_at = loop.time() + REVIEW_PAUSE_S
                defaults = QueueDefaults(self._group)
                if ticks := self._plan_ticks(defaults):
                    self._ticks_come_at = loop.time() + self._ahead_us() / limits.SECOND_US
                    await defaults.copy(self._proposals)
                    for tick in ticks:
                        runs = sum(len(move.runs) + len(move.backfilled) for move in tick.moves)
                        await self._proposals.commit(tick, tasks=runs)
                    continue
            wait_s = self._wait_s()
            if review_from is not None and (wait_s is None or wait_s > REVIEW_PAUSE_S):
                wait_s = REVIEW_PAUSE_S
            await self._wakeup.wait(wait_s)

    async def serve(self, request: ScheduleRequest) -> object:
        match request:
            case PutSchedules(dry_run=False) | ChangeSchedule():
                return await self._write(request)
        await self._proposals.confirm()
        answer = self._read(request)
        await self._await_early_ticks()
        return answer

    def _read(self, request: ScheduleRequest) -> object:
        store = self._group.store
        match request:
            case PutSchedules():
                return self._plan_put(request, self._time.stamp_us(), QueueDefaults(self._group))
            case queries.GetSchedule():
                return queries.read_schedule(store, keys.schedule(request.tenant, request.name))
            case queries.ListSchedules():
                return queries.list_schedules(store, request, self._time.stamp_us())
            case queries.ListRuns():
                return self._list_runs(request)
        return None

    def _ahead_us(self) -> int:
        """How early a tick is proposed: by a round trip, and by the half that cluster time lags."""
        trip_us = self._time.round_trip_us()
        return trip_us + min(trip_us // 2, self._time.lead_us)

    def _ticking_us(self) -> int | None:
        """The ticks up to this time are to be proposed now."""
        cluster_us = self._time.cluster_us()
        return None if cluster_us is None else cluster_us + self._ahead_us()

    async def _await_early_ticks(self) -> None:
        if (early_s := self._ticks_come_at - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(early_s)

    async def _write(self, command: PutSchedules | ChangeSchedule) -> object:
        adds_work = isinstance(command, PutSchedules) or command.action in _MAKING_RUNS
        (admit_new_work if adds_work else admit_other_write)(self._group, self._proposals)
        if self._writes >= limits.MAX_QUEUED_SCHEDULE_WRITES:
            raise overloaded(self._group)
        self._writes += 1
        try:
            if isinstance(command, PutSchedules):
                return await self._put(command)
            return await self._change(command)
        finally:
            self._writes -= 1

    async def _put(self, command: PutSchedules) -> Sequence[PutEffect | Refusal]:
        def only(schedules: list[ScheduleToPut]) -> PutSchedules:
            return structs.replace(command, schedules=schedules)

        async def commit(schedules: list[ScheduleToPut]) -> list[PutEffect | Refusal]:
            put = only(schedules)
            return await self._commit(put, partial(self._plan_put, put))

        return await self._quotas.admit(
            command.tenant,
            command.schedules,
            lambda schedules: quota_costs.of_put(self._group.store, only(schedules)),
            commit,
        )

    async def _change(self, command: ChangeSchedule) -> ChangeResult | Refusal:
        async def commit(_: object) -> list[ChangeResult | Refusal]:
            return [await self._commit(command, partial(self._plan_change, command))]

        [answer] = await self._quotas.admit(
            command.tenant,
            [command],
            lambda commands: [quota_costs.of_change(self._group.store, each) for each in commands],
            commit,
        )
        return answer

    async def _review(self, start: bytes) -> bytes | None:
        """Correct the next ticks of some schedules. Returns where to go on, or None at the end.

        A tick is also checked when it comes, but that is too late if it has moved earlier.
        """
        if (cluster_us := self._time.cluster_us()) is None:
            return start
        defaults, moves, size = QueueDefaults(self._group), [], 0
        rest = None
        rows = self._group.store.scan(start, keys.end_of(keys.SCHEDULES))
        for examined, (key, stored) in enumerate(islice(rows, REVIEW_STEP), 1):
            schedule = defaults.schedule(decode_schedule(stored))
            if self._has_zone(schedule) and (
                move := plans.plan_correction(key, schedule, cluster_us)
            ):
                moves.append(move)
            size += len(stored)
            if examined == REVIEW_STEP or size >= TICK_STEP_BYTES:
                rest = key + b"\0"
                break
        del rows  # An open scan must not outlive this turn of the event loop.
        if moves:
            await self._proposals.commit(Tick([], cluster_us, moves))
        return rest

    def _has_zone(self, schedule: ScheduleRecord) -> bool:
        """Whether this node knows the schedule's time zone. If not, it raises the node's alarm."""
        calendar = decode_definition(schedule.definition).calendar
        if not calendar.lacks_zone:
            return True
        if calendar.zone not in self._group.host.missing_zones:
            self._group.host.missing_zones.add(calendar.zone)
            log.error("schedules wait, because tzdata lacks their zone", zone=calendar.zone)
        return False

    def _plan_ticks(self, defaults: QueueDefaults) -> list[Tick]:
        if (cluster_us := self._ticking_us()) is None:
            return []
        store, agreed_us = self._group.store, self._time.agreed_us()
        tick, size = Tick([], cluster_us, []), 0
        # Schedules with an unknown zone are put off to a later time, so they hold up no others.
        postponed = Tick([], cluster_us + UNKNOWN_ZONE_RETRY_US, [])
        due: list[bytes] = []
        for key, segment in read_segments(store, keys.TICKS, cluster_us // 1000):
            tick.segments.append(key)
            due += segment.members
            size += len(segment.members) * segment.member_bytes
            if len(due) >= TICK_STEP or size >= TICK_STEP_BYTES:
                break
        room, room_bytes = TICK_STEP, TICK_STEP_BYTES
        for key, stored in zip(due, store.get_many(due), strict=True):
            assert stored is not None, "an index lists a schedule that is gone"
            most = max(min(room, room_bytes // len(stored)), 1)
            schedule = defaults.schedule(decode_schedule(stored))
            if not self._has_zone(schedule):
                postponed.moves.append(DueTicks(key, schedule.revision, schedule.cursor))
            elif move := plans.plan_move(key, schedule, cluster_us, agreed_us, most):
                tick.moves.append(move)
                count = len(move.runs) + len(move.backfilled) or 1
                room, room_bytes = room - count, room_bytes - count * len(stored)
                if room <= 0 or room_bytes <= 0:
                    break
        # Only the first command may raise the index's floor. A second rise would skip any schedule
        # that has been listed again since the index was read.
        if not tick.moves:
            postponed.segments = tick.segments
        return [each for each in (tick, postponed) if each.moves]

    def _wait_s(self) -> float | None:
        store, cluster_us = self._group.store, self._ticking_us()
        if not read_head(store, keys.TICKS).count:
            return None
        if cluster_us is not None:
            first = first_segments(store, keys.TICKS, cluster_us // 1000 + LONGEST_WAIT_MS, 1)
            if not first:
                return LONGEST_WAIT_MS / 1000
            wait_us = keys.time_ms_of(first[0]) * 1000 - cluster_us
            if wait_us > 0 or self._time.agreed_us() is not None:
                return max(wait_us, 0) / limits.SECOND_US
        return self._group.host.env.tuning.timeouts.heartbeat_s

    async def _commit(
        self, command: Request[Answer | None], plan: Callable[[int, QueueDefaults], object]
    ) -> Answer:
        """Plans and commits a write, and does so again if the schedule changed in between."""
        while True:
            await self._time.require_agreement()
            async with self._writing, self._planning:
                await self._await_early_ticks()
                self._proposals.require_current()
                defaults = QueueDefaults(self._group)
                plan(max(self._time.stamp_us(), self._time.cluster_us() or 0), defaults)
                await defaults.copy(self._proposals)
                if (answer := await self._proposals.commit(command)) is not None:
                    return answer

    def _plan_put(self, command: PutSchedules, now_us: int, defaults: QueueDefaults) -> object:
        """Fills in the plans, and returns what applying them would answer."""
        schedule_keys = [keys.schedule(command.tenant, each.name) for each in command.schedules]
        answers = []
        for key, wanted, stored in zip(
            schedule_keys, command.schedules, self._group.store.get_many(schedule_keys), strict=True
        ):
            old = None if stored is None else decode_schedule(stored)
            if not writes.is_unchanged(wanted, old):
                plans.require_zone(wanted.definition)
                before, after = (
                    old and defaults.schedule(old),
                    defaults.definition(wanted.definition),
                )
                wanted.plan = plans.plan_put(key, before, after, now_us)
            answers.append(writes.judge(wanted, old))
        return answers

    def _plan_change(self, command: ChangeSchedule, now_us: int, defaults: QueueDefaults) -> None:
        key = keys.schedule(command.tenant, command.name)
        if (schedule := queries.read_schedule(self._group.store, key)) is None:
            return
        schedule = defaults.schedule(schedule)
        command.plan = Plan(schedule.revision, schedule.cursor)
        if command.action in (ScheduleAction.RESUME, ScheduleAction.BACKFILL):
            plans.require_zone(schedule.definition)
        if command.action is ScheduleAction.RESUME:
            command.plan = plans.plan_resume(key, schedule, now_us)
        elif command.action is ScheduleAction.DELETE:
            command.plan = plans.plan_delete(key, schedule, now_us)
        elif command.action is ScheduleAction.BACKFILL:
            start_us = command.start_us
            end_us = command.end_us = command.end_us or now_us
            command.ticks = plans.count_backfill(key, schedule, start_us, end_us, now_us)

    def _list_runs(self, query: queries.ListRuns) -> queries.RunPage:
        store, now_us = self._group.store, self._time.stamp_us()
        page = queries.list_runs(store, query, now_us)
        schedule = queries.read_schedule(store, key := keys.schedule(query.tenant, query.name))
        has_latest = not query.after if query.newest_first else page.examined_through is None
        if schedule is None:
            if not (page.runs or query.after or query.since_us):
                raise NotFound(f"there is no schedule {query.name!r}")
        elif schedule.paused_because and has_latest and self._has_zone(schedule):
            # A paused schedule costs no writes, so its skipped ticks are stored only when the pause
            # ends. Until then they are computed here.
            skip = plans.plan_resume(
                key, QueueDefaults(self._group).schedule(schedule), now_us
            ).skip
            if skip is not None and skip.last_us >= query.since_us:
                page.runs.insert(0 if query.newest_first else len(page.runs), (None, skip))
        return page
