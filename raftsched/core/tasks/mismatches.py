"""Tasks whose payload does not fit the handler of the worker that got them.

While two releases of an app overlap, a worker of the other release may be able to run such a task.
So for a while it is offered again and again, and spends no attempt.
"""

from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.commands import Report
from raftsched.core.tasks.records import Outcome, TaskRecord
from raftsched.limits import SECOND_US

# The pause between two offers is a quarter of the time waited so far, within these bounds.
_SHORTEST_PAUSE_US = SECOND_US
_LONGEST_PAUSE_US = 30 * SECOND_US


def apply_report(txn: Transaction, record: TaskRecord, report: Report) -> None:
    """If the report is of a mismatch and the task may still wait, release it and put it off."""
    if txn.format_version < 2 or report.outcome is Outcome.RELEASED:
        return
    if not report.mismatch_wait_us:  # The handler ran, so a later mismatch begins a new wait.
        record.mismatch_since_us = record.mismatch_until_us = 0
        return
    if not record.mismatch_since_us:
        record.mismatch_since_us = txn.now_us
        record.mismatch_until_us = txn.now_us + report.mismatch_wait_us
    if txn.now_us >= record.mismatch_until_us:
        return
    waited_us = txn.now_us - record.mismatch_since_us
    pause_us = min(max(waited_us // 4, _SHORTEST_PAUSE_US), _LONGEST_PAUSE_US)
    lifecycle.keep_scheduled_time(txn, record)
    record.due_us = min(txn.now_us + pause_us, record.mismatch_until_us)
    record.error = report.error
    record.attempts[-1].outcome = Outcome.RELEASED
