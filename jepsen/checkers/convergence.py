"""Checks that, once the faults are healed, all tasks finish and all replicas agree."""

from jepsen.checkers.index import Index
from jepsen.checkers.verdict import Finding


def all_finish(index: Index) -> Finding:
    """Every task has finished by the final read, unless it is not due yet."""
    finding = Finding()
    for task, events in index.by_task.items():
        if events.final is None:
            if events.submissions:
                finding.doubts.append(f"{task} was not read at the end")
        elif seen := events.final.seen:
            finding.judged += 1
            is_asked_for = any(call.due_us == seen.due_us for call in events.calls)
            if not seen.state.finished and not (is_asked_for and seen.due_us > events.final.at_us):
                finding.problems.append(f"{task} is still {seen.state}")
    return finding


def replicas_agree(index: Index) -> Finding:
    """Every replica of each group answers, and with the same digest of its state."""
    finding = Finding()
    for group in index.digests:
        finding.judged += bool(group.digests)
        if silent := sorted(node for node, digest in group.digests.items() if not digest):
            finding.problems.append(f"group {group.group} has no digest from {', '.join(silent)}")
        if len(set(group.digests.values()) - {""}) > 1:
            finding.problems.append(
                f"group {group.group} differs at index {group.index}: {group.digests}"
            )
    return finding
