"""Checks workflows and dependent tasks: none starts too soon, is stranded or is released twice."""

from collections.abc import Iterator

from jepsen.checkers.fencing import SETBACKS
from jepsen.checkers.index import Index, TaskEvents
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer, Planned
from raftsched.client.enums import Outcome, State, StepFailure, StepRule


def parents_first(index: Index) -> Finding:
    """A task starts only after its dependencies have reported for the last time."""
    finding = Finding()
    for task, plan in index.planned.items():
        starts_us = [s.at_us for _, events in _workers_tasks(index, task) for s in events.starts]
        for dependency in plan.depends_on if starts_us else ():
            finding.judged += 1
            must_succeed = plan.rule is StepRule.ALL_SUCCEEDED and not _is_allowed(
                index, dependency
            )
            if not _had_ended(index, dependency, min(starts_us), must_succeed):
                finding.problems.append(f"{task} started before {dependency} had let it")
    return finding


def none_stranded(index: Index) -> Finding:
    """Every acknowledged task of a graph exists, and ended as its rule and children require."""
    finding = Finding()
    for task, plan in index.planned.items():
        events, run = index.members.get(task), index.members.get(task.partition("~")[0])
        if events is None or events.state is None:
            if plan.answer is Answer.OK or (run is not None and run.state is not None):
                finding.problems.append(f"{task} was acknowledged, or its run exists, and is gone")
            continue
        finding.judged += 1
        if plan.answer not in (Answer.OK, Answer.UNKNOWN):
            finding.problems.append(f"{task} was refused, and exists")
        elif not events.state.finished:
            finding.problems.append(f"{task} is still {events.state}")
        elif events.state is State.FAILED and plan.failure is not StepFailure.FATAL:
            finding.problems.append(
                f"{task} is a dead letter, though its failure is {plan.failure}"
            )
        elif (
            was_released := events.state is not State.SKIPPED or _is_tolerated(index, task)
        ) != _is_met(index, plan):
            finding.problems.append(f"{task} is {events.state}, against its rule {plan.rule}")
        elif was_released:
            finding.problems += _against_children(index, plan, events)
    return finding


def released_once(index: Index) -> Finding:
    """A task is leased again only after an unsuccessful attempt or a client's retry."""
    finding = Finding()
    for task, events in index.members.items():
        root = index.planned.get(task.partition("~")[0])
        causes = SETBACKS | ({Outcome.FAILED_PERMANENTLY} if root and root.may_retry else set())
        finding.judged += bool(events.starts)
        for attempt in events.attempts[:-1]:
            if attempt.outcome not in causes:
                finding.problems.append(f"{task} was leased again after {attempt.outcome}")
        tokens, recorded = [s.token for s in events.starts], {a.token for a in events.attempts}
        if len(set(tokens)) < len(tokens):
            finding.problems.append(f"{task} started twice under one lease")
        if any(token not in recorded and events.would_record(token) for token in tokens):
            finding.problems.append(f"{task} ran under a lease that is forgotten")
    return finding


def _workers_tasks(index: Index, task: str) -> Iterator[tuple[str, TaskEvents]]:
    """The task itself or, if it is a parent, those of its descendants that workers run."""
    if children := index.children.get(task):
        for child in children:
            yield from _workers_tasks(index, child)
    elif task in index.members:
        yield task, index.members[task]


def _had_ended(index: Index, task: str, by_us: int, must_succeed: bool) -> bool:
    tasks = [events for _, events in _workers_tasks(index, task)]
    if any(r.accepted and r.sent_us > by_us for events in tasks for r in events.receipts):
        return False
    if index.planned[task].broadcast:  # A broadcast does not wait for a copy whose worker has left.
        tasks = [events for events in tasks if events.state is not State.SKIPPED]
    return not must_succeed or (bool(tasks) and all(_had_won(each, by_us) for each in tasks))


def _had_won(events: TaskEvents, by_us: int) -> bool:
    winners = {each.token for each in events.attempts if each.outcome is Outcome.SUCCEEDED}
    return any(start.token in winners and start.at_us <= by_us for start in events.starts)


def _is_met(index: Index, plan: Planned) -> bool:
    if plan.rule is StepRule.ANY_FAILED:
        return any(_went_wrong(index, each) for each in plan.depends_on)
    return plan.rule is StepRule.ALL_DONE or all(
        _state_of(index, each) is State.SUCCEEDED or _is_allowed(index, each)
        for each in plan.depends_on
    )


def _is_tolerated(index: Index, task: str) -> bool:
    """Whether a step or a shard ran and failed, and its workflow handles or allows that."""
    plan = index.planned.get(task) or index.planned.get(task.rpartition("~")[0])
    if plan is None or plan.failure is StepFailure.FATAL:
        return False
    if _state_of(index, task) is not State.SKIPPED:
        return False
    if children := index.children.get(task):
        return any(_is_tolerated(index, child) for child in children)
    # A copy whose worker left may have had a setback too, so the attempts alone cannot tell.
    final = index.members[task].final
    return bool(index.members[task].attempts) and final is not None and final.failure_tolerated


def _is_allowed(index: Index, task: str) -> bool:
    return _is_tolerated(index, task) and index.planned[task].failure is StepFailure.ALLOWED


def _fails_run(index: Index, task: str) -> bool:
    if (state := _state_of(index, task)) is not State.SKIPPED:
        return state is not State.SUCCEEDED
    plan = None if _is_tolerated(index, task) else index.planned.get(task)
    return plan is not None and any(_fails_run(index, each) for each in plan.depends_on)


def _went_wrong(index: Index, task: str) -> bool:
    if (state := _state_of(index, task)) is not State.SKIPPED:
        return state is not State.SUCCEEDED
    if _is_tolerated(index, task):
        return True
    plan = index.planned.get(task)
    return plan is not None and any(
        _went_wrong(index, each) and not _is_allowed(index, each) for each in plan.depends_on
    )


def _against_children(index: Index, plan: Planned, events: TaskEvents) -> Iterator[str]:
    task, children = plan.task, index.children.get(plan.task, [])
    states = [_state_of(index, child) for child in children]
    is_run = any(child in index.planned for child in children)  # Shards are not planned.
    counts = _fails_run if is_run else _went_wrong
    if not (plan.children or plan.broadcast):
        if events.state is State.SUCCEEDED and not events.starts:
            yield f"{task} is SUCCEEDED, and never ran"
    elif not children or len(children) != (plan.children or len(children)):
        yield f"{task} has {len(children)} children, not {plan.children or 'at least one'}"
    elif not all(state is not None and state.finished for state in states):
        yield f"{task} is {events.state} before its children have finished"
    elif (events.state is State.SUCCEEDED) == any(counts(index, each) for each in children):
        yield f"{task} is {events.state}, and its children are {', '.join(map(str, states))}"


def _state_of(index: Index, task: str) -> State | None:
    return index.members[task].state if task in index.members else None
