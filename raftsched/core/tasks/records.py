"""A task as it is stored. Fields are stored by position: add new ones last, with defaults."""

import hashlib
from enum import IntEnum
from typing import Final

from msgspec import Raw, Struct, msgpack, structs

from raftsched.core.durable.records import Durable
from raftsched.core.tasks.spec import Handling, decode_spec
from raftsched.core.workflows.links import Ending, Links
from raftsched.storage import keys


class State(IntEnum):
    """The numbers are those of the public API."""

    WAITING = 1
    SCHEDULED = 2
    QUEUED = 3
    RUNNING = 4
    RETRYING = 5
    PAUSED = 6
    SUCCEEDED = 7
    FAILED = 8
    CANCELLED = 9
    EXPIRED = 10
    SKIPPED = 11


PENDING: Final = frozenset({State.SCHEDULED, State.RETRYING})
FINISHED: Final = frozenset(
    {State.SUCCEEDED, State.FAILED, State.CANCELLED, State.EXPIRED, State.SKIPPED}
)
# Tasks can stay in these states for good, so each has an index to list them by.
PARKED: Final = frozenset({State.WAITING, State.PAUSED, State.FAILED})


class Outcome(IntEnum):
    """The numbers are those of the public API."""

    RUNNING = 0
    SUCCEEDED = 1
    FAILED = 2
    FAILED_PERMANENTLY = 3
    TIMED_OUT = 4
    SNOOZED = 5
    RELEASED = 6
    LEASE_LOST = 7
    CANCELLED = 8
    SUSPENDED = 9  # Since format 2, like the next.
    RESTARTED = 10


class Attempt(Struct, array_like=True, omit_defaults=True, gc=False):
    """One execution of a task by a worker. `token` is its lease's fencing token."""

    token: int
    number: int
    generation: int
    worker: str
    started_us: int
    ended_us: int = 0
    outcome: Outcome = Outcome.RUNNING
    reported: bool = False  # The outcome came from the worker, which may send it again.
    error: str = ""
    log_bytes: int = 0


class Stopping(Struct, array_like=True, gc=False):
    """A cancelled attempt whose handler may still be running. It counts against its limits."""

    token: int
    spec: bytes  # The attempt's own, since a replacement may have changed the task's.
    segment: bytes  # of its worker's session, which lists the task
    counts_for_key: bool

    @property
    def session(self) -> bytes:
        return keys.index_of(self.segment)


class TaskRecord(Struct, array_like=True, omit_defaults=True, gc=False):
    """Everything that is stored about one task. Its tenant and id are in its storage key."""

    spec: bytes
    payload: bytes  # Empty if it is stored apart: see `payloads.py`.
    submitter: str
    request: int  # A digest of the id of the request that made it.
    created_us: int
    sent_due_us: int  # As in Submission, to tell a repeat from other content.
    first_due_us: int
    due_us: int
    state: State = State.SCHEDULED  # Never QUEUED: see `state_at`.
    version: int = 0
    # The segment that lists it. It is not updated when a timer fires; see `keys.moved`.
    segment: bytes = b""
    stored_bytes: int = 0  # Its size in its tenant's holdings. Zero until it is first stored.
    expires_us: int = 0
    generation: int = 1
    attempt: int = 0
    attempts: tuple[Attempt, ...] = ()
    finished_us: int = 0
    result: bytes = b""
    failures: int = 0
    lost_leases: int = 0
    error: str = ""
    deadline_segment: bytes = b""
    deadline_waived: bool = False
    successor: "TaskRecord | None" = None
    # If it is a schedule's run, that schedule's incarnation. `sent_due_us` is then its tick.
    incarnation: int = 0
    counts_for_key: bool = False  # It is counted among its key's running tasks.
    links: Links | None = None
    jitter_us: int = 0  # which `first_due_us` includes
    trace: bytes = b""  # an encoded TraceContext
    # Format 2 added the rest: see `encode_record`.
    kept_due_us: int = 0  # What `due_us` was before the first retry, snooze or replay.
    stopping: Stopping | None = None
    stopping_below: int = 0  # In a top-level parent: how many descendants are stopping.
    # A finished run that its schedule counts as unfinished, until its handlers have stopped.
    is_winding_down: bool = False
    apart_bytes: int = 0  # The size of its payload, if that is stored apart.
    # While no worker has been able to bind its payload: when one first said so.
    mismatch_since_us: int = 0
    mismatch_until_us: int = 0  # From then on, a mismatch counts as a failure.
    # With `max_delay`: when the first of the submissions that it stands for was made.
    waiting_since_us: int = 0
    durable: Durable | None = None  # if it has a journal or has been sent a signal
    tolerated: Ending = Ending.NONE  # Set if it is SKIPPED for a failure that its workflow expects.
    rank: bytes = b""  # In an ordered queue, when it was accepted; see `core/ordering`.
    # In a run: how many cancelled steps have unfinished shards or copies. In such a step: 1.
    unfinished_below: int = 0

    def state_at(self, now_us: int) -> State:
        """The state that users see. QUEUED follows from the time, since timers change no record."""
        if self.links is not None and self.state is State.WAITING and self.has_children:
            return State.RUNNING
        return State.QUEUED if self.state in PENDING and self.due_us <= now_us else self.state

    @property
    def payload_bytes(self) -> int:
        return self.apart_bytes or len(self.payload)

    @property
    def has_children(self) -> bool:
        return self.links is not None and self.links.family is not None

    @property
    def is_suspended(self) -> bool:
        return self.durable is not None and bool(self.durable.waits)

    @property
    def has_unfinished_children(self) -> bool:
        """Whether any of its steps, shards or copies has yet to end, at any depth."""
        family = self.links.family if self.links is not None else None
        return family is not None and family.endings.unfinished + self.unfinished_below > 0

    @property
    def may_release_others(self) -> bool:
        """Whether its end can make a dependent, a replacement, or the next run or task ready."""
        return bool(self.links is not None or self.incarnation or self.successor or self.rank)

    @property
    def session(self) -> bytes:
        """The key of the worker session that holds a running task."""
        return keys.index_of(self.segment)

    @property
    def scheduled_us(self) -> int:
        """The time that the task was scheduled for, which no retry, snooze or replay changes."""
        if self.kept_due_us:
            return self.kept_due_us
        # Format 1 did not store it, so for a task that was retried then, this is a best guess.
        has_gone_again = self.deadline_waived or any(
            each.generation == self.generation and each.outcome is not Outcome.RELEASED
            for each in self.attempts[:-1]
        )
        return self.first_due_us if has_gone_again else self.due_us

    @property
    def run_time_us(self) -> int:
        """The time that a workflow's run is for, which no jitter or retry changes."""
        return self.sent_due_us if self.incarnation else self.first_due_us

    def is_outside(self, queues: tuple[str, ...]) -> bool:
        """Whether a caller limited to these queues may not touch the task.

        Such a caller may touch no workflow's run, since a run spans queues.
        """
        return bool(queues) and (
            (spec := decode_spec(self.spec)).is_run or spec.queue not in queues
        )

    def holds(self, token: int) -> bool:
        """Whether the attempt with this fencing token is still running."""
        latest = self.attempts[-1] if self.attempts else None
        return latest is not None and latest.token == token and not latest.outcome

    def attempt_with(self, token: int) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.token == token), None)

    def why_ended(self, token: int) -> Outcome:
        """What to tell a worker that still holds a lease that is no longer live."""
        attempt = self.attempt_with(token)
        if attempt and attempt.outcome in (Outcome.CANCELLED, Outcome.TIMED_OUT):
            return attempt.outcome
        return Outcome.LEASE_LOST

    def is_kept_apart(self) -> bool:
        """Whether one more lost lease would make it a dead letter; see `Handling.ALONE`."""
        return decode_spec(self.spec).handling(self.lost_leases) is Handling.ALONE

    def misses_deadline(self, start_us: int) -> bool:
        return 0 < self.expires_us < start_us and not self.deadline_waived

    def idempotency_key(self, task_key: bytes) -> str:
        """A key that every attempt shares. Users store it, so the formula must never change."""
        assert not self.apart_bytes, "the key depends on the payload, so use `payloads.whole`"
        content = b"%b\0%d\0%d\0%b" % (task_key, self.generation, self.first_due_us, self.payload)
        return hashlib.blake2b(content, digest_size=16).hexdigest()


decode_record = msgpack.Decoder(TaskRecord).decode

_encode = msgpack.Encoder().encode
_FORMAT_1_HEADER = b"\xdc\x00\x1d"  # an array of 29 fields
_ADDED_DEFAULTS = b"".join(map(_encode, (0, None, 0, False, 0, 0, 0, 0, None, 0, b"", 0)))
_FORMAT_1_FIELDS = slice(len(_FORMAT_1_HEADER), -len(_ADDED_DEFAULTS))


def encode_record(record: TaskRecord) -> bytes:
    """A record that uses no field of format 2 gets the very bytes that format 1 gave it.

    Replicas on both releases must agree during an upgrade, and msgspec writes every field of an
    array. Cutting the bytes costs a seventh as much as encoding a shorter copy.
    """
    if record.successor is not None:
        record = structs.replace(record, successor=Raw(encode_record(record.successor)))
    if (
        record.kept_due_us
        or record.stopping
        or record.stopping_below
        or record.is_winding_down
        or record.apart_bytes
        or record.mismatch_since_us
        or record.mismatch_until_us
        or record.waiting_since_us
        or record.durable
        or record.tolerated
        or record.rank
        or record.unfinished_below
    ):
        return _encode(record)
    return _FORMAT_1_HEADER + _encode(record)[_FORMAT_1_FIELDS]
