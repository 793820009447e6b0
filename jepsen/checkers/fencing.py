"""Checks leases: one accepted result, growing fencing tokens, and no repeat without a cause."""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate, pairwise

from jepsen.checkers.index import Index, TaskEvents
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer, Receipt, Verb
from raftsched.client.enums import Outcome, State

SETBACKS = {
    Outcome.FAILED,
    Outcome.TIMED_OUT,
    Outcome.SNOOZED,
    Outcome.RELEASED,
    Outcome.LEASE_LOST,
}
# With these outcomes, a worker only confirms that it has let go of a revoked lease.
_SURRENDERS = {Outcome.CANCELLED, Outcome.LEASE_LOST}


def one_result(index: Index) -> Finding:
    """One lease at most succeeds, and the task keeps what that lease's handler returned."""
    finding = Finding()
    for task, events in index.by_task.items():
        accepted = [r for r in events.receipts if r.accepted and r.outcome is Outcome.SUCCEEDED]
        recorded = {each.token for each in events.attempts if each.outcome is Outcome.SUCCEEDED}
        winners = recorded | {receipt.token for receipt in accepted}
        if not winners and events.state is not State.SUCCEEDED:
            continue
        finding.judged += 1
        if len(winners) != 1:
            finding.problems.append(f"{task} has results under the tokens {sorted(winners)}")
        elif winners.isdisjoint(start.token for start in events.starts):
            finding.problems.append(f"{task} has a result from a lease that never started")
        elif events.final is None:
            continue
        elif events.state is not State.SUCCEEDED or not recorded:
            finding.problems.append(f"{task} had a result accepted, and ended as {events.state}")
        elif any(receipt.result != events.final.result for receipt in accepted):
            finding.problems.append(f"{task} holds another result than the one that was accepted")
    return finding


def tokens_grow(index: Index) -> Finding:
    """Among tasks with one root, no token is given twice and a later lease has a higher one."""
    finding = Finding()
    by_root: dict[str, list[tuple[str, TaskEvents]]] = defaultdict(list)
    for task, events in index.by_task.items():
        if events.starts or events.attempts:
            by_root[task.partition("~")[0]].append((task, events))
        tokens = [attempt.token for attempt in events.attempts]
        finding.judged += len(tokens[1:])
        if any(earlier >= later for earlier, later in pairwise(tokens)):
            finding.problems.append(f"{task} was leased under the tokens {tokens}, in that order")
        for start in events.starts:
            if start.token not in tokens and events.would_record(start.token):
                finding.problems.append(f"{task} ran under token {start.token}, which is forgotten")
    for family in by_root.values():
        if len(family) > 1:
            _compare_family(family, finding)
    return finding


def _compare_family(family: list[tuple[str, TaskEvents]], finding: Finding) -> None:
    starts = sorted((start.at_us, start.token) for _, events in family for start in events.starts)
    highest = list(accumulate((token for _, token in starts), max))
    owners: dict[int, str] = {}
    for task, events in family:
        tokens = {each.token for each in events.starts} | {each.token for each in events.attempts}
        for token in sorted(tokens):
            if owners.setdefault(token, task) != task:
                finding.problems.append(f"{task} and {owners[token]} both had token {token}")
        submitted_us = min((call.began_us for call in events.submissions), default=0)
        if before := bisect_left(starts, (submitted_us, 0)):
            finding.judged += 1
            if min(tokens) < highest[before - 1]:
                finding.problems.append(
                    f"{task} got token {min(tokens)} after {highest[before - 1]} was in use"
                )


def stale_refused(index: Index) -> Finding:
    """A report on a lease that had ended is refused, and a refused report changes nothing."""
    finding = Finding()
    for task, events in index.by_task.items():
        outcomes = {attempt.token: attempt.outcome for attempt in events.attempts}
        for receipt in events.receipts:
            if receipt.outcome in _SURRENDERS:
                continue
            recorded = outcomes.get(receipt.token, receipt.outcome)
            if receipt.is_mismatch and recorded is Outcome.RELEASED:
                recorded = receipt.outcome
            if recorded is not receipt.outcome or _was_superseded(events, receipt):
                finding.judged += 1
                if receipt.accepted:
                    finding.problems.append(f"{task}: stale token {receipt.token} was accepted")
            elif not receipt.accepted and outcomes.get(receipt.token) is Outcome.SUCCEEDED:
                finding.problems.append(f"{task}: token {receipt.token} was refused, yet counted")
    return finding


def _was_superseded(events: TaskEvents, receipt: Receipt) -> bool:
    """Whether a later lease had started, or a cancel been answered, before the report was sent."""
    sent_us = min(each.sent_us for each in events.receipts if each.token == receipt.token)
    return any(s.token > receipt.token and s.at_us < sent_us for s in events.starts) or any(
        call.verb is Verb.CANCEL and call.answer is Answer.OK and call.ended_us < sent_us
        for call in events.calls
    )


def at_most_once(index: Index) -> Finding:
    """A task that was submitted with at_most_once never starts twice."""
    finding = Finding()
    for task, events in index.by_task.items():
        if events.starts and any(call.at_most_once for call in events.submissions):
            finding.judged += 1
            if len(events.starts) > 1:
                finding.problems.append(f"{task} started {len(events.starts)} times")
    return finding


def repeats_have_cause(index: Index) -> Finding:
    """A task runs again only after a failure or a lost lease, and only a fault loses a lease."""
    finding = Finding()
    for task, events in index.by_task.items():
        finding.judged += bool(events.starts)
        if len({start.token for start in events.starts}) < len(events.starts):
            finding.problems.append(f"{task} started twice under one lease")
        for attempt in events.attempts[:-1]:
            if attempt.outcome not in SETBACKS:
                finding.problems.append(f"{task} was leased again after {attempt.outcome}")
        for attempt in events.attempts:
            is_lost = attempt.outcome is Outcome.LEASE_LOST and not events.is_neglected
            if is_lost and index.is_calm(*_span_of_lease(events, attempt.token)):
                finding.problems.append(f"{task} lost lease {attempt.token} with no fault about")
    return finding


def _span_of_lease(events: TaskEvents, token: int) -> tuple[int, int]:
    """Two true times between which the lease was certainly both granted and ended."""
    assert events.final is not None
    from_us = min((call.began_us for call in events.submissions), default=0)
    later = (start.at_us for start in events.starts if start.token > token)
    return from_us, min(later, default=events.final.at_us)
