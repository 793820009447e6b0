"""Checks that the tasks of a key in an ordered queue run one at a time, first come first."""

from collections.abc import Iterator
from itertools import combinations, pairwise

from jepsen.checkers.index import Index, TaskEvents
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer


def in_order(index: Index) -> Finding:
    """In an ordered queue, no task is leased once a later task of its key has been."""
    finding = Finding()
    for tasks in index.ordered.values():
        # A key's fencing tokens show the order of its leases, whatever the clocks say.
        tokens = {task: _tokens_of(index.by_task[task]) for task in tasks}
        for first, second in combinations(filter(tokens.get, tasks), 2):
            if _was_accepted_before(index.by_task[first], index.by_task[second]):
                finding.judged += 1
                if max(tokens[first]) > min(tokens[second]):
                    finding.problems.append(f"{second} overtook {first}")
    return finding


def one_at_a_time(index: Index) -> Finding:
    """In an ordered queue, no two tasks of a key hold leases at once."""
    finding = Finding()
    for tasks in index.ordered.values():
        spans = sorted((*span, task) for task in tasks for span in _spans(index.by_task[task]))
        for (_, ended_us, first), (began_us, _, second) in pairwise(spans):
            finding.judged += 1
            if began_us < ended_us:
                finding.problems.append(f"{second} started while {first} was running")
    return finding


def _tokens_of(events: TaskEvents) -> list[int]:
    return [each.token for each in events.starts] + [each.token for each in events.attempts]


def _was_accepted_before(first: TaskEvents, second: TaskEvents) -> bool:
    """Whether the first was acknowledged before the second was sent, or in the same call.

    A submission that got no answer may take effect at any later time.
    """
    sent_us = min((call.began_us for call in second.submissions), default=0)
    return any(
        call.answer is Answer.OK and (call.ended_us <= sent_us or call.began_us == sent_us)
        for call in first.submissions
    )


def _spans(events: TaskEvents) -> Iterator[tuple[int, int]]:
    """A lease was certainly held from its handler's start until its accepted report was sent."""
    sent_us = {each.token: each.sent_us for each in events.receipts if each.accepted}
    return ((each.at_us, sent_us[each.token]) for each in events.starts if each.token in sent_us)
