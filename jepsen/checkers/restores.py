"""Checks that a cluster restored from a backup holds what the backup promised."""

from jepsen.checkers.index import Index
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer


def restores_complete(index: Index) -> Finding:
    """A restored cluster has all that was acknowledged before the backup, and higher tokens.

    It starts no at-most-once task that the first cluster had started before the restore began.
    """
    finding = Finding()
    for restored in index.restores:
        finished, present = set(restored.finished), {*restored.finished, *restored.unfinished}
        for task, events in index.by_task.items():
            earlier = [
                call
                for call in events.calls
                if call.answer is Answer.OK and call.ended_us < restored.backup_began_us
            ]
            finding.judged += bool(earlier)
            if earlier and task not in present:
                finding.problems.append(f"{task} was acknowledged before a backup that lacks it")
            elif task not in finished and any(c.seen and c.seen.state.finished for c in earlier):
                finding.problems.append(f"{task} had finished before a backup in which it has not")
            has_started = any(each.at_us < restored.restore_began_us for each in events.starts)
            is_once = any(call.at_most_once for call in events.submissions)
            if is_once and has_started and task in restored.leased:
                finding.problems.append(f"{task} is at most once, and a restore started it again")
            finding.problems += [
                f"{task} had token {start.token}, and a restore gave out {restored.lowest_token}"
                for start in events.starts
                if start.at_us < restored.restore_began_us and start.token >= restored.lowest_token
            ]
    return finding
