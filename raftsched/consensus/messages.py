"""The Raft messages that replicas exchange. Every message carries a term."""

from msgspec import DecodeError, Struct

from raftsched.consensus.model import Entry, EntryKind, membership_of

_ENTRY_KINDS = frozenset(EntryKind)


class _Stamped(Struct, frozen=True, array_like=True):
    term: int


class Append(_Stamped, frozen=True, tag="a"):
    """Entries that follow `previous_index` in the leader's log. With none, it is a ping.

    A leader numbers its appends with `serial`, and the answers repeat it. `can_wait` says that
    the leader expects its quorum from other followers. Release 0.1.0 ignores that field.
    """

    serial: int
    previous_index: int
    previous_term: int
    commit_index: int
    entries: list[Entry]
    can_wait: bool = False

    def is_well_formed(self) -> bool:
        index, term = self.previous_index, self.previous_term
        if index < 0 or term < 0:
            return False
        for entry in self.entries:
            if entry.index != index + 1 or entry.term < term or not _is_readable(entry):
                return False
            index, term = entry.index, entry.term
        return term <= self.term


class Accepted(_Stamped, frozen=True, tag="k"):
    """The follower's log is durable, and equal to the leader's, up to `match_index`."""

    serial: int
    match_index: int


class Rejected(_Stamped, frozen=True, tag="r"):
    """The follower could not verify `previous_index`, and suggests where to resume."""

    serial: int
    previous_index: int
    next_index: int


class PreVoteRequest(_Stamped, frozen=True, tag="p"):
    """Asks whether the receiver would vote for the sender in the next term. It changes no term."""

    last_index: int
    last_term: int


class PreVote(_Stamped, frozen=True, tag="q"):
    """Grants a pre-vote. The term is that of the request."""


class VoteRequest(_Stamped, frozen=True, tag="v"):
    last_index: int
    last_term: int


class Vote(_Stamped, frozen=True, tag="w"):
    pass


class TimeoutNow(_Stamped, frozen=True, tag="t"):
    """The leader asks the receiver to take over."""


class NewerTerm(_Stamped, frozen=True, tag="n"):
    """The answer to a request from a term that has passed."""


Message = (
    Append
    | Accepted
    | Rejected
    | PreVoteRequest
    | PreVote
    | VoteRequest
    | Vote
    | TimeoutNow
    | NewerTerm
)


def _is_readable(entry: Entry) -> bool:
    # Only this package's kinds of entry are accepted. The library would unpickle an entry of one of
    # its own kinds, which would let a peer run code here.
    if not entry.command or entry.kind not in _ENTRY_KINDS:
        return False
    if entry.kind != EntryKind.MEMBERSHIP:
        return True
    try:
        return bool(membership_of(entry).voters)
    except DecodeError:
        return False
