"""One partition with a durable function's worker and gateway played by hand."""

from msgspec import structs

from jepsen.simulator.audit import audit
from raftsched.core.durable.commands import (
    ORIGIN_DIGITS,
    ConfirmChild,
    JoinChildren,
    JournalWrite,
    MakeChildren,
    Receive,
    ReservedChild,
    SendSignal,
    Sleep,
    StartChild,
    StepTry,
    WriteJournal,
    Written,
)
from raftsched.core.durable.positions import Positions
from raftsched.core.durable.queries import ReadJournal
from raftsched.core.machine.segments import first_segments, read_heads, read_segments
from raftsched.core.tasks.commands import OutboxRow, Submission
from raftsched.core.tasks.records import Outcome
from raftsched.core.tasks.spec import Spec
from raftsched.core.workflows.commands import Advance, Deliver, Delivered
from raftsched.core.workflows.records import decode_message
from raftsched.storage import keys
from tests.core.rig import TENANT, Partition, apply_entry, entry_of, plan_grant


def child(id="", payload=b"", **options):
    """The start of a child. Without an id it gets one under the root `t`."""
    task = Submission(id or "t~~" + "0" * ORIGIN_DIGITS, 0, payload, 0)
    return StartChild(Spec(TENANT, "child", **options).encode(), task, bool(id))


class Functions(Partition):
    """Audits all that is stored after every entry, unless `is_audited` is turned off."""

    def __init__(self):
        super().__init__()
        self.tokens = {}
        self.is_audited = True

    def apply(self, *commands):
        self.now_us += 1000
        answers = apply_entry(self.store, entry_of(self.now_us, commands))
        if self.is_audited:
            self.audit()
        return answers

    def audit(self):
        assert list(audit(dict(self.store.freeze()))) == []

    def begin(self, id="t", **fields):
        self.submit(id, **fields)
        assert id in self.lease_all()

    def lease_all(self):
        """The ids of the tasks that were ready."""
        [[leased]] = self.apply(plan_grant(self.store, self.now_us // 1000, 100_000))
        tokens = {keys.id_of(key): record.attempts[-1].token for key, record in leased}
        self.tokens |= tokens
        return list(tokens)

    def end(self, outcome=Outcome.SUCCEEDED, id="t", **fields):
        assert self.report(self.tokens[id], outcome, id, **fields)

    def write_all(self, named_actions, id="t", token=0, is_cancelled=False, known=None):
        writes = [
            JournalWrite(id, token or self.tokens[id], name, count, action, is_cancelled, known)
            for name, count, action in named_actions
        ]
        [answers] = self.apply(WriteJournal(TENANT, writes))
        return [each.entry if isinstance(each, Written) else each for each in answers]

    def write(self, name, action, count=0, **options):
        return self.write_all([(name, count, action)], **options)[0]

    def step(self, name, result=b"", count=0, id="t", token=0, **fields):
        return self.write(name, StepTry(0, result, **fields), count, id=id, token=token)

    def fail(self, name, **fields):
        return self.step(name, **{"failed_tries": 1, "error": "no", **fields})

    def sleep(self, duration_us, count=0, **options):
        return self.write("sleep", Sleep(-duration_us), count, **options)

    def receive(self, name, timeout_us=None, count=0, **options):
        return self.write(name, Receive(timeout_us), count, **options)

    def join(self, children, count=0, **options):
        joined = Positions.of([each.position for each in children])
        return self.write("join", JoinChildren(joined), count, **options)

    def make(self, entry, start, parent_id="t", queues=()):
        row = OutboxRow(entry.child.origin, "", 0)
        task = structs.replace(start.task, id=entry.child.id, outbox_row=row)
        reserved = ReservedChild(parent_id, entry.position, structs.replace(start, task=task))
        return self.apply(MakeChildren(TENANT, [reserved], queues))[0][0]

    def start(self, start=None, count=0, id="t"):
        start = start or child()
        entry = self.write("child", start, count, id=id)
        if getattr(entry, "child", None) and entry.status.name == "PENDING":
            return self.write("child", ConfirmChild(self.make(entry, start, id)), count, id=id)
        return entry

    def suspend(self, *entries, id="t"):
        self.end(Outcome.SUSPENDED, id, waits_for=tuple(each.position for each in entries))

    def signal(self, name, payload=b"", id="t", request_id="", signal_id=""):
        """The reason for a refusal, or an empty text."""
        request_id = request_id or self._new_request()
        [refusal] = self.apply(SendSignal(TENANT, id, name, payload, request_id, signal_id))
        return refusal.reason if refusal else ""

    def entries(self, id="t"):
        return ReadJournal(TENANT, id, 0, 0, 100_000).answer(self.store, self.now_us).entries

    def journal(self, id="t"):
        return [f"{entry.name} {entry.status.name}" for entry in self.entries(id)]

    def run_jobs(self):
        """Returns how many log entries they took."""
        count = 0
        while pending := first_segments(self.store, keys.PENDING_WORK, None, 250):
            self.apply(Advance(pending))
            count += 1
        return count

    def deliver(self, times=1):
        while heads := list(read_heads(self.store, keys.OUTBOX)):
            segments = dict(read_segments(self.store, heads[0][0]))
            messages = [decode_message(m) for each in segments.values() for m in each.members]
            self.apply(*[Deliver(messages)] * times)
            self.apply(Delivered(list(segments)))

    def rows_beside_tasks(self):
        return [key for key, _ in self.store.freeze() if key[:1] in (keys.BESIDE_TASKS, keys.ASKS)]
