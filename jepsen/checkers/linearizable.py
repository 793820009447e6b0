"""Each task's calls have one order that agrees with real time and with a model of a task.

The search is Wing and Gong's, remembering where it has been. The model is not deterministic:
between two calls workers may lease and end a task, though not before it is due.
"""

import sys
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from jepsen.checkers.index import Index, TaskEvents
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer, Seen, Verb
from raftsched.client.enums import State

MAX_SEARCHED = 200_000
_NEVER_US = sys.maxsize
_PENDING = State.SCHEDULED
# The model treats these states as one, since they differ only by the time and by earlier attempts.
_SAME_AS = {State.QUEUED: _PENDING, State.RETRYING: _PENDING}
_AFTER_A_LEASE = (_PENDING, State.SUCCEEDED, State.FAILED)


class _Model(NamedTuple):
    """What the search knows of a task at one point in an order."""

    state: State | None = None  # None if there is no such task.
    due_us: int | None = None  # None if it could be any time.
    least_version: int = 0
    least_token: int = 0
    is_token_exact: bool = True


class _Act(Enum):
    CREATE = auto()
    CANCEL = auto()
    MOVE = auto()
    READ = auto()
    FIND_NOTHING = auto()
    FIND_SOMETHING = auto()
    FAIL_TO_CANCEL = auto()
    FAIL_TO_MOVE = auto()


class _Step(NamedTuple):
    act: _Act
    began_us: int
    ended_us: int  # A step that never ends need not happen.
    due_us: int = 0
    seen: Seen | None = None
    after: int = 0  # A bit mask of the steps that must come first.


_WRITES = {Verb.SUBMIT: _Act.CREATE, Verb.CANCEL: _Act.CANCEL, Verb.RESCHEDULE: _Act.MOVE}
_REFUSALS = {Verb.CANCEL: _Act.FAIL_TO_CANCEL, Verb.RESCHEDULE: _Act.FAIL_TO_MOVE}


def linearizable(index: Index) -> Finding:
    """Submit, cancel, reschedule and get each take effect at one instant within the call."""
    finding = Finding()
    for task, events in index.by_task.items():
        steps = _steps_of(events)
        if sum(step.ended_us != _NEVER_US for step in steps) < 2:
            continue
        finding.judged += 1
        match _has_order(steps, index.setup.lead_us):
            case False:
                finding.problems.append(f"{task}: no order explains {_summary(events)}")
            case None:
                finding.doubts.append(f"{task} has too many concurrent calls to search")
    return finding


def _steps_of(events: TaskEvents) -> list[_Step]:
    steps: list[_Step] = []
    for call in events.calls:
        span, write, after = (call.began_us, call.ended_us), _WRITES.get(call.verb), 0
        is_submit = call.verb is Verb.SUBMIT
        # A submission's first try may make the task, and its second find it cancelled.
        may_write = call.answer is Answer.UNKNOWN or (is_submit and call.answer is Answer.REFUSED)
        if write and may_write:
            steps.append(_Step(write, call.began_us, _NEVER_US, call.due_us))
        if call.answer is Answer.NOT_FOUND:
            steps.append(_Step(_Act.FIND_NOTHING, *span))
        elif call.answer is Answer.REFUSED:
            steps.append(_Step(_REFUSALS.get(call.verb, _Act.FIND_SOMETHING), *span))
        elif call.answer is Answer.OK and write:
            after = 1 << len(steps)
            act = _Act.FIND_SOMETHING if is_submit and not call.created else write
            steps.append(_Step(act, *span, call.due_us))
        # The answer to a repeated write shows the task as it is by then.
        if call.seen is not None:
            steps.append(_Step(_Act.READ, *span, seen=call.seen, after=after))
    if final := events.final:
        act = _Act.READ if final.seen else _Act.FIND_NOTHING
        began_us = min(final.at_us, max((call.ended_us + 1 for call in events.calls), default=0))
        steps.append(_Step(act, began_us, final.at_us, seen=final.seen))
    return steps


def _has_order(steps: list[_Step], lead_us: int) -> bool | None:
    stack = [(0, _Model())]
    searched = set(stack)
    while stack:
        done, model = stack.pop()
        left = [(1 << place, step) for place, step in enumerate(steps) if not done >> place & 1]
        horizon_us = min((step.ended_us for _, step in left), default=_NEVER_US)
        if horizon_us == _NEVER_US:
            return True
        if len(searched) > MAX_SEARCHED:
            return None
        drifted = list(_drifts(model, horizon_us + lead_us))
        for bit, step in left:
            if step.began_us > horizon_us or step.after & ~done:
                continue
            for before in drifted:
                after = _apply(step, before)
                if after is not None and (reached := (done | bit, after)) not in searched:
                    searched.add(reached)
                    stack.append(reached)
    return False


def _drifts(model: _Model, leasable_until_us: int) -> Iterator[_Model]:
    """The states that workers may have taken the task to since the last step."""
    yield model
    state, due_us, version, token, is_exact = model
    if state is State.RUNNING:
        for ended in _AFTER_A_LEASE:
            yield _Model(ended, None, version + 1, token, is_exact)
    if state is State.RUNNING or (state is _PENDING and (due_us or 0) <= leasable_until_us):
        for later in (State.RUNNING, *_AFTER_A_LEASE):
            yield _Model(later, None, version + 1, token + 1, False)


def _apply(step: _Step, model: _Model) -> _Model | None:
    """The task after the step, or None if the step cannot happen to this task."""
    state, due_us, version, token, is_exact = model
    if state is None:
        if step.act is _Act.CREATE:
            return _Model(_PENDING, step.due_us, 1)
        return model if step.act is _Act.FIND_NOTHING else None
    match step.act:
        case _Act.READ if (seen := step.seen) is not None:
            fits = (
                _SAME_AS.get(seen.state, seen.state) is state
                and due_us in (None, seen.due_us)
                and seen.version >= version
                and (seen.token == token if is_exact else seen.token >= token)
            )
            return _Model(state, seen.due_us, seen.version, seen.token) if fits else None
        case _Act.CANCEL if state in (_PENDING, State.RUNNING):
            return _Model(State.CANCELLED, due_us, version + 1, token, is_exact)
        case _Act.CANCEL if state is State.CANCELLED:
            return model
        case _Act.MOVE if state is _PENDING:
            return _Model(_PENDING, step.due_us, version + 1, token, is_exact)
        case _Act.FAIL_TO_CANCEL if state in (State.SUCCEEDED, State.FAILED):
            return model
        case _Act.FAIL_TO_MOVE if state is not _PENDING:
            return model
        case _Act.FIND_SOMETHING:
            return model
    return None


def _summary(events: TaskEvents) -> str:
    calls = sorted(events.calls, key=lambda call: call.began_us)
    told = [
        f"{call.verb} {call.answer}"
        + (f" ({call.seen.state} v{call.seen.version})" if call.seen else "")
        for call in calls
    ]
    return ", ".join([*told, f"finally {events.state or 'absent'}"] if events.final else told)
