"""Checks that splits leave every slot, and so every task, in one partition."""

from collections import Counter

from jepsen.checkers.index import Index
from jepsen.checkers.verdict import Finding
from raftsched.limits import SLOTS


def one_owner(index: Index) -> Finding:
    """Each slot belongs to exactly one partition, all nodes agree which, and no task is in two."""
    finding = Finding()
    for view in index.owners:
        finding.judged += 1
        claims = Counter(slot for _, first, end in view.slots for slot in range(first, end))
        if wrong := [slot for slot in range(SLOTS) if claims[slot] != 1]:
            finding.problems.append(
                f"by {view.source}, slot {wrong[0]} has {claims[wrong[0]]} owners"
            )
        elif view.slots != (first_view := index.owners[0]).slots:
            finding.problems.append(f"{view.source} and {first_view.source} name different owners")
        finding.problems += [
            f"by {view.source}, {task} is in {count} partitions"
            for task, count in Counter(view.tasks).items()
            if count > 1
        ]
    return finding
