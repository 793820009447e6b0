"""Checks that tasks start when they are due: never early, and late only during faults."""

from collections.abc import Iterator

from jepsen.checkers.index import Index, TaskEvents
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer, Call, Start, Verb
from raftsched.client.enums import Outcome


def never_early(index: Index) -> Finding:
    """No start comes before the time that clients asked for, or the time the worker was told."""
    finding = Finding()
    for task, events in index.by_task.items():
        for start in events.starts:
            finding.judged += 1
            asked_us = min((call.due_us for call in _maybe_in_force(events, start)), default=0)
            if (early_us := max(asked_us, start.due_us) - start.at_us) > 0:
                finding.problems.append(f"{task} started {early_us / 1000:.3f} ms early")
    return finding


def on_time(index: Index) -> Finding:
    """Outside faults and the recovery from them, no ready task waits beyond the lateness bound."""
    finding, worst_us = Finding(), 0
    for task, ready_us, started_us in waits(index):
        calm_us = index.longest_calm_us(ready_us, started_us)
        if calm_us or index.is_calm(ready_us, started_us):
            finding.judged += 1
            worst_us = max(worst_us, calm_us)
        if calm_us > index.setup.lateness_us:
            finding.problems.append(f"{task} waited {calm_us / 1000:.0f} ms with no fault about")
    if finding.judged:
        finding.notes.append(f"the longest wait outside faults was {worst_us / 1000:.0f} ms")
    return finding


def waits(index: Index) -> Iterator[tuple[str, int, int]]:
    """Each task, when it was ready and when it started.

    A start after a lost lease is left out, since no client knows when that task became ready.
    So is a task under a limit or in an ordered queue, which are there to make it wait.
    """
    for task, events in index.by_task.items():
        if events.is_neglected or events.scopes or events.position is not None:
            continue
        for start in events.starts:
            earlier = [each for each in events.attempts if each.token < start.token]
            if earlier and earlier[-1].outcome not in (Outcome.FAILED, Outcome.SNOOZED):
                continue
            writes = _maybe_in_force(events, start)
            asked_us = max((call.due_us for call in writes), default=start.due_us)
            ready_us = max(
                # A worker that is told too late a time must not hide a late first start.
                [start.due_us if earlier else min(start.due_us, asked_us)]
                + [call.ended_us for call in writes]
                + [each.at_us for each in events.starts if each.token < start.token]
            )
            yield task, min(ready_us, start.at_us), start.at_us


def _maybe_in_force(events: TaskEvents, start: Start) -> list[Call]:
    """The calls that may have been the last to set the due time before this start's lease."""
    moves = [
        call
        for call in events.calls
        if call.verb is Verb.RESCHEDULE and call.answer in (Answer.OK, Answer.UNKNOWN)
    ]
    # A reschedule whose answer shows only older leases came before this one.
    known_us = [call.began_us for call in moves if call.seen and call.seen.token < start.token]
    if known_us:
        latest_us = max(known_us)
        calls = [c for c in moves if c.answer is Answer.UNKNOWN or c.ended_us >= latest_us]
    else:
        makers = [call for call in events.submissions if call.answer is Answer.OK and call.created]
        calls = (makers or events.submissions) + moves
    return [call for call in calls if call.began_us <= start.at_us]
