"""Keeps the links to the other nodes: one in each direction, shared by all Raft groups.

Messages are batched into checksummed frames. This module also refuses nodes of other clusters,
removed nodes, and a second process that was started on a copy of a node's data directory.
"""

import asyncio
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import filterfalse

from msgspec import MsgspecError, Raw, msgpack

from raftsched.concurrency import Tasks, Wakeup, resolve
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.errors import FailedPrecondition, InvalidArgument, RaftschedError, Unavailable
from raftsched.limits import MIB, MINUTE_US, SECOND_US
from raftsched.log import log
from raftsched.node.cluster.formats import Formats
from raftsched.node.environment import Environment, Greeting, LinkReceiver, LinkSender
from raftsched.node.identity import DUPLICATE, REMOVED, Identity, node_name, removal_of
from raftsched.node.messages import Frame, PeerMessage
from raftsched.timing.cluster_time import ClockReadings

FRAME_BYTES = 2 * MIB  # A frame stops growing here.
REDIAL_S = 0.2
# A link is dropped after this much silence. One that a network partition has cut can otherwise stay
# open, and useless, for minutes after the network heals.
SILENCE_US = 3 * SECOND_US
FORGET_ADDRESS_US = 10 * MINUTE_US
# A duplicate's alarm lasts this long, so it stays up while a supervisor keeps restarting it.
COPY_MEMORY_US = MINUTE_US
# Of two processes of one node that started within this time, the run ids decide which stops.
SAME_START_US = SECOND_US // 4
# Release 0.1.0 reports no uptime, so this is assumed. A process then stops in its favour only if it
# has just started itself.
ASSUMED_UPTIME_US = 10 * SECOND_US

_decode_frame = msgpack.Decoder(Frame).decode


def sealed(frame: bytes) -> bytes:
    """Appends a checksum. TCP's own misses some damage, and a wrong byte could reach every log."""
    return frame + zlib.crc32(frame).to_bytes(4, "little")


_CHECKSUM_OF_SEALED = zlib.crc32(sealed(b""))  # It is the same for any frame.


def _is_same_process(one: Greeting, other: Greeting) -> bool:
    # Release 0.1.0 has no run ids, so the address counts too.
    return (one.run_id, one.peer_address) == (other.run_id, other.peer_address)


@dataclass
class DuplicateNode:
    """A process that was refused because another with its node's id was being heard."""

    peer_address: str
    first_refused_us: int
    last_refused_us: int


@dataclass(eq=False)
class _Outgoing:
    """A link to a peer, with the messages for its next frame."""

    sender: LinkSender
    ended: "asyncio.Future[None]"
    messages: list[Raw] = field(default_factory=list)
    size: int = 0

    def end(self) -> None:
        resolve(self.ended, None)


@dataclass
class Peer:
    """Another node, with its two links."""

    greeting: Greeting
    cluster_id: str = ""
    heard_us: int = 0
    receiver: "_Receiver | None" = None
    outgoing: _Outgoing | None = None
    connected_us: int = 0
    duplicate: DuplicateNode | None = None


class Peers:
    def __init__(self, env: Environment, identity: Identity, tasks: Tasks) -> None:
        self._env = env
        self._identity = identity
        self._tasks = tasks
        self._dialled: dict[str, Wakeup] = {}
        self._node_at: dict[str, NodeId] = {}
        self._receivers = 0
        self._unsent: dict[_Outgoing, None] = {}
        self._is_sending_soon = False
        self._own_copy: tuple[str, int] | None = None  # its address, and when it was last met
        self._run_id = env.random.randrange(1, 1 << 63)
        self._started_us = env.clock.monotonic_us()
        self._fresh_us = int(env.tuning.timeouts.election_s * SECOND_US)
        self.formats = Formats(env.formats, identity)
        self.known: dict[NodeId, Peer] = {}
        self.refusals: dict[str, RaftschedError] = {}  # by address
        self.clocks = ClockReadings(identity.node, env.clock, self._fresh_us)
        self.on_message: Callable[[NodeId, PeerMessage], None]
        # Messages to or from this node may have been lost.
        self.on_break: Callable[[NodeId], None]
        # A peer has refused this node as one that was removed.
        self.on_removal: Callable[[], None]
        # This node already runs elsewhere, so this process must stop.
        self.on_duplicate: Callable[[RaftschedError], None]

    def greeting(self) -> Greeting:
        env, me = self._env, self._identity
        return Greeting(
            *(env.formats[-1], me.node, me.cluster_id, env.address, env.peer_address, env.zone),
            oldest_format_version=env.formats[0],
            gateway_only=env.gateway_only,
            run_id=self._run_id,
            uptime_us=env.clock.monotonic_us() - self._started_us,
        )

    def greeting_of(self, node: NodeId) -> Greeting:
        return self.greeting() if node == self._identity.node else self.known[node].greeting

    def dial(self, peer_address: str) -> None:
        if peer_address not in self._dialled:
            self._dialled[peer_address] = Wakeup()
            self._tasks.spawn(self._keep_dialling(peer_address))

    def dial_all(self, peer_addresses: list[str]) -> None:
        for address in filterfalse(self._dialled.__contains__, peer_addresses):
            self.dial(address)

    def accept(self, greeting: Greeting) -> LinkReceiver:
        self._check(greeting, greeting.cluster_id)
        if greeting.node_id != self._identity.node:
            self._meet(greeting)
            self.dial(greeting.peer_address)
            self._dialled[greeting.peer_address].notify()
        elif greeting.run_id != self._run_id:
            # The copy still gets an answer, which tells it to stop if it is the newer process.
            self._meet_own_copy(greeting)
        self._receivers += 1
        return _Receiver(self, greeting, self._receivers)

    def send(self, node: NodeId, message: PeerMessage) -> None:
        """Queue a message for the next frame, or drop it if there is no link."""
        peer = self.known.get(node)
        if peer is None or (link := peer.outgoing) is None:
            return
        encoded = msgpack.encode(message)
        link.messages.append(Raw(encoded))
        link.size += len(encoded)
        if link.size >= FRAME_BYTES:
            self._send_frame(link)
            return
        self._unsent[link] = None
        if not self._is_sending_soon:
            self._is_sending_soon = True
            asyncio.get_running_loop().call_soon(self.send_frames)

    def hold_frames(self) -> None:
        """The caller will call `send_frames` itself, which saves a turn of the event loop."""
        self._is_sending_soon = True

    def send_frames(self) -> None:
        links, self._unsent, self._is_sending_soon = self._unsent, {}, False
        for link in links:
            self._send_frame(link)

    def is_reachable(self, node: NodeId, heard_within_us: int = 0) -> bool:
        if node == self._identity.node:
            return True
        peer = self.known.get(node)
        return (
            peer is not None
            and peer.outgoing is not None
            and peer.receiver is not None
            and self._env.clock.monotonic_us() - peer.heard_us < (heard_within_us or self._fresh_us)
        )

    def duplicate_address_of(self, node: NodeId) -> str | None:
        """The address of a process that claims that node's id. The node is told to dial it."""
        duplicate = self.known[node].duplicate
        if (
            duplicate is None
            or self._env.clock.monotonic_us() - duplicate.last_refused_us > SILENCE_US
        ):
            return None
        return duplicate.peer_address

    def copy_alarms(self) -> list[str]:
        now_us = self._env.clock.monotonic_us()
        alarms = [
            f"links refuse {duplicate.peer_address}, which was started on a copy of the data"
            f" directory of node {node_name(node)}"
            for node, peer in self.known.items()
            if (duplicate := peer.duplicate) is not None
            # It was no restart, since the earlier process is still heard.
            and peer.heard_us - duplicate.first_refused_us > self._fresh_us
            and now_us - duplicate.last_refused_us < COPY_MEMORY_US
        ]
        if self._own_copy is not None and now_us - self._own_copy[1] < COPY_MEMORY_US:
            alarms.append(
                f"links refuse {self._own_copy[0]}, which was started on a copy of its data"
                " directory"
            )
        return alarms

    def reaches_all_it_knows_of(self) -> bool:
        nodes = (self._node_at.get(address) for address in self._dialled)
        return all(node is not None and self.is_reachable(node) for node in nodes)

    def in_our_cluster(self, node: NodeId) -> bool:
        return node == self._identity.node or (
            node in self.known and self.known[node].cluster_id == self._identity.cluster_id != ""
        )

    def drop_silent_links(self) -> None:
        now_us = self._env.clock.monotonic_us()
        for peer in self.known.values():
            if peer.outgoing and now_us - max(peer.heard_us, peer.connected_us) > SILENCE_US:
                peer.outgoing.end()

    def forget_departed(self) -> list[NodeId]:
        """Forgets long-silent gateways and former members, and returns their ids."""
        long_ago_us = self._env.clock.monotonic_us() - FORGET_ADDRESS_US
        gone = [
            node
            for node, peer in self.known.items()
            if max(peer.heard_us, peer.connected_us) < long_ago_us
            and not (peer.outgoing or self._is_member(node))
        ]
        for node in gone:
            del self.known[node]
        return gone

    def _is_member(self, node: NodeId) -> bool:
        return self._identity.cluster_map is not None and node in self._identity.cluster_map.nodes

    def _check(self, peer: Greeting, cluster_id: str) -> None:
        ours, peer_address = self._identity.cluster_id, peer.peer_address
        if cluster_id and ours and cluster_id != ours:
            raise FailedPrecondition(
                f"the data directory of {peer_address} belongs to cluster {cluster_id}, and that"
                f" of {self._env.peer_address} to another cluster, {ours}",
                "OTHER_CLUSTER",
            )
        if self._is_removed(peer.node_id):
            raise removal_of(peer.node_id)
        self.formats.check(peer)

    def _is_removed(self, node: NodeId) -> bool:
        return self._identity.cluster_map is not None and node in self._identity.cluster_map.removed

    def _meet(self, greeting: Greeting) -> Peer:
        met_us = self._env.clock.monotonic_us()
        peer = self.known.setdefault(greeting.node_id, Peer(greeting, connected_us=met_us))
        if not _is_same_process(peer.greeting, greeting):
            self._replace_process(peer, greeting, met_us)
        peer.greeting, peer.cluster_id = greeting, greeting.cluster_id
        return peer

    def _replace_process(self, peer: Peer, newcomer: Greeting, now_us: int) -> None:
        """Handles a new process with a known node's id, which is either a restart or a copy.

        Two processes must never act as one replica, so the newcomer is refused while the earlier
        one is heard. After a restart or a move, the refusals end within an election timeout.
        """
        if peer.receiver is not None and now_us - peer.heard_us < self._fresh_us:
            first_us = peer.duplicate.first_refused_us if peer.duplicate else now_us
            peer.duplicate = DuplicateNode(newcomer.peer_address, first_us, now_us)
            raise FailedPrecondition(
                f"node {node_name(newcomer.node_id)} is still heard at"
                f" {peer.greeting.peer_address}, so {newcomer.peer_address} may be a copy of it",
                DUPLICATE,
            )
        peer.duplicate = None
        if peer.outgoing is not None:
            peer.outgoing.end()
        if peer.receiver is not None:
            self._closed(peer.receiver)

    def _meet_own_copy(self, copy: Greeting) -> None:
        """Handles another process with this node's id: the newer of the two stops.

        Only such direct contact ever stops a node. Uptimes are compared, and not times of day,
        because a clock may be wrong. The other's uptime was read a moment ago, so delay can only
        make it seem newer, and never stops the original.
        """
        head_start_us = SAME_START_US if copy.run_id > self._run_id else 0
        uptime_us = copy.uptime_us if copy.run_id else ASSUMED_UPTIME_US
        if uptime_us + head_start_us <= self.greeting().uptime_us:
            log.warning("a copy of this node has been started", peer=copy.peer_address)
            self._own_copy = copy.peer_address, self._env.clock.monotonic_us()
            return
        self.on_duplicate(
            FailedPrecondition(
                f"node {node_name(copy.node_id)} is already running at {copy.peer_address}, and"
                " this data directory is a copy of its own; to add a node, give it an empty one",
                DUPLICATE,
            )
        )

    async def _keep_dialling(self, address: str) -> None:
        clock = self._env.clock
        answered_us = clock.monotonic_us()
        while self._is_lasting(address) or clock.monotonic_us() - answered_us < FORGET_ADDRESS_US:
            try:
                sender = await self._env.network.connect(address, self.greeting())
            except Unavailable:
                self.refusals.pop(address, None)
            except RaftschedError as refusal:
                if refusal.reason == REMOVED:
                    self.on_removal()
                    return
                if address not in self.refusals:
                    log.error("refused by a peer", peer=address, cause=refusal.message)
                self.refusals[address] = refusal
            else:
                self.refusals.pop(address, None)
                self._node_at[address] = sender.greeting.node_id
                if sender.greeting.node_id == self._identity.node:
                    sender.close()
                    if sender.greeting.run_id == self._run_id:
                        return
                    self._meet_own_copy(sender.greeting)
                elif self._is_removed(sender.greeting.node_id):
                    sender.close()  # It dials back, and is then told that it was removed.
                else:
                    await self._use(sender)
                    answered_us = clock.monotonic_us()
            await self._dialled[address].wait(REDIAL_S)
        del self._dialled[address]
        self._node_at.pop(address, None)
        self.refusals.pop(address, None)

    def _is_lasting(self, address: str) -> bool:
        """Whether to dial the address forever. A member started without --join relies on that."""
        node = self._node_at.get(address, 0)
        return address in self._env.join or (
            self._is_member(node)
            and node in self.known
            and self.known[node].greeting.peer_address == address
        )

    async def _use(self, sender: LinkSender) -> None:
        node = sender.greeting.node_id
        try:
            peer = self._meet(sender.greeting)
        except FailedPrecondition:  # It is a duplicate, which `_meet` has recorded.
            sender.close()
            return
        if peer.outgoing is not None:  # It has two addresses, and the other is in use.
            sender.close()
            await asyncio.wait([peer.outgoing.ended])
            return
        peer.connected_us = self._env.clock.monotonic_us()
        peer.outgoing = link = _Outgoing(sender, asyncio.get_running_loop().create_future())
        log.info("linked", node=node_name(node), peer=sender.greeting.peer_address)
        try:
            await link.ended
        finally:
            sender.close()
        peer.outgoing = None
        log.warning("link lost", node=node_name(node), peer=sender.greeting.peer_address)
        self.on_break(node)

    def _send_frame(self, link: _Outgoing) -> None:
        messages, link.messages, link.size = link.messages, [], 0
        # Nothing may follow a frame that was lost, and a node that has stopped sends nothing.
        if messages and not link.ended.done():
            frame = self._identity.cluster_id, self._env.clock.wall_us(), messages
            try:
                link.sender.send(sealed(msgpack.encode(frame)))
            except Unavailable:
                link.end()

    def _receive(self, receiver: "_Receiver", encoded: bytes) -> None:
        peer = self.known.get(receiver.node)
        if (
            peer is None
            or not _is_same_process(peer.greeting, receiver.greeting)
            or (peer.receiver is not None and peer.receiver.number > receiver.number)
        ):
            raise Unavailable("a newer link has taken this one's place")
        if zlib.crc32(encoded) != _CHECKSUM_OF_SEALED:
            raise InvalidArgument("a frame was damaged on its way")
        try:
            frame = _decode_frame(memoryview(encoded)[:-4])
        except (MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise InvalidArgument(f"frame: {error}") from error
        self._check(peer.greeting, frame.cluster_id)
        if peer.receiver is not None and peer.receiver is not receiver:
            self.on_break(receiver.node)
        peer.receiver, peer.cluster_id = receiver, frame.cluster_id
        peer.heard_us = self._env.clock.monotonic_us()
        self.clocks.record(receiver.node, frame.wall_us)
        for message in frame.messages:
            self.on_message(receiver.node, message)

    def _closed(self, receiver: "_Receiver") -> None:
        peer = self.known.get(receiver.node)
        if peer is not None and peer.receiver is receiver:
            peer.receiver = None
            self.on_break(receiver.node)


@dataclass(eq=False)
class _Receiver:
    peers: Peers
    greeting: Greeting
    number: int

    @property
    def node(self) -> NodeId:
        return self.greeting.node_id

    def receive(self, frame: bytes) -> None:
        self.peers._receive(self, frame)

    def close(self) -> None:
        self.peers._closed(self)
