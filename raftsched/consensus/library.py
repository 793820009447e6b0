"""The adapter to pysyncobj, and the only module that uses the library's private names.

The library casts and counts votes, appends to the log and applies the commit rule. Its clock
stands still, so none of its timers ever fires: it acts only when a method of `Engine` says so.
It is connected to no peer, so it sends no entries; `leader.py` does, within a window.
"""

import _socket
import importlib.util
import socket
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NoReturn

from pysyncobj import SyncObjConf
from pysyncobj.transport import Transport

from raftsched.consensus.log import Log
from raftsched.consensus.messages import VoteRequest
from raftsched.consensus.model import Ballot, BrokenInvariant, Entry, Position, ReplicaId

VERSION = "0.3.17"

# Importing the library replaces this function, on every system, with one that needs Windows.
socket.inet_ntop = _socket.inet_ntop

# What `Engine` uses of a SyncObj, and of its module, beyond the public interface.
PRIVATE_NAMES = (
    "_SyncObj__doChangeCluster",
    "_SyncObj__onMessageReceived",
    "_SyncObj__onNodeConnected",
    "_SyncObj__raftCommitIndex",
    "_SyncObj__raftElectionDeadline",
    "_SyncObj__raftLastApplied",
    "_SyncObj__setCurrentTerm",
    "_SyncObj__setState",
    "_applyCommand",
    "_checkCommandsToApply",
    "_isLeader",
)
PRIVATE_GLOBALS = ("_RAFT_STATE",)


def _refuse_pickle(_: object) -> NoReturn:
    raise BrokenInvariant("pysyncobj reached for pickle")


REPLACED_GLOBALS = {
    "createJournal": lambda journal: journal,
    "createPoller": lambda _: SimpleNamespace(poll=lambda _: None),
    "monotonicTime": lambda: 1.0,
    "pickle": SimpleNamespace(loads=_refuse_pickle, dumps=_refuse_pickle),
    "random": SimpleNamespace(random=lambda: 0.0),
}


def _load_private_module() -> Any:
    """Loads a private copy of the module, so that its other users keep the real globals."""
    spec = sys.modules["pysyncobj.syncobj"].__spec__
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module).update(REPLACED_GLOBALS)
    return module


_library = _load_private_module()

_Record = tuple[bytes, int, int]


class _Node(int):
    """Stands in for the library's Node, which hashes and compares in Python."""

    @property
    def id(self) -> ReplicaId:
        return int(self)


# The library campaigns only while it is connected to some node, so it is told of a connection to
# this one. It is never a member, so it cannot count toward a quorum.
_NOBODY = _Node(-1)


class _Journal:
    """The log, as the library's Journal: records of (command, index, term), by offset."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def __len__(self) -> int:
        return self._log.last_index - self._log.first_index + 1

    def __getitem__(self, offset: int | slice) -> _Record | list[_Record]:
        log = self._log
        if isinstance(offset, int):
            entry = log.entry(offset + (log.first_index if offset >= 0 else log.last_index + 1))
            return entry.command, entry.index, entry.term
        after = log.first_index + offset.start - 1
        if offset.stop is None:
            last = log.last_index
        else:
            # A bounded slice ends at the last durable entry. The library's commit rule counts the
            # leader as holding its whole log, so it could commit an entry that is on too few disks
            # to survive a crash. The rule reads bounded slices, and skips an entry that it cannot
            # read.
            last = min(log.first_index + offset.stop - 1, log.durable_index)
        return [(entry.command, entry.index, entry.term) for entry in log.between(after, last)]

    def add(self, command: bytes, index: int, term: int) -> None:
        self._log.append(Entry(index, term, command))

    def deleteEntriesFrom(self, offset: int) -> None:
        self._log.truncate(self._log.first_index + offset)

    def getCurrentTerm(self) -> int:
        return self._log.ballot.term

    def getVotedForNodeId(self) -> ReplicaId | None:
        return self._log.ballot.vote

    def setCurrentTerm(self, term: int, vote: ReplicaId | None) -> None:
        self._log.set_ballot(Ballot(term, vote))

    def getRaftCommitIndex(self) -> int:
        return self._log.commit_index

    def setRaftCommitIndex(self, index: int) -> None:
        self._log.commit_index = index

    def onOneSecondTimer(self) -> None:
        pass


class _Transport(Transport):  # type: ignore[misc]
    """Collects the messages that the library sends, for `Engine` to read."""

    def __init__(self) -> None:
        super().__init__(None, None, None)
        self.sent: list[tuple[_Node, dict[str, Any]]] = []

    def send(self, node: _Node, message: dict[str, Any]) -> bool:
        self.sent.append((node, message))
        return True


class Engine:
    """One SyncObj over `log`. Its term, vote, entries and commit index all show in the log."""

    def __init__(self, me: ReplicaId, log: Log) -> None:
        self._me = me
        self._log = log
        self._transport = _Transport()
        settings = SyncObjConf(
            autoTick=False,
            journalFile=_Journal(log),
            # With batching the library leaves sending to a timer, which never fires, and opens no
            # notifier pipe.
            appendEntriesUseBatch=True,
            logCompactionMinEntries=sys.maxsize,
        )
        self.sync_obj = _library.SyncObj(
            me, [], conf=settings, nodeClass=_Node, transport=self._transport
        )
        self.sync_obj._SyncObj__onNodeConnected(_NOBODY)

    @property
    def is_leader(self) -> bool:
        return bool(self.sync_obj._isLeader())

    def set_voters(self, voters: Iterable[ReplicaId]) -> None:
        wanted = set(voters) - {self._me}
        for voter in sorted(wanted ^ self.sync_obj.otherNodes):
            self.sync_obj._SyncObj__doChangeCluster(["add" if voter in wanted else "rem", voter])

    def follow(self, term: int) -> None:
        """Stop leading or campaigning, and move on to `term` if it is newer."""
        if term > self._log.ballot.term:
            self.sync_obj._SyncObj__setCurrentTerm(term, None)
        self.sync_obj._SyncObj__setState(_library._RAFT_STATE.FOLLOWER)

    def campaign(self) -> list[tuple[ReplicaId, VoteRequest]]:
        """Becomes a candidate in the next term, and returns the vote requests to send.

        A sole voter wins at once.
        """
        self.set_voters(self._log.membership.voters)
        self.sync_obj._SyncObj__raftElectionDeadline = 0
        self._tick()
        sent, self._transport.sent = self._transport.sent, []
        return [
            (node.id, VoteRequest(ask["term"], ask["last_log_index"], ask["last_log_term"]))
            for node, ask in sorted(sent, key=lambda pair: pair[0])
        ]

    def cast_vote(self, candidate: ReplicaId, request: VoteRequest) -> bool:
        return self._tell(
            candidate,
            {
                "type": "request_vote",
                "term": request.term,
                "last_log_index": request.last_index,
                "last_log_term": request.last_term,
            },
        )

    def count_vote(self, voter: ReplicaId) -> None:
        self._tell(voter, {"type": "response_vote", "term": self._log.ballot.term})

    def append_as_leader(self, command: bytes) -> None:
        self.sync_obj._applyCommand(command, None)
        self.sync_obj._checkCommandsToApply()

    def append_as_follower(self, leader: ReplicaId, entries: list[Entry], commit: int) -> None:
        """Put `entries` in the log in place of all from their first index on; raise the commit."""
        message = {"type": "append_entries", "term": self._log.ballot.term, "commit_index": commit}
        if entries:
            previous = self._log.entry(entries[0].index - 1)
            message["prevLogIdx"] = previous.index
            message["prevLogTerm"] = previous.term
            message["entries"] = [(entry.command, entry.index, entry.term) for entry in entries]
        self._tell(leader, message)

    def count_match(self, voter: ReplicaId, index: int) -> None:
        self._tell(
            voter,
            {"type": "next_node_idx", "next_node_idx": index + 1, "success": True, "reset": False},
        )

    def advance_commit(self) -> None:
        self._tick()

    def restore(self, position: Position) -> None:
        self._log.reset(position)
        self.sync_obj._SyncObj__raftCommitIndex = position.index

    def _tick(self) -> None:
        # The library is told that every committed entry is applied. The host applies them, so the
        # library need not walk over them.
        self.sync_obj._SyncObj__raftLastApplied = self._log.commit_index
        self.sync_obj.doTick(0)

    def _tell(self, sender: ReplicaId, message: dict[str, Any]) -> bool:
        """Hand the library a message, and return whether it answered."""
        self.sync_obj._SyncObj__onMessageReceived(_Node(sender), message)
        answered = bool(self._transport.sent)
        self._transport.sent.clear()
        return answered
