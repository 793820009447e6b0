"""Requests to other nodes and their answers, carried in the same frames as Raft's messages."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, cast, get_args

from msgspec import Raw, msgpack

from raftsched.concurrency import Tasks, reject, resolve
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.machine.requests import Answer, Refusal, Request
from raftsched.errors import OutcomeUnknown, RaftschedError, Unavailable
from raftsched.node.identity import node_name
from raftsched.node.messages import PeerCall, PeerReply
from raftsched.node.network.peers import Peers

Serve = Callable[[NodeId, int, Any], Awaitable[Any]]  # caller, group, request

_NOTHING = Raw(msgpack.encode(None))


def decode_answer(request: Request[Answer], encoded: Raw) -> Answer:
    return cast(Answer, _answer_decoder(type(request)).decode(encoded))


@cache
def _answer_decoder(kind: Any) -> "msgpack.Decoder[Any]":
    return msgpack.Decoder(get_args(kind.__orig_bases__[0])[0])


class Calls:
    def __init__(
        self, me: NodeId, first_number: int, peers: Peers, serve: Serve, tasks: Tasks
    ) -> None:
        self._me = me
        self._peers = peers
        self._serve = serve
        self._tasks = tasks
        # The first number is random, so an answer meant for an earlier process matches no call.
        self._last_number = first_number
        self._awaited: defaultdict[NodeId, dict[int, asyncio.Future[Raw]]] = defaultdict(dict)

    async def ask(self, node: NodeId, group: int, request: Request[Answer]) -> Answer:
        """Makes one attempt.

        Raises OutcomeUnknown if the request was sent and the node fell silent.
        """
        self._peers.formats.require(request)
        if node == self._me:
            return cast(Answer, await self._serve(node, group, request))
        if not self._peers.is_reachable(node):
            raise Unavailable(f"node {node_name(node)} cannot be reached")
        self._last_number = number = self._last_number + 1
        answer = self._awaited[node][number] = asyncio.get_running_loop().create_future()
        self._peers.send(node, PeerCall(number, group, cast(Any, request)))
        try:
            return decode_answer(request, await answer)
        finally:
            del self._awaited[node][number]

    def on_call(self, caller: NodeId, call: PeerCall) -> None:
        self._tasks.spawn(self._answer(caller, call))

    def on_reply(self, node: NodeId, reply: PeerReply) -> None:
        if (answer := self._awaited[node].get(reply.number)) is None:
            return
        if reply.refusal is None:
            resolve(answer, reply.answer)
        else:
            reject(answer, reply.refusal.error())

    def give_up_on(self, node: NodeId) -> None:
        for answer in self._awaited[node].values():
            reject(answer, OutcomeUnknown(f"lost touch with node {node_name(node)}"))

    async def _answer(self, caller: NodeId, call: PeerCall) -> None:
        try:
            answer = await self._serve(caller, call.group, call.request)
            reply = PeerReply(call.number, None, Raw(msgpack.encode(answer)))
        except RaftschedError as error:
            reply = PeerReply(call.number, Refusal.of(error), _NOTHING)
        self._peers.send(caller, reply)
