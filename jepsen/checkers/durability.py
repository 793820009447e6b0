"""Checks that the cluster holds the tasks that it was given, and no others."""

from jepsen.checkers.index import Index
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer
from raftsched.client.enums import State


def nothing_lost(index: Index) -> Finding:
    """A task that was acknowledged, read or started still exists, and ran if it is SUCCEEDED."""
    finding = Finding()
    for task, events in index.by_task.items():
        if not events.starts and not any(call.answer is Answer.OK for call in events.calls):
            continue
        finding.judged += 1
        if events.final is None:
            finding.doubts.append(f"{task} was not read at the end")
        elif events.state is None:
            finding.problems.append(f"{task} was acknowledged, and is gone")
        elif events.state is State.SUCCEEDED and not events.starts:
            finding.problems.append(f"{task} is SUCCEEDED, and never ran")
    return finding


def nothing_invented(index: Index) -> Finding:
    """A task runs or is stored only after a submission that may have taken effect."""
    finding = Finding()
    for task, events in index.by_task.items():
        if not events.starts and events.state is None:
            continue
        finding.judged += 1
        if not events.submissions:
            finding.problems.append(f"{task} exists, and no submission can have made it")
        elif events.starts and events.starts[0].at_us < min(c.began_us for c in events.submissions):
            finding.problems.append(f"{task} ran before it was submitted")
    return finding
