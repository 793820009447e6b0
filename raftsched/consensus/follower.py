"""What a follower does with an append from the leader of its term."""

from raftsched.consensus.library import Engine
from raftsched.consensus.log import Log
from raftsched.consensus.messages import Accepted, Append, Rejected
from raftsched.consensus.model import ReplicaId


def accept(
    log: Log, engine: Engine, leader: ReplicaId, append: Append
) -> Accepted | Rejected | None:
    """Bring the log into line with `append`, and return the answer to send once it is durable."""
    previous_index, previous_term = append.previous_index, append.previous_term
    entries = append.entries
    last_index = previous_index + len(entries)

    if last_index < log.first_index:
        # All of it is trimmed here, so nothing can be compared. Point the leader further on.
        return _reject(append, log.first_index + 1)
    if previous_index < log.first_index:
        trimmed = log.first_index - previous_index
        previous_index, previous_term = log.first_index, entries[trimmed - 1].term
        entries = entries[trimmed:]
    if previous_index > log.last_index:
        return _reject(append, log.last_index + 1)

    # A leader that contradicts a committed entry has been deposed, in a term that this replica
    # has not heard of because the entry came in a checkpoint. It gets no answer.
    if log.term_at(previous_index) != previous_term:
        if previous_index <= log.commit_index:
            return None
        return _reject(append, max(log.start_of_term(previous_index), log.commit_index + 1))

    # The library drops whatever follows the previous entry, conflict or not. So it is shown
    # only the entries that the log lacks.
    held = 0
    while held < len(entries) and log.term_at(entries[held].index) == entries[held].term:
        held += 1
    missing = entries[held:]
    if missing and missing[0].index <= log.commit_index:
        return None

    # Entries past this append may be left over from another leader.
    commit_index = min(append.commit_index, last_index)
    if missing or commit_index > log.commit_index:
        engine.append_as_follower(leader, missing, commit_index)
    return Accepted(append.term, append.serial, last_index)


def _reject(append: Append, next_index: int) -> Rejected:
    return Rejected(append.term, append.serial, append.previous_index, next_index)
