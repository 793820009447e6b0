"""Client calls that send a durable function signals, and read its journal and its mailbox."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from raftsched import limits
from raftsched.client.enums import EntryKind, EntryStatus, State, wire_name
from raftsched.client.tasks.options import Id, id_of, id_text, text_of
from raftsched.client.tasks.records import ENTRY_KINDS, STATES, value_of
from raftsched.client.transport.decoding import DecodingNodes
from raftsched.client.transport.failover import Tries
from raftsched.client.transport.steps import Pages, Steps
from raftsched.client.values import codecs, payloads
from raftsched.client.values.times import instant_of, optional_instant
from raftsched.errors import InvalidArgument
from raftsched.ids import new_id
from raftsched.v1 import journal_service_pb2 as pb

_JOURNALS = "/raftsched.v1.JournalService/"
_STATUSES = {pb.EntryStatus.Value(wire_name(status)): status for status in EntryStatus}


@dataclass(frozen=True, slots=True)
class JournalEntry:
    """One step, sleep, receive, child or join of a durable function."""

    position: int
    kind: EntryKind
    name: str
    count: int
    """How many entries of this kind and name the function had reached before."""
    status: EntryStatus
    start_time: datetime
    end_time: datetime | None
    wake_time: datetime | None
    """When the sleep ends, the receive times out, or the step is tried again."""
    failed_tries: int
    error: str | None
    child_id: str | None
    child_state: State | None
    """The state that the child ended in."""
    child_count: int | None
    """How many children the join is for."""
    raw_result: bytes = field(repr=False)

    @classmethod
    def of(cls, entry: pb.JournalEntry) -> Self:
        return cls(
            position=entry.position,
            kind=ENTRY_KINDS[entry.kind],
            name=entry.name,
            count=entry.count,
            status=_STATUSES[entry.status],
            start_time=instant_of(entry.start_time),
            end_time=optional_instant(entry, "end_time"),
            wake_time=optional_instant(entry, "wake_time"),
            failed_tries=entry.failed_tries,
            error=entry.error or None,
            child_id=entry.child_id or None,
            child_state=STATES.get(entry.child_state),
            child_count=entry.child_count or None,
            raw_result=entry.result,
        )

    @property
    def label(self) -> str:
        """What `retry` takes as `from_step`: the name, or `NAME#2` for the second of that name."""
        return f"{self.name}#{self.count + 1}" if self.count else self.name

    @property
    def result(self) -> Any:
        """The step's or the child's result, or the signal's payload. None if there is none."""
        return value_of(self.raw_result, "journal")


@dataclass(frozen=True, slots=True)
class WaitingSignal:
    """A signal that a task has been sent and has not received."""

    name: str
    send_time: datetime


class JournalOperations:
    _nodes: DecodingNodes
    _tenant: str

    def signal(
        self, id: Id, name: str, payload: object = None, *, signal_id: Id | None = None
    ) -> Steps[None]:
        """Send a task a signal, which waits in its mailbox until `ctx.receive(name)` takes it.

        `payload` is any value that JSON can hold. For 30 days, another signal to this task with
        the same name and `signal_id` changes nothing. Raises FailedPrecondition if the task has
        finished or its mailbox is full.
        """
        request = pb.SignalTaskRequest(
            tenant=self._tenant,
            id=id_of(id),
            name=entry_name(name, "name"),
            payload=self._signal_payload(payload),
            request_id=new_id(),
        )
        if signal_id is not None:
            request.signal_id = entry_name(id_text(signal_id, "signal_id"), "signal_id")
        tries = Tries(self._nodes).prefer_leader(self._tenant, request.id)
        yield from self._nodes.write(_JOURNALS + "SignalTask", request, tries)

    def journal(self, id: Id) -> Pages[JournalEntry]:
        """Iterate over what a durable function has recorded, oldest first."""
        request = pb.ReadJournalRequest(tenant=self._tenant, id=id_of(id))

        def fetch() -> Steps[Iterable[JournalEntry]]:
            page = yield from self._read_journal(request)
            request.from_position = page.next_position
            return map(JournalEntry.of, page.entries)

        yield fetch()
        while request.from_position:
            yield fetch()

    def waiting_signals(self, id: Id) -> Steps[list[WaitingSignal]]:
        """Return the signals that a task has not received, oldest first."""
        request = pb.ReadJournalRequest(tenant=self._tenant, id=id_of(id), page_size=1)
        page = yield from self._read_journal(request)
        return [WaitingSignal(each.name, instant_of(each.send_time)) for each in page.signals]

    def _read_journal(self, request: pb.ReadJournalRequest) -> Steps[pb.ReadJournalResponse]:
        tries = Tries(self._nodes).prefer_leader(self._tenant, request.id)
        return self._nodes.read(_JOURNALS + "ReadJournal", request, tries)

    def _signal_payload(self, payload: object) -> bytes:
        try:
            data = payloads.encode(payload)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidArgument(f"the payload cannot be written as JSON: {error}") from None
        if self._nodes.codec is not None and payload is not None:
            data = codecs.encode(self._nodes.codec, data)
        if len(data) > limits.MAX_PAYLOAD_BYTES:
            raise InvalidArgument(
                f"payload must be at most {limits.MAX_PAYLOAD_BYTES} bytes; got {len(data)}"
            )
        return data


def entry_name(value: object, field: str) -> str:
    """An empty name is refused here, because the cluster would take it for none."""
    if not (text := text_of(value, field)):
        raise InvalidArgument(f"{field} must not be empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{field} must be valid Unicode; got {text!r}") from None
    return text
