"""Planted bugs in schedules, graphs, limits, order, repeated submissions, indexes and backups."""

from typing import Any

from jepsen.simulator.planted.bug import Patch, bug
from raftsched.core.backup import blocks
from raftsched.core.finding import timelines
from raftsched.core.limits.permits.accounting import PermitAccounting
from raftsched.core.limits.token_bucket import TokenBucket
from raftsched.core.ordering import places
from raftsched.core.ordering.edits import OrderEdits
from raftsched.core.schedules import cursors
from raftsched.core.tasks import outbox_rows, submit
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.core.workflows import joins
from raftsched.node.leader.limits import permit_borrower


@bug("one_per_tick", "schedules")
def skips_not_recorded(patch: Patch) -> None:
    """Skipped ticks are not recorded."""
    patch(cursors, "record_skip", lambda txn, key, schedule, skip: None)


@bug("parents_first", "graphs")
def last_dependency_not_awaited(patch: Patch) -> None:
    """A task does not wait for the last of its dependencies."""
    verdict_on = joins.verdict_on

    def one_short(join: Any) -> joins.Verdict:
        verdict = verdict_on(join)
        is_last = verdict is joins.Verdict.WAIT and join.endings.unfinished == 1
        return joins.Verdict.RELEASE if is_last else verdict

    patch(joins, "verdict_on", one_short)


@bug("never_above_limit", "limits")
def running_not_reported(patch: Patch) -> None:
    """A partition returns the permits of tasks that still run."""
    patch(permit_borrower, "read_running", lambda store, tenant: [])


@bug("within_rate", "limits")
def bucket_always_full(patch: Patch) -> None:
    """A rate's bucket refills at once."""
    patch(TokenBucket, "refill", lambda self, *call, **options: setattr(self, "missing", 0))


@bug("no_permit_leaked", "limits")
def one_permit_never_returned(patch: Patch) -> None:
    """A permit is never returned."""
    free = PermitAccounting._free

    def less_one(self: PermitAccounting, scopes: Any) -> Any:
        rooms = free(self, scopes).items()
        return {scope: room - (self._limits_on(scope).max_running > 2) for scope, room in rooms}

    patch(PermitAccounting, "_free", less_one)


@bug("in_order", "order")
def retry_goes_to_the_back(patch: Patch) -> None:
    """In an ordered queue, a retry goes behind the later tasks of its key."""
    note = OrderEdits.note

    def note_with_a_new_rank(self: OrderEdits, key: bytes, record: TaskRecord, spec: Any) -> Any:
        if record.rank and record.state is State.RUNNING:
            note(self, key, record, spec)
            record.rank = self._rank_for(TaskRecord(b"", b"", "", 0, 0, 0, 0, 0), spec)
        return note(self, key, record, spec)

    patch(OrderEdits, "note", note_with_a_new_rank)


@bug("in_order", "order")
def dead_letter_holds_nothing(patch: Patch) -> None:
    """A dead letter does not hold its key."""
    needs_place = places._needs_place

    def unless_dead(txn: Any, record: TaskRecord, *rest: Any) -> bool:
        return record.state is not State.FAILED and needs_place(txn, record, *rest)

    patch(places, "_needs_place", unless_dead)


@bug("one_at_a_time", "order")
def every_task_is_a_head(patch: Patch) -> None:
    """The tasks of an ordered key run together."""
    file: Any = places._file
    patch(places, "_file", lambda *call: file(*call[:-1], may_go=True))


@bug("is still SCHEDULED", "repeats")
def debounce_has_no_longest_wait(patch: Patch) -> None:
    """A debounced task ignores `max_delay`."""
    patch(submit, "_bound_delay", lambda *call: None)


@bug("generations of", "repeats")
def singleton_forgets_its_answer(patch: Patch) -> None:
    """A repeated call starts a singleton again."""
    patch(submit, "recent_requests", _Forgetful(vars(submit)["recent_requests"]))


class _Forgetful:
    def __init__(self, recent_requests: Any) -> None:
        self.recall, self.remember = recent_requests.recall, recent_requests.remember

    def remember_answer(self, *call: object) -> None:
        pass


@bug("had one twice", "repeats")
def outbox_row_applied_twice(patch: Patch) -> None:
    """An outbox row that is relayed again is applied again."""
    patch(outbox_rows, "remember", lambda *call: None)


@bug("the indexes for finding tasks lack")
def index_loses_a_neighbour(patch: Patch) -> None:
    """Taking a task out of the index by time takes another with it."""
    row_of = timelines.row_of
    patch(timelines, "row_of", lambda kept: row_of(list(kept)[1:]))


@bug("restores_complete", "restore")
def backup_drops_rows(patch: Patch) -> None:
    """A backup leaves out the tasks of one root."""
    take = blocks.take
    patch(blocks, "take", lambda items: take(each for each in items if b"plaina~~" not in each[0]))
