"""Finds out whether this node was started from an old copy of its data directory.

Raft relies on a replica never forgetting a vote or an entry that it has acknowledged. A restored
disk snapshot forgets both, and nothing on that disk can show it. So the nodes check each
other: each tells the others the watermarks of its replicas, they store them, and when it
starts again they tell it what they have stored. A watermark is told only once it is durable and
never falls, so no restart or power loss can leave a replica below one. Only an old copy is.

Two rules keep an old copy from voting before it is found out:

- A node takes no Raft message from a peer until it has heard what that peer remembers.
- It takes none at all until it has heard from every member, or an election timeout has passed.
  Otherwise it could elect a peer that knows no better, a moment before another speaks up.
"""

import math
from contextlib import suppress

from raftsched.consensus import Watermark
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.log import log
from raftsched.node.identity import Identity, node_name, node_of, serial_of
from raftsched.node.messages import PeerStatus, Watermarks
from raftsched.node.replication.group import Group
from raftsched.node.replication.host import Host
from raftsched.node.replication.replicas import Replicas
from raftsched.storage.interface import StorageError

# The original may have made replicas of which no running peer knows. Their ids must not be used
# again, so the serial leaps past them.
SERIAL_LEAP = 1024
FOUND_LATE = (
    "data directory was an old copy, and it voted while the peers that knew so were down;"
    " acknowledged writes may be missing"
)

_NOTHING_DONE = Watermark()


class OldCopyCheck:
    def __init__(self, host: Host, identity: Identity, replicas: Replicas) -> None:
        self._peers = host.peers
        self._identity = identity
        self._replicas = replicas
        # What the directory held at the start. Peers' memories are compared with this and not with
        # the present, because a copy that has since caught up has still forgotten.
        self._opened: Watermarks = {}
        self._opened_serial = identity.last_serial if identity.cluster_map else -1
        self._memories: dict[NodeId, Watermarks] = {}  # of this node, by the peer that has them
        # The peers that have heard our memory of them and are not below it, each with its run.
        self._cleared: dict[NodeId, int] = {}
        self._last_sound: dict[NodeId, Watermarks] = {}  # already stored, by the peer that sent it
        # Counted in beats, so that a stall of this process does not use the wait up.
        timeouts = host.env.tuning.timeouts
        self._beats_to_wait = math.ceil(timeouts.election_s / timeouts.heartbeat_s)
        self.alarm = ""  # The text follows "the node's", and lasts until a restart.
        replicas.on_start = self._note_start

    def beat(self) -> None:
        self._beats_to_wait = max(self._beats_to_wait - 1, 0)

    def admits(self, sender: NodeId) -> bool:
        """Whether this node's replicas may act on that node's Raft messages."""
        if self._beats_to_wait:
            cluster_map, heard = self._identity.cluster_map, {self._identity.node, *self._memories}
            if cluster_map is None or not heard.issuperset(cluster_map.nodes):
                return False
            self._beats_to_wait = 0
        return sender in self._memories and self._is_cleared(sender)

    def has_heard(self, node: NodeId) -> bool:
        return node in self._memories

    def watermarks_for(self, node: NodeId) -> Watermarks | None:
        """The watermarks to send to a peer.

        None are sent until the peer has said what it remembers, since they would overwrite that
        evidence.
        """
        if node not in self._memories:
            return None
        # A node that is no member may be forgotten, and its next memory taken for its first.
        cluster_map = self._identity.cluster_map
        return (
            self._replicas.beats.watermarks.rows
            if cluster_map and node in cluster_map.nodes
            else {}
        )

    def memory_of(self, node: NodeId) -> Watermarks | None:
        """The watermarks remembered of that node, to send to it, or None if it has been told."""
        if self._is_cleared(node):
            return None
        memory: Watermarks = {}
        for group in self._replicas.groups.values():
            membership = group.replica.membership
            members = membership.voters + membership.learners
            known = [(each, _NOTHING_DONE) for each in members if node_of(each) == node]
            if node in group.peer_watermarks:
                known.append(group.peer_watermarks[node])
            if known:
                memory[group.id] = max(known)
        return memory

    def hear(self, sender: NodeId, status: PeerStatus) -> None:
        if self._identity.cluster_id and not self._peers.in_our_cluster(sender):
            return
        if status.your_watermarks is not None:
            self._hear_memory(sender, status.your_watermarks)
        if status.watermarks is not None and self._remember(sender, status.watermarks):
            self._cleared[sender] = self._peers.known[sender].greeting.run_id
        else:
            self._cleared.pop(sender, None)

    def forget(self, node: NodeId) -> None:
        self._memories.pop(node, None)
        self._cleared.pop(node, None)
        self._last_sound.pop(node, None)

    def _is_cleared(self, node: NodeId) -> bool:
        return self._cleared.get(node) == self._peers.known[node].greeting.run_id

    def _remember(self, node: NodeId, watermarks: Watermarks) -> bool:
        """Store what has risen. Returns False if any has fallen."""
        if watermarks is (last := self._last_sound.get(node, {})):  # An idle node repeats itself.
            return True
        is_sound = True
        for group_id, now in watermarks.items():
            if now is not last.get(group_id) and (group := self._replicas.groups.get(group_id)):
                before = group.peer_watermarks.get(node)
                if before is None or now > before:
                    group.record_watermark(node, now)
                elif now < before:
                    is_sound = False
        self._last_sound[node] = watermarks if is_sound else {}
        return is_sound

    def _hear_memory(self, sender: NodeId, memory: Watermarks) -> None:
        if sender not in self._memories:
            # The peer has been told nothing in this run, so all of this is about earlier ones.
            self._memories[sender] = memory
            has_taken_part = any(now > self._opened[g] for g, now in self._present().items())
            if self._compare(sender, memory, self._opened, self._opened_serial) and has_taken_part:
                self.alarm = FOUND_LATE
        else:
            # This process may have been frozen or cut off while a copy ran in its place.
            self._compare(sender, memory, self._present(), self._identity.last_serial)

    def _present(self) -> Watermarks:
        groups = self._replicas.groups.values()
        return {each.id: (each.replica.me, each.replica.watermark) for each in groups}

    def _note_start(self, group: Group) -> None:
        self._last_sound.clear()
        if group.id not in self._opened:
            self._opened[group.id] = group.replica.me, group.replica.watermark
            for sender, memory in self._memories.items():
                self._compare(sender, memory, self._opened, self._opened_serial)

    def _compare(self, sender: NodeId, memory: Watermarks, own: Watermarks, serial: int) -> bool:
        """If the memory shows that this is an old copy, stop the replicas and return True."""
        identity = self._identity
        is_old_copy = any(
            serial_of(replica) > serial or (group in own and (replica, watermark) > own[group])
            for group, (replica, watermark) in memory.items()
            if watermark != _NOTHING_DONE
        )
        serials = (serial_of(replica) for replica, _ in memory.values())
        identity.last_serial = max([identity.last_serial, *serials])
        if not is_old_copy:
            return False
        log.critical("the data directory is an old copy", seen_further_by=node_name(sender))
        # One replica that has forgotten shows that the whole directory is old, so none is trusted.
        identity.last_serial += SERIAL_LEAP
        identity.outdated_serial = self._opened_serial = identity.last_serial
        self._opened = {}
        with suppress(StorageError):  # If this is not saved, the peer reports it again.
            self._replicas.stop_outdated()
        return True
