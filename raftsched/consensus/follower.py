"""How a follower checks an append from its leader, and brings its own log into line."""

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
        # An append is never accepted without a comparison of terms, because the leader counts an
        # acceptance toward a commit. All of this one has been trimmed here and cannot be compared,
        # so the leader is told to resume further on.
        return _reject(append, log.first_index + 1)
    if previous_index < log.first_index:
        trimmed = log.first_index - previous_index
        previous_index, previous_term = log.first_index, entries[trimmed - 1].term
        entries = entries[trimmed:]
    if previous_index > log.last_index:
        return _reject(append, log.last_index + 1)

    # A committed entry is never replaced, because it may already have been applied. A leader that
    # contradicts one has been deposed, so it gets no answer. This replica can be unaware of the
    # newer term if the entry reached it in a checkpoint.
    if log.term_at(previous_index) != previous_term:
        if previous_index <= log.commit_index:
            return None
        return _reject(append, max(log.start_of_term(previous_index), log.commit_index + 1))

    # The library is given only the entries that the log lacks. It drops everything after the
    # previous entry even when nothing conflicts, so a delayed or repeated append would erase
    # entries that this replica has already acknowledged.
    held = 0
    while held < len(entries) and log.term_at(entries[held].index) == entries[held].term:
        held += 1
    missing = entries[held:]
    if missing and missing[0].index <= log.commit_index:
        return None

    # The commit index rises no further than the end of this append. Later entries may be left over
    # from another leader, and must not be applied until this one has confirmed them.
    commit_index = min(append.commit_index, last_index)
    if missing or commit_index > log.commit_index:
        engine.append_as_follower(leader, missing, commit_index)
    return Accepted(append.term, append.serial, last_index)


def _reject(append: Append, next_index: int) -> Rejected:
    return Rejected(append.term, append.serial, append.previous_index, next_index)
