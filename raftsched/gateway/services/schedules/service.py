"""ScheduleService's calls. A schedule lives in the partition that its name hashes to."""

import asyncio
from collections.abc import Awaitable, Sequence

from raftsched import ids, limits
from raftsched.core.api import (
    ChangeResult,
    ChangeSchedule,
    ClusterMap,
    GetSchedule,
    ListRuns,
    ListSchedules,
    PutEffect,
    PutSchedules,
    Refusal,
    ScheduleAction,
    SchedulePage,
    ScheduleToPut,
    decode_definition,
)
from raftsched.errors import InvalidArgument, NotFound, OutcomeUnknown, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.routing.listing import merged_page
from raftsched.gateway.routing.scatter import positions_by_partition, scatter
from raftsched.gateway.routing.whole import ask_all, ask_whole, by_one_map
from raftsched.gateway.services import quotas
from raftsched.gateway.services.schedules import views as schedule_views
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.v1 import schedule_service_pb2 as pb

_ChangeRequest = (
    pb.PauseScheduleRequest
    | pb.ResumeScheduleRequest
    | pb.DeleteScheduleRequest
    | pb.TriggerScheduleRequest
    | pb.BackfillScheduleRequest
    | pb.StopBackfillRequest
)

# Parsing and planning a new rule takes far longer than a task does. So the gateway yields after
# this many schedules, and each counts as this many extra bytes of a command.
_PARSE_STEP = 50
_PLAN_BYTES = 2 * limits.KIB
# A new recurrence rule can take many times as long again.
_RRULE_PLAN_BYTES = 32 * limits.KIB


class ScheduleService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def put_schedule(
        self, request: pb.PutScheduleRequest, call: Call
    ) -> pb.PutScheduleResponse:
        tenant = fields.tenant(request.tenant)
        wanted = self._parse(tenant, request.definition)
        wanted.expected_version = request.expected_version
        [answer] = await self._put(tenant, request.request_id, [wanted], call)
        if isinstance(answer, Refusal):
            raise answer.error()
        schedule = await self._get_after_write(tenant, wanted.name, call)
        return pb.PutScheduleResponse(schedule=schedule, effect=pb.PutEffect.ValueType(answer))

    async def put_schedules(
        self, request: pb.PutSchedulesRequest, call: Call
    ) -> pb.PutSchedulesResponse:
        fields.batch(request.definitions, "definitions", limits.MAX_BATCH_SCHEDULES)
        tenant, response = fields.tenant(request.tenant), pb.PutSchedulesResponse()
        valid: dict[str, tuple[ScheduleToPut, pb.PutScheduleResult]] = {}
        for number, given in enumerate(request.definitions, 1):
            result = response.results.add()
            try:
                if given.name in valid:
                    raise InvalidArgument(f"name {given.name!r} is given twice")
                valid[given.name] = self._parse(tenant, given), result
            except InvalidArgument as error:
                result.MergeFrom(pb.PutScheduleResult(error=views.error(Refusal.of(error))))
            if number % _PARSE_STEP == 0 or given.rrule:
                await asyncio.sleep(0)
        schedules = [wanted for wanted, _ in valid.values()]
        answers = await self._put(tenant, request.request_id, schedules, call, request.dry_run)
        for (wanted, result), answer in zip(valid.values(), answers, strict=True):
            if isinstance(answer, Refusal):
                result.MergeFrom(pb.PutScheduleResult(error=views.error(answer)))
                continue
            result.effect = pb.PutEffect.ValueType(answer)
            if request.dry_run:
                result.definition.CopyFrom(
                    schedule_views.definition(wanted.name, wanted.definition)
                )
        if request.dry_run:
            new = [one for one in response.results if one.effect == pb.PUT_EFFECT_CREATED]
            verdicts = await quotas.check_quota(
                self._node, tenant, "schedules", [1] * len(new), call
            )
            for result, refusal in zip(new, verdicts, strict=True):
                result.MergeFrom(pb.PutScheduleResult(error=views.error(refusal)))
        return response

    async def get_schedule(
        self, request: pb.GetScheduleRequest, call: Call
    ) -> pb.GetScheduleResponse:
        tenant, name = fields.tenant(request.tenant), fields.name(request.name, "name")
        node, deadline = self._node, call.deadline()
        # Only a page has room for the last run. A name comes first among those it begins.
        query = ListSchedules(tenant, 1, name_prefix=name)

        def ask(by: ClusterMap) -> Awaitable[SchedulePage]:
            partition = by.partition_of_slot[ids.slot_of(tenant, name)]
            return ask_whole(node, by, partition, query, deadline)

        page = await by_one_map(node, ask, deadline)
        if (record := dict(page.schedules).get(name)) is None:
            raise NotFound(f"there is no schedule {name!r}")
        return pb.GetScheduleResponse(schedule=schedule_views.listed_schedule(name, record, page))

    async def list_schedules(
        self, request: pb.ListSchedulesRequest, call: Call
    ) -> pb.ListSchedulesResponse:
        query = ListSchedules(
            fields.tenant(request.tenant),
            fields.page_size(request.page_size),
            fields.page_start(request.page_token),
            fields.text(request.name_prefix, "name_prefix", limits.MAX_NAME_BYTES),
            fields.text(request.source, "source", limits.MAX_ID_BYTES),
        )
        pages = await ask_all(self._node, query, call.deadline())
        found = [
            ([(name, (record, page)) for name, record in page.schedules], page.examined_through)
            for page in pages
        ]
        listed, token = merged_page(
            found, query.limit, lambda name, each: schedule_views.listed_schedule(name, *each)
        )
        return pb.ListSchedulesResponse(schedules=listed, next_page_token=token)

    async def list_schedule_runs(
        self, request: pb.ListScheduleRunsRequest, call: Call
    ) -> pb.ListScheduleRunsResponse:
        query = ListRuns(
            fields.tenant(request.tenant),
            fields.name(request.name, "name"),
            fields.page_size(request.page_size),
            fields.page_start(request.page_token),
            fields.time_or_age_us(request, "since", "since_age", self._node.env.clock.wall_us()),
            request.newest_first,
        )
        router = self._node.router
        partition = router.partition_of(query.tenant, query.name)
        page = await router.ask(partition, query, call.deadline())
        return pb.ListScheduleRunsResponse(
            runs=[schedule_views.run(query.name, *pair) for pair in page.runs],
            next_page_token=fields.page_token(page.examined_through),
        )

    async def pause_schedule(
        self, request: pb.PauseScheduleRequest, call: Call
    ) -> pb.PauseScheduleResponse:
        return pb.PauseScheduleResponse(
            schedule=await self._change_and_get(ScheduleAction.PAUSE, request, call)
        )

    async def resume_schedule(
        self, request: pb.ResumeScheduleRequest, call: Call
    ) -> pb.ResumeScheduleResponse:
        return pb.ResumeScheduleResponse(
            schedule=await self._change_and_get(ScheduleAction.RESUME, request, call)
        )

    async def delete_schedule(
        self, request: pb.DeleteScheduleRequest, call: Call
    ) -> pb.DeleteScheduleResponse:
        await self._change(ScheduleAction.DELETE, request, call)
        return pb.DeleteScheduleResponse()

    async def trigger_schedule(
        self, request: pb.TriggerScheduleRequest, call: Call
    ) -> pb.TriggerScheduleResponse:
        done = await self._change(ScheduleAction.TRIGGER, request, call)
        return pb.TriggerScheduleResponse(task_id=done.task_id)

    async def backfill_schedule(
        self, request: pb.BackfillScheduleRequest, call: Call
    ) -> pb.BackfillScheduleResponse:
        now_us = self._node.env.clock.wall_us()
        if not (start_us := fields.time_or_age_us(request, "start_time", "start_age", now_us)):
            raise InvalidArgument("start_time is required, or else start_age")
        end_us = fields.time_or_age_us(request, "end_time", "end_age", now_us)
        done = await self._change(ScheduleAction.BACKFILL, request, call, start_us, end_us)
        return pb.BackfillScheduleResponse(tick_count=done.ticks)

    async def stop_backfill(
        self, request: pb.StopBackfillRequest, call: Call
    ) -> pb.StopBackfillResponse:
        schedule = await self._change_and_get(ScheduleAction.STOP_BACKFILL, request, call)
        return pb.StopBackfillResponse(schedule=schedule)

    def _parse(self, tenant: str, given: pb.ScheduleDefinition) -> ScheduleToPut:
        return schedule_views.parse_schedule(tenant, given, self._node.peers.formats.in_use)

    async def _put(
        self,
        tenant: str,
        given_id: str,
        schedules: list[ScheduleToPut],
        call: Call,
        dry_run: bool = False,
    ) -> list[PutEffect | Refusal]:
        node, deadline = self._node, call.deadline()
        request_id = request_id_for(node, given_id)

        async def send(partition: int, chunk: list[ScheduleToPut]) -> Sequence[PutEffect | Refusal]:
            command = PutSchedules(tenant, request_id, chunk, dry_run)
            answers = await node.router.ask(partition, command, deadline)
            assert answers is not None, "the leader plans until a plan holds"
            return answers

        def size_of(wanted: ScheduleToPut) -> int:
            is_rrule = decode_definition(wanted.definition).calendar.rrule is not None
            plan_bytes = _RRULE_PLAN_BYTES if is_rrule else _PLAN_BYTES
            return len(wanted.payload) + len(wanted.definition) + plan_bytes

        positions = positions_by_partition(node, tenant, [wanted.name for wanted in schedules])
        return await scatter(schedules, positions, size_of, send)

    async def _change(
        self, action: ScheduleAction, request: _ChangeRequest, call: Call, *range_us: int
    ) -> ChangeResult:
        tenant, name = fields.tenant(request.tenant), fields.name(request.name, "name")
        router = self._node.router
        request_id = request_id_for(self._node, request.request_id)
        command = ChangeSchedule(tenant, request_id, action, name, request.expected_version)
        command.start_us, command.end_us = range_us or (0, 0)
        if isinstance(request, pb.PauseScheduleRequest):
            command.reason = fields.text(request.reason, "reason", limits.MAX_ID_BYTES)
        answer = await router.ask(router.partition_of(tenant, name), command, call.deadline())
        if isinstance(answer, Refusal):
            raise answer.error()
        assert answer is not None, "the leader plans until a plan holds"
        return answer

    async def _change_and_get(
        self, action: ScheduleAction, request: _ChangeRequest, call: Call
    ) -> pb.Schedule:
        await self._change(action, request, call)
        return await self._get_after_write(fields.tenant(request.tenant), request.name, call)

    async def _get_after_write(self, tenant: str, name: str, call: Call) -> pb.Schedule:
        try:
            return await self._get(tenant, name, call)
        except NotFound:
            raise NotFound(f"schedule {name!r} was written, and has since been deleted") from None
        except Unavailable as error:
            raise OutcomeUnknown(f"the schedule was written, then {error.message}") from error

    async def _get(self, tenant: str, name: str, call: Call) -> pb.Schedule:
        router = self._node.router
        partition = router.partition_of(tenant, name)
        record = await router.ask(partition, GetSchedule(tenant, name), call.deadline())
        if record is None:
            raise NotFound(f"there is no schedule {name!r}")
        return schedule_views.schedule(name, record)
