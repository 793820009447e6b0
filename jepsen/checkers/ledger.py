"""Checks that payments, posted with the idempotency key and the fencing token, add up exactly."""

from jepsen.checkers.index import Index
from jepsen.checkers.verdict import Finding
from raftsched.client.enums import State


def ledger_exact(index: Index) -> Finding:
    """Each payment that succeeded is posted once, last by the lease whose result was accepted."""
    finding, expected = Finding(), 0
    for task, events in index.by_task.items():
        amount = max((call.amount for call in events.submissions), default=0)
        has_succeeded = events.state is State.SUCCEEDED
        if not events.postings and not (amount and has_succeeded):
            continue
        finding.judged += 1
        # A task that was cancelled or ran out of attempts may have posted before that.
        expected += amount
        posted = [posting.amount for posting in events.postings]
        if posted != [amount]:
            finding.problems.append(f"{task} should post {amount} once, and posted {posted}")
        elif has_succeeded and [events.postings[0].token] != [
            a.token for a in events.attempts[-1:]
        ]:
            finding.problems.append(f"{task} was last posted by a lease that did not win")
    if index.balance is None:
        finding.doubts.append("the balance was not read")
    elif index.balance.amount != expected:
        finding.problems.append(f"the balance is {index.balance.amount}, not {expected}")
    return finding
