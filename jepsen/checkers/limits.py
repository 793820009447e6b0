"""Checks that concurrency and rate limits hold across the cluster, and that no permit leaks."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from jepsen.checkers.index import Index, TaskEvents
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer, Limit
from raftsched.limits import SECOND_US

# A lease's timestamp is a median of clock readings, which network delay can make too early.
STAMP_ERROR_US = SECOND_US // 4
# A lease that was planned before a change of limit was answered may be stamped this much after it.
GRANT_US = SECOND_US // 2


class _Hold(NamedTuple):
    """A lease was certainly held from its handler's start until its accepted report was sent."""

    began_us: int
    ended_us: int
    leased_us: int  # No later than the time at which the lease was granted.
    task: str


def never_above_limit(index: Index) -> Finding:
    """No more leases are held at once than a limit that may have been in force allows."""
    finding = Finding()
    for scope, limits in index.limits.items():
        for held in _held_together(_tasks_under(index, scope)):
            # The lease that was granted last had to count all the others against the limit.
            granted_us = max(hold.leased_us for hold in held)
            allowed = [
                limit.max_running
                for limit in _maybe_in_force(index, limits, granted_us, held[-1].began_us)
            ]
            if allowed and all(allowed):
                finding.judged += 1
                if len(held) > max(allowed):
                    tasks = ", ".join(hold.task for hold in held)
                    finding.problems.append(f"{scope} allows {max(allowed)}, and ran {tasks}")
    return finding


def within_rate(index: Index) -> Finding:
    """In any span, no more leases are granted than the burst and the rate allow."""
    finding = Finding()
    # While a node is also down, a wrong clock can shift the leases' timestamps.
    unsure = [fault for fault in index.faults if "clock" in fault.kind]
    for scope, limits in index.limits.items():
        if not all(limit.per_s for limit in limits):
            continue
        per_us = max(limit.per_s for limit in limits) / SECOND_US
        allowed = max(limit.burst for limit in limits) + per_us * STAMP_ERROR_US
        tasks = _tasks_under(index, scope).values()
        excess, before_us = 0.0, 0
        for at_us, task in sorted((each.at_us, each.task) for t in tasks for each in t.leases):
            if any(f.began_us <= at_us <= f.ended_us + index.setup.recovery_us for f in unsure):
                continue
            finding.judged += 1
            excess, before_us = max(excess - (at_us - before_us) * per_us, 0) + 1, at_us
            if excess > allowed:
                finding.problems.append(f"{task} put {scope} {excess:.1f} starts ahead of its rate")
                break
    return finding


def no_permit_leaked(index: Index) -> Finding:
    """After healing, long tasks that are submitted together fill the limit."""
    finding = Finding()
    for probe in index.probes:
        finding.judged += 1
        tasks = {task: index.by_task[task] for task in probe.tasks}
        reached = max(map(len, _held_together(tasks)), default=0)
        if reached < len(tasks):
            finding.problems.append(f"{probe.scope} allows {len(tasks)}, and ran only {reached}")
    return finding


def _tasks_under(index: Index, scope: str) -> dict[str, TaskEvents]:
    return {task: events for task, events in index.by_task.items() if scope in events.scopes}


def _held_together(tasks: dict[str, TaskEvents]) -> Iterator[list[_Hold]]:
    """At each start of a handler, the leases that were held. The one that started is last."""
    holds = []
    for task, events in tasks.items():
        sent_us = {each.token: each.sent_us for each in events.receipts if each.accepted}
        stamps_us = {each.token: each.at_us - STAMP_ERROR_US for each in events.leases}
        holds += [
            _Hold(each.at_us, sent_us[each.token], stamps_us.get(each.token, 0), task)
            for each in events.starts
            if each.token in sent_us
        ]
    held: list[_Hold] = []
    for hold in sorted(holds):
        held = [*(each for each in held if each.ended_us > hold.began_us), hold]
        yield held


def _maybe_in_force(index: Index, limits: list[Limit], from_us: int, until_us: int) -> list[Limit]:
    """The limits that may have applied in this span; none until one has reached every node."""
    sure = [
        limit
        for limit in limits
        if limit.answer is Answer.OK and _known_everywhere_us(index, limit) + GRANT_US <= from_us
    ]
    latest = max(sure, key=attrgetter("began_us"), default=None)
    return [
        limit
        for limit in limits
        if latest is not None
        and limit.answer in (Answer.OK, Answer.UNKNOWN)
        and limit.began_us <= until_us
        and (limit.answer is Answer.UNKNOWN or limit.ended_us >= latest.began_us)
    ]


def _known_everywhere_us(index: Index, limit: Limit) -> int:
    """When every node must know of a limit. A node that was cut off learns only on recovery."""
    known_us = limit.ended_us
    for fault in index.faults:
        recovered_us = fault.ended_us + index.setup.recovery_us
        if fault.began_us <= known_us and recovered_us > limit.began_us:
            known_us = max(known_us, recovered_us)
    return known_us
