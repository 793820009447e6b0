"""Checks the run itself: that its faults took effect, and that nothing else went wrong."""

from jepsen.checkers.index import Index
from jepsen.checkers.verdict import Finding


def faults_took_effect(index: Index) -> Finding:
    """Each kind of fault that was tried left evidence. One that missed proves nothing."""
    missed = [fault for fault in index.faults if not fault.evidence]
    proven = {fault.kind for fault in index.faults if fault.evidence}
    return Finding(
        judged=len(index.faults) - len(missed),
        doubts=[f"{kind} never took effect" for kind in sorted({f.kind for f in missed} - proven)],
        notes=[f"no effect: {fault.kind} ({fault.detail})" for fault in missed],
    )


def no_incidents(index: Index) -> Finding:
    """No process died unexpectedly, hit a bug or failed to recover."""
    tasks = len(index.by_task) + len(index.runs) + len(index.functions) + len(index.repeated)
    return Finding(tasks, [incident.what for incident in index.incidents])
