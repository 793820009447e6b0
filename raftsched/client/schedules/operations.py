"""Client calls that create, read and change schedules."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, Unpack

from raftsched import limits
from raftsched.client.enums import PutEffect
from raftsched.client.schedules.new_schedule import NewSchedule, ScheduleOptions, definition_of
from raftsched.client.schedules.records import (
    PutScheduleResult,
    Schedule,
    ScheduleRun,
    read_definition,
)
from raftsched.client.tasks.options import name_of, text_of
from raftsched.client.tasks.task_type import TaskType, TaskTypes
from raftsched.client.transport.decoding import DecodingNodes
from raftsched.client.transport.failover import Tries
from raftsched.client.transport.items import item_error
from raftsched.client.transport.paging import pages
from raftsched.client.transport.steps import Pages, Steps
from raftsched.client.values.codecs import Codec
from raftsched.client.values.times import TimeOrAge, set_time_or_age
from raftsched.client.workflows.records import PutWorkflowResult
from raftsched.errors import InvalidArgument, OutcomeUnknown, RaftschedError
from raftsched.ids import new_id
from raftsched.v1 import schedule_service_pb2 as pb
from raftsched.v1.app_service_pb2 import ReportReleaseRequest, ReportReleaseResponse

_SCHEDULES = "/raftsched.v1.ScheduleService/"

_Result = TypeVar("_Result", PutScheduleResult, PutWorkflowResult)
_Checked = pb.ScheduleDefinition | PutScheduleResult


class ScheduleOperations:
    _nodes: DecodingNodes
    _tenant: str
    task_types: TaskTypes

    def put_schedule(
        self,
        name: str,
        type: str | TaskType | None = None,
        payload: object = None,
        *,
        expected_version: int | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> Steps[Schedule]:
        """Create a schedule, or replace its whole definition, and return it.

        Give `cron`, `rrule`, `every` or `after_each`. Putting the same definition again changes
        nothing. With `workflow` in place of a type, each tick starts a run of that workflow whose
        parameters are `payload`.
        """
        request = pb.PutScheduleRequest(
            tenant=self._tenant,
            definition=definition_of(
                NewSchedule(name, type, payload, **options), self.task_types, self._nodes.codec
            ),
            request_id=new_id(),
            expected_version=expected_version or 0,
        )
        response = yield from self._nodes.write(_SCHEDULES + "PutSchedule", request)
        return Schedule.of(response.schedule)

    def put_schedules(
        self, schedules: Iterable[NewSchedule], *, dry_run: bool = False
    ) -> Steps[list[PutScheduleResult]]:
        """Create or replace many schedules, and return a result for each, in order.

        Each succeeds or fails by itself, so check every result's `error`.
        """
        results: list[PutScheduleResult] = []
        for batch in _batches(schedules, self.task_types, self._nodes.codec):
            valid = [each for each in batch if isinstance(each, pb.ScheduleDefinition)]
            answers = iter((yield from self._put_batch(valid, dry_run)))
            results += [
                each if isinstance(each, PutScheduleResult) else next(answers) for each in batch
            ]
        return results

    def get_schedule(self, name: str) -> Steps[Schedule]:
        """Return a schedule, or raise NotFound."""
        request = pb.GetScheduleRequest(tenant=self._tenant, name=name_of(name, "name"))
        response = yield from self._nodes.read(_SCHEDULES + "GetSchedule", request)
        return Schedule.of(response.schedule)

    def schedules(self, *, prefix: str | None = None, source: str | None = None) -> Pages[Schedule]:
        """Iterate over the tenant's schedules in the order of their names."""
        request = pb.ListSchedulesRequest(
            tenant=self._tenant,
            name_prefix=name_of(prefix, "prefix") if prefix else "",
            source=text_of(source or "", "source"),
            page_size=limits.MAX_PAGE_SIZE,
        )
        method = _SCHEDULES + "ListSchedules"
        return pages(self._nodes, method, request, lambda page: map(Schedule.of, page.schedules))

    def schedule_runs(
        self, name: str, *, since: TimeOrAge | None = None, newest_first: bool = False
    ) -> Pages[ScheduleRun]:
        """Iterate over a schedule's runs and skipped ticks, by default oldest first."""
        request = pb.ListScheduleRunsRequest(
            tenant=self._tenant, name=name_of(name, "name"), page_size=limits.MAX_PAGE_SIZE
        )
        request.newest_first = newest_first
        if since is not None:
            set_time_or_age(request.since, request.since_age, since, "since")
        method = _SCHEDULES + "ListScheduleRuns"
        return pages(self._nodes, method, request, lambda page: map(ScheduleRun.of, page.runs))

    def pause_schedule(
        self, name: str, *, expected_version: int | None = None, reason: str | None = None
    ) -> Steps[Schedule]:
        """Skip the schedule's ticks until it is resumed. Queued and running runs continue."""
        request = pb.PauseScheduleRequest(
            expected_version=expected_version or 0, reason=text_of(reason or "", "reason")
        )
        return Schedule.of((yield from self._act("PauseSchedule", request, name)).schedule)

    def resume_schedule(self, name: str, *, expected_version: int | None = None) -> Steps[Schedule]:
        """Resume a paused schedule from its next tick."""
        request = pb.ResumeScheduleRequest(expected_version=expected_version or 0)
        return Schedule.of((yield from self._act("ResumeSchedule", request, name)).schedule)

    def delete_schedule(self, name: str, *, expected_version: int | None = None) -> Steps[None]:
        """Delete a schedule. Runs that are queued or running go on, and its history stays."""
        request = pb.DeleteScheduleRequest(expected_version=expected_version or 0)
        yield from self._act("DeleteSchedule", request, name)

    def trigger_schedule(self, name: str) -> Steps[str]:
        """Start one extra run of the schedule now, and return its task's id."""
        response = yield from self._act("TriggerSchedule", pb.TriggerScheduleRequest(), name)
        return str(response.task_id)

    def backfill_schedule(
        self, name: str, start: TimeOrAge, end: TimeOrAge | None = None
    ) -> Steps[int]:
        """Run every tick from `start` to `end`, by default now, and return how many there are."""
        request = pb.BackfillScheduleRequest()
        set_time_or_age(request.start_time, request.start_age, start, "start")
        if end is not None:
            set_time_or_age(request.end_time, request.end_age, end, "end")
        return int((yield from self._act("BackfillSchedule", request, name)).tick_count)

    def stop_backfill(self, name: str) -> Steps[Schedule]:
        """End a backfill, and skip those of its runs that are waiting their turn."""
        response = yield from self._act("StopBackfill", pb.StopBackfillRequest(), name)
        return Schedule.of(response.schedule)

    def _report_release(self, request: ReportReleaseRequest) -> Steps[ReportReleaseResponse]:
        """Report a worker's release. This is for `worker/declarations.py`, not for users."""
        request.tenant = self._tenant
        return self._nodes.write("/raftsched.v1.AppService/ReportRelease", request)

    def _act(self, method: str, request: Any, name: str) -> Steps[Any]:
        request.tenant, request.name = self._tenant, name_of(name, "name")
        request.request_id = new_id()
        return self._nodes.write(_SCHEDULES + method, request)

    def _put_batch(
        self, definitions: list[pb.ScheduleDefinition], dry_run: bool
    ) -> Steps[list[PutScheduleResult]]:
        """Put one batch, and retry while any item has a retryable error.

        The whole request is sent again, because a partition recognises a repeat only if it gets the
        same items.
        """
        if not definitions:
            return []
        request = pb.PutSchedulesRequest(
            tenant=self._tenant, definitions=definitions, request_id=new_id(), dry_run=dry_run
        )
        send, tries = self._nodes.read if dry_run else self._nodes.write, Tries(self._nodes)
        results: list[PutScheduleResult] = []
        while True:
            response = yield from send(_SCHEDULES + "PutSchedules", request, tries)
            latest = list(map(_result, definitions, response.results))
            results = list(map(better_of, results or latest, latest))
            is_settled = not any(each.error and each.error.retryable for each in results)
            if is_settled or not (yield from tries.prepare_next()):
                return results


def _batches(
    schedules: Iterable[NewSchedule], known: TaskTypes, codec: Codec | None
) -> Iterator[list[_Checked]]:
    batch: list[_Checked] = []
    size = 0
    for schedule in schedules:
        try:
            batch.append(definition := definition_of(schedule, known, codec))
            size += definition.ByteSize()
        except InvalidArgument as error:
            batch.append(PutScheduleResult(str(getattr(schedule, "name", "")), error=error))
        if len(batch) == limits.MAX_BATCH_SCHEDULES or size >= limits.MIB:
            yield batch
            batch, size = [], 0
    yield batch


def _result(sent: pb.ScheduleDefinition, result: pb.PutScheduleResult) -> PutScheduleResult:
    error = item_error(result.error) if result.HasField("error") else None
    if not result.effect:
        return PutScheduleResult(sent.name, error=error)
    effect = list(PutEffect)[result.effect - 1]
    if not result.HasField("definition"):
        return PutScheduleResult(sent.name, effect)
    result.definition.payload = sent.payload
    definition = read_definition(result.definition)
    return PutScheduleResult(sent.name, effect, error=error, definition=definition)


def better_of(earlier: _Result, later: _Result) -> _Result:
    """Pick which of two results for one item to keep after a retry.

    A retryable failure replaces neither an earlier definite answer nor an unknown outcome.
    """
    error: RaftschedError | None = earlier.error
    is_informative = error is None or not error.retryable or isinstance(error, OutcomeUnknown)
    return earlier if is_informative and later.error and later.error.retryable else later
