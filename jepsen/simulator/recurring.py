"""Simulated load of short schedules, which clients update, pause, trigger and backfill."""

import asyncio
from typing import Any

from google.protobuf.message import Message

from jepsen.history import Answer, Declared, Listed, Requested
from jepsen.simulator.clients import RECURRING, Clients
from jepsen.simulator.world import PATIENCE_S, World
from raftsched.client.enums import RunCause
from raftsched.client.schedules.records import ScheduleRun
from raftsched.errors import InvalidArgument, RaftschedError
from raftsched.limits import SECOND_US
from raftsched.timing.cluster_time import AGREEMENT_US
from raftsched.v1 import schedule_service_pb2 as pb


class Recurring:
    def __init__(self, world: World, clients: Clients) -> None:
        self._world = world
        self._clients = clients
        self._names: list[str] = []

    def begin(self) -> None:
        self._clients.scenarios.append(self._world.tasks.spawn(self._scenario()))

    async def read_back(self) -> None:
        world = self._world
        for name in self._names:
            deadline_us = world.now_us() + PATIENCE_S * SECOND_US
            while not await self._is_over(name):
                if world.now_us() > deadline_us:
                    raise TimeoutError(f"waited {PATIENCE_S} s for {name} to finish")
                await asyncio.sleep(0.3)
            page = await self._call_or_raise(
                "ListScheduleRuns", pb.ListScheduleRunsRequest(name=name)
            )
            world.events.append(Listed.of(name, list(map(ScheduleRun.of, page.runs))))

    async def _scenario(self) -> None:
        world, random, name = self._world, self._world.random, f"{RECURRING}{len(self._names)}"
        every_us, first_us = random.choice([150_000, 600_000, SECOND_US]), world.now_us() + 300_000
        first_us += -first_us % every_us
        last_us = first_us + 4 * every_us
        definition = pb.ScheduleDefinition(name=name, type="pay", payload=b"1")
        if every_us == SECOND_US and world.chance(0.5):
            definition.rrule = "FREQ=SECONDLY;COUNT=5"
        elif every_us == SECOND_US:
            definition.cron = "* * * * * *"
        else:
            definition.every.FromMicroseconds(every_us)
        definition.start_time.FromMicroseconds(first_us)
        definition.end_time.FromMicroseconds(last_us)
        definition.misfire = random.choice(pb.Misfire.values())
        definition.overlap = random.choice(pb.Overlap.values())
        definition.misfire_grace.FromMilliseconds(random.choice([200, 60_000]))
        definition.options.retry_delay.FromMilliseconds(100)
        put = pb.PutScheduleRequest(definition=definition, request_id=name)
        if isinstance(
            await self._clients.call_until_answered("PutSchedule", put, "Schedule"), InvalidArgument
        ):
            return  # Its last tick passed before the cluster could be reached.
        self._names.append(name)
        may_overlap = definition.overlap == pb.OVERLAP_ALLOW
        world.events.append(
            Declared(name, world.now_us(), Answer.OK, first_us, last_us, every_us, may_overlap)
        )
        await world.idle(0, 4 * every_us / SECOND_US)
        if world.chance(0.4):
            put.definition.payload, put.request_id = b"2", f"{name}-update"
            await self._call_or_raise("PutSchedule", put)
        elif world.chance(0.5):
            await self._call_or_raise(
                "PauseSchedule", pb.PauseScheduleRequest(name=name, request_id=name)
            )
            await world.idle(0, 0.5)
            resume = pb.ResumeScheduleRequest(name=name, request_id=name)
            await self._call_or_raise("ResumeSchedule", resume)
        if world.chance(0.5):
            await self._trigger(name)
        if world.chance(0.5):
            await self._backfill(name, first_us, first_us + every_us)

    async def _trigger(self, name: str) -> None:
        await self._call_or_raise(
            "TriggerSchedule", pb.TriggerScheduleRequest(name=name, request_id=name)
        )
        self._world.events.append(Requested(name, Answer.OK, RunCause.TRIGGER))

    async def _backfill(self, name: str, first_us: int, last_us: int) -> None:
        """Backfill ticks once they are past. Even clocks that agree may be a little behind."""
        world, request = self._world, pb.BackfillScheduleRequest(name=name, request_id=name)
        request.start_time.FromMicroseconds(first_us)
        request.end_time.FromMicroseconds(last_us)
        await asyncio.sleep((last_us - world.now_us()) / SECOND_US + 0.5)
        answer = await self._clients.call_until_answered("BackfillSchedule", request, "Schedule")
        if isinstance(answer, RaftschedError):
            await asyncio.sleep((last_us + AGREEMENT_US - world.now_us()) / SECOND_US + 0.5)
            await self._call_or_raise("BackfillSchedule", request)
        world.events.append(Requested(name, Answer.OK, RunCause.BACKFILL, first_us, last_us))

    async def _is_over(self, name: str) -> bool:
        schedule = (
            await self._call_or_raise("GetSchedule", pb.GetScheduleRequest(name=name))
        ).schedule
        is_busy = schedule.unfinished_count or schedule.HasField("backfill_time")
        return schedule.state == pb.SCHEDULE_STATE_FINISHED and not is_busy

    async def _call_or_raise(self, method: str, request: Message) -> Any:
        if isinstance(
            answer := await self._clients.call_until_answered(method, request, "Schedule"),
            RaftschedError,
        ):
            raise answer
        return answer
