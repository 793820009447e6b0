"""Tells every node of this gateway's streams, and learns where their sessions must attach.

A call to a node stands for an attachment to each partition that the node leads. The other side is
`node/leader/leasing/roster.py`.
"""

import asyncio
from collections.abc import Callable, Iterable
from itertools import islice

from raftsched.core.api import NodeId
from raftsched.errors import Unavailable
from raftsched.node.leader.leasing.messages import Introduce, OpenStream
from raftsched.node.node import Node

STREAMS_A_CALL = 32
RETRY_S = 0.1


class Introductions:
    """`detach` is called with a partition and a session that must attach to it."""

    def __init__(self, node: Node, detach: Callable[[int, bytes], None]) -> None:
        self._node = node
        self._detach = detach
        self._streams: dict[int, OpenStream] = {}  # by id, as are the next two
        self._unsent: dict[NodeId, dict[int, None]] = {}  # for each node that is being called
        self._unanswered: dict[NodeId, list[int]] = {}

    def add(self, stream: OpenStream) -> None:
        """Introduces a stream that is new or has changed."""
        self._streams[stream.stream_id] = stream
        peers = self._node.peers
        for node in filter(peers.in_our_cluster, [self._node.topology.me, *peers.known]):
            self._queue(node, [stream.stream_id])

    def remove(self, stream_id: int) -> None:
        self._streams.pop(stream_id, None)
        for unsent in self._unsent.values():
            unsent.pop(stream_id, None)

    def repeat(self, node: NodeId) -> None:
        """Introduces all streams again, to a node that has a new leader or was out of touch."""
        self._queue(node, self._streams)

    def is_known(self, stream_id: int) -> bool:
        """Whether every node that can be reached has answered for the stream as it is now."""
        peers = self._node.peers
        return peers.formats.in_use < 2 or not any(
            (stream_id in unsent or stream_id in self._unanswered.get(node, ()))
            and peers.is_reachable(node)
            for node, unsent in self._unsent.items()
        )

    def _queue(self, node: NodeId, stream_ids: Iterable[int]) -> None:
        if node not in self._unsent:
            self._unsent[node] = {}
            self._node.tasks.spawn(self._send_all(node))
        self._unsent[node].update(dict.fromkeys(stream_ids))

    async def _send_all(self, node: NodeId) -> None:
        unsent, peers = self._unsent[node], self._node.peers
        while unsent and peers.in_our_cluster(node):
            # In format 1, sessions attach to every partition instead.
            if peers.formats.in_use < 2 or not await self._send_some(node, unsent):
                await asyncio.sleep(RETRY_S)
        del self._unsent[node]

    async def _send_some(self, node: NodeId, unsent: dict[int, None]) -> bool:
        self._unanswered[node] = sent = list(islice(unsent, STREAMS_A_CALL))
        for stream_id in sent:
            del unsent[stream_id]
        request = Introduce([self._streams[stream_id] for stream_id in sent])
        try:
            must_attach = await self._node.calls.ask(node, 0, request)
        except Unavailable:
            unsent.update(dict.fromkeys(each for each in sent if each in self._streams))
            return False
        finally:
            del self._unanswered[node]
        for partition, session in must_attach:
            # A split's child may not be in this node's map yet. Watching it will repeat the call.
            if partition in self._node.topology.map.partitions:
                self._detach(partition, session)
        return True
