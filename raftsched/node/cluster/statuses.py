"""Sends this node's status to its peers and takes theirs, at a cost that follows what has changed.

A status has a row for each of the node's replicas. A link keeps its messages in order, so after the
first status on a link, each one carries only the rows that have changed. And a peer that shares no
group with this node is sent a status less often, unless there is news.
"""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from msgspec import structs

from raftsched.core.catalog.cluster_map import NodeId
from raftsched.errors import InvalidArgument
from raftsched.node.cluster.topology import Topology
from raftsched.node.environment import Environment
from raftsched.node.leader.leasing.messages import Room
from raftsched.node.messages import PeerStatus
from raftsched.node.network.peers import Peers

Row = TypeVar("Row")

# Without news, a peer that shares no group is still sent a status after this fraction of the
# election timeout. It takes the whole timeout for the peer to count this node as unreachable.
SLOW_PACE = 0.25


class Table(Generic[Row]):
    """Rows by group. `rows` stays the same object until one changes, so it compares at no cost."""

    def __init__(self) -> None:
        self._rows: dict[int, Row] = {}
        self._copy: dict[int, Row] | None = None

    @property
    def rows(self) -> dict[int, Row]:
        if self._copy is None:
            self._copy = dict(self._rows)
        return self._copy

    def put(self, group: int, row: Row | None) -> None:
        """None removes the group's row."""
        if self._rows.get(group) != row:
            self._copy = None
            if row is None:
                del self._rows[group]
            else:
                self._rows[group] = row


@dataclass(slots=True)
class _Link:
    """What has been sent over one link, and what waits for its next status."""

    identity: object
    last: PeerStatus | None = None  # in its whole form
    news: int = 0
    heard: dict[bytes, None] = field(default_factory=dict)


class StatusExchange:
    def __init__(self, env: Environment, peers: Peers, topology: Topology) -> None:
        self._peers = peers
        self._topology = topology
        self._slow_us = round(SLOW_PACE * env.tuning.timeouts.election_s * 1e6)
        self._links: dict[NodeId, _Link] = {}
        self._gist: PeerStatus | None = None
        self._news = 0  # counts the changes of `_gist`

    def note_own(self, status: PeerStatus, *, is_routine: bool) -> None:
        """Takes this node's new status. A routine one is no news if only its figures have moved."""
        self._topology.update(self._topology.me, status)
        gist = structs.replace(
            status,
            replicas={},
            loads={},
            clocks_ahead_us={},
            delays=None,
            sent_us=None,
            room={checksum: Room(min(room.slots, 1), 1) for checksum, room in status.room.items()},
        )
        if not is_routine or gist != self._gist:
            self._news += 1
        self._gist = gist

    def pass_on(self, node: NodeId, sessions: list[bytes]) -> None:
        """Has the next status to that node say that these workers' sessions are alive."""
        if link := self._link_to(node):
            link.heard.update(dict.fromkeys(sessions))

    def is_due(self, node: NodeId) -> bool:
        if (link := self._link_to(node)) is None:
            return False
        own, theirs = self._topology.statuses[self._topology.me], self._topology.statuses.get(node)
        return (
            link.last is None
            or link.news != self._news
            # The two nodes are still comparing watermarks; see `old_copy_check.py`.
            or link.last.watermarks is None
            or link.last.your_watermarks is not None
            or (own.sent_us or 0) - (link.last.sent_us or 0) >= self._slow_us
            or self._is_first_release(node)
            or theirs is None
            or shares_a_group(own, theirs)
        )

    def send(self, node: NodeId, status: PeerStatus) -> None:
        if link := self._link_to(node):
            base, link.last, link.news = link.last, status, self._news
            if base and not self._is_first_release(node):
                status = _as_changes(status, base)
            status.heard, link.heard = list(link.heard), {}
            self._peers.send(node, status)

    def complete(self, sender: NodeId, status: PeerStatus) -> None:
        """Fills in the rows that a peer has left out. If it cannot, the error ends the link."""
        if status.base_us is None:
            return
        base = self._topology.statuses.get(sender)
        if base is None or base.sent_us != status.base_us:
            raise InvalidArgument("a status builds on one that did not arrive")
        status.replicas = _merged(base.replicas, status.replicas)
        status.loads = _merged(base.loads, status.loads)
        if base.watermarks is not None and status.watermarks is not None:
            status.watermarks = _merged(base.watermarks, status.watermarks)
        status.peer_addresses = base.peer_addresses

    def forget(self, node: NodeId) -> None:
        self._links.pop(node, None)
        self._topology.forget(node)

    def _link_to(self, node: NodeId) -> _Link | None:
        if (outgoing := self._peers.known[node].outgoing) is None:
            return None
        if (link := self._links.get(node)) is None or link.identity is not outgoing:
            link = self._links[node] = _Link(outgoing)
        return link

    def _is_first_release(self, node: NodeId) -> bool:
        return self._peers.known[node].greeting.format_version < 2


def shares_a_group(one: PeerStatus, other: PeerStatus) -> bool:
    return not one.replicas.keys().isdisjoint(other.replicas.keys())


def _as_changes(status: PeerStatus, base: PeerStatus) -> PeerStatus:
    """The status with only its changed rows, or the whole one if it has gained or lost any."""
    replicas, loads = _changes(status.replicas, base.replicas), _changes(status.loads, base.loads)
    if status.watermarks is None or base.watermarks is None:
        return status
    watermarks = _changes(status.watermarks, base.watermarks)
    if None in (replicas, loads, watermarks) or status.peer_addresses != base.peer_addresses:
        return status
    return structs.replace(
        status,
        base_us=base.sent_us,
        replicas=replicas,
        loads=loads,
        watermarks=watermarks,
        peer_addresses=[],
    )


def _changes(rows: dict[int, Row], base: dict[int, Row]) -> dict[int, Row] | None:
    if rows is base:
        return {}
    if rows.keys() != base.keys():
        return None
    return {group: row for group, row in rows.items() if row is not base[group]}


def _merged(base: dict[int, Row], changes: dict[int, Row]) -> dict[int, Row]:
    return base | changes if changes else base
