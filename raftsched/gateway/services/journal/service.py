"""JournalService's calls. Each goes to the leader of the partition that owns the task's id."""

from collections.abc import Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from raftsched import ids, limits
from raftsched.core.api import (
    NO_ROOM,
    Ending,
    Entry,
    JournalWrite,
    ReadJournal,
    Refusal,
    SendSignal,
    State,
    Written,
)
from raftsched.errors import FailedPrecondition, InvalidArgument, PermissionDenied
from raftsched.gateway import fields
from raftsched.gateway.auth.rules import RULES
from raftsched.gateway.call import Call
from raftsched.gateway.dispatch.served_tenants import ServedTenants
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.routing.scatter import gather_or_cancel
from raftsched.gateway.services.journal.parsing import WriteParser, entry_name
from raftsched.gateway.services.journal.writing import JournalWriter
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.v1 import journal_service_pb2 as pb
from raftsched.v1 import task_pb2

_CHILD_STATES = {each: State[each.name] for each in Ending if each.name in State.__members__}
_CHILD_STATES[Ending.UNNEEDED] = State.SKIPPED


class JournalService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def write_journal(
        self, request: pb.WriteJournalRequest, call: Call
    ) -> pb.WriteJournalResponse:
        node, deadline = self._node, call.deadline()
        served = ServedTenants.parse(request.tenant, request.tenants)
        fields.batch(request.writes, "writes")
        await node.settings_loaded(deadline)
        answers: dict[int, Written | Refusal] = {}

        async def write(tenant: str, indexes: Sequence[int]) -> None:
            parser = WriteParser(node, call.access, tenant)
            valid: dict[int, JournalWrite] = {}
            for index in indexes:
                try:
                    valid[index] = parser.parse(request.writes[index])
                except (InvalidArgument, PermissionDenied, FailedPrecondition) as error:
                    answers[index] = Refusal.of(error)
            writer = JournalWriter(node, tenant, call.access.queues, deadline)
            answers.update(zip(valid, await writer.write([*valid.values()]), strict=True))

        by_tenant = served.positions_by_tenant(request.writes)
        await gather_or_cancel([write(*own) for own in by_tenant.items()])
        response = _results([answers[index] for index in range(len(answers))])
        if isinstance(answers.get(0), Written):
            first = request.writes[0]
            partition = node.router.partition_of(served.tenant_of(first.tenant), first.task_id)
            response.forwarded = node.topology.leader_of(partition) != node.topology.me
        return response

    async def read_journal(
        self, request: pb.ReadJournalRequest, call: Call
    ) -> pb.ReadJournalResponse:
        like = "JournalService/WriteJournal" if request.fencing_token else "TaskService/GetTask"
        how = "with" if request.fencing_token else "without"
        RULES[like].check_caller(call.access, f"ReadJournal {how} a fencing token")
        tenant, router = fields.tenant(request.tenant), self._node.router
        ids.check_id(request.id)
        most = limits.MAX_JOURNAL_PAGE_SIZE
        size = min(fields.number(request.page_size, "page_size", 0, 2**31) or most, most)
        query = ReadJournal(
            tenant,
            request.id,
            request.fencing_token,
            request.from_position,
            size,
            call.access.queues,
        )
        page = await router.ask(router.partition_of(tenant, request.id), query, call.deadline())
        if isinstance(page, Refusal):
            raise page.error()
        response = pb.ReadJournalResponse(next_position=page.next_position)
        for entry in page.entries:
            _describe(entry, response.entries.add())
        for signal in page.signals:
            response.signals.add(name=signal.name, send_time=views.timestamp(signal.arrived_us))
        return response

    async def signal_task(self, request: pb.SignalTaskRequest, call: Call) -> pb.SignalTaskResponse:
        tenant, router = fields.tenant(request.tenant), self._node.router
        ids.check_id(request.id)
        if (size := len(request.payload)) > limits.MAX_PAYLOAD_BYTES:
            raise InvalidArgument(
                f"payload must be at most {limits.MAX_PAYLOAD_BYTES} bytes; got {size}"
            )
        command = SendSignal(
            tenant,
            request.id,
            entry_name(request.name, is_required=True),
            request.payload,
            request_id_for(self._node, request.request_id),
            fields.text(request.signal_id, "signal_id", limits.MAX_ID_BYTES),
            call.access.queues,
        )
        partition = router.partition_of(tenant, request.id)
        if refusal := await router.ask(partition, command, call.deadline()):
            raise refusal.error()
        return pb.SignalTaskResponse()


def _results(answers: list[Written | Refusal]) -> pb.WriteJournalResponse:
    """An entry that does not fit in the answer is recorded even so, and a repeat fetches it."""
    response, room, errors = pb.WriteJournalResponse(), limits.ANSWER_BUDGET_BYTES, []
    for answer in answers:
        if isinstance(answer, Refusal) or room <= 0:
            error = views.error(answer if isinstance(answer, Refusal) else NO_ROOM)
            errors.append(response.results.add(error=error).error)
        else:
            result = response.results.add(result_as_written=answer.is_result_as_written)
            if answer.entry.position:
                _describe(answer.entry, result.entry)
            room -= result.ByteSize()
    if errors:
        views.trim_errors(response, errors)
    return response


def _describe(entry: Entry, view: pb.JournalEntry) -> None:
    """Fills in a message in place, since a replay converts thousands."""
    view.kind = task_pb2.EntryKind.ValueType(entry.kind)
    view.status = pb.EntryStatus.ValueType(entry.status)
    view.name, view.count, view.position = entry.name, entry.count, entry.position
    view.result, view.fencing_token = entry.result, entry.token
    _set_time(view.start_time, entry.started_us)
    if entry.ended_us:
        _set_time(view.end_time, entry.ended_us)
    if entry.wake_us:
        _set_time(view.wake_time, entry.wake_us)
    if entry.error or entry.failed_tries:
        view.error, view.error_details = entry.error, entry.error_details
        view.failed_tries = entry.failed_tries
    if entry.child is not None:
        view.child_id, view.refusal_reason = entry.child.id, entry.child.refusal_reason
        view.child_state = task_pb2.State.ValueType(_CHILD_STATES.get(entry.child.ending, 0))
    if entry.joined is not None:
        view.child_count = len(entry.joined)


def _set_time(view: Timestamp, time_us: int) -> None:
    view.seconds, view.nanos = time_us // limits.SECOND_US, time_us % limits.SECOND_US * 1000
