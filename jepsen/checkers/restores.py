"""Checks that a cluster restored from a backup holds what the backup promised."""

from jepsen.checkers.index import Index
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer, Journal, Restored
from raftsched.client.enums import EntryKind, EntryStatus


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
        _compare_journals(index, restored, finding)
    return finding


def _compare_journals(index: Index, restored: Restored, finding: Finding) -> None:
    journals, began_us = {each.task: each for each in restored.journals}, restored.backup_began_us
    for task, events in index.functions.items():
        journal = journals.get(task) or Journal(task, round=0)
        kept = {(each.place, each.status, each.value) for each in journal.entries}
        for seen in events.decided:
            is_current = seen.place.round >= journal.round and seen.place.kind is not EntryKind.JOIN
            if is_current and seen.at_us < began_us:
                finding.judged += 1
                if (seen.place, seen.status, seen.value) not in kept:
                    finding.problems.append(
                        f"{task}: {seen.place} came before a backup that lacks it"
                    )
        earlier = [each for each in events.decided if each.place.round < journal.round]
        received = {
            each.value
            for each in (*earlier, *journal.entries)
            if each.place.kind is EntryKind.RECEIVE and each.status is EntryStatus.SUCCEEDED
        }
        acknowledged = {
            call.value
            for call in events.signalled
            if call.answer is Answer.OK and call.ended_us < began_us
        }
        if len(acknowledged - received) > len(journal.waiting):
            finding.problems.append(f"{task} had a signal before a backup that lacks it")
