"""Learns which of a client's endpoints leads each slot, so that a call can save a hop.

Any node serves any call, so all of this is a hint. It comes from the configured endpoints, each
speaking for itself, and the client never connects to any other address.
"""

import os
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any

from raftsched import ids, limits
from raftsched.client.transport.base import Transport
from raftsched.v1.task_service_pb2 import GetLedSlotsRequest

ASK_TIMEOUT_S = 1.0
# The endpoints are asked once this many calls have been forwarded, so a short program never asks.
FIRST_PATIENCE = 8
# Asking does not help if the leader is no endpoint, or behind a load balancer. So the patience
# doubles each time up to this limit, and starts again after a run of calls that found their leader.
MOST_PATIENCE = 1024
DIRECT_RUN = 32

_unanswered: set[futures.Future[Any]] = set()
# gRPC does not survive a fork during a call, and the program cannot know of these calls.
os.register_at_fork(
    before=lambda: futures.wait(_unanswered.copy(), 2 * ASK_TIMEOUT_S),
    after_in_child=_unanswered.clear,
)


class Routes:
    """The leader of each slot, as an index into `transports`.

    Threads share it without a lock, since a lost update only costs a hop.
    """

    def __init__(self, transports: Sequence[Transport]) -> None:
        self._transports = transports
        self._leaders: list[int | None] = []
        self._patience = FIRST_PATIENCE
        self._forwarded = 0
        self._direct = 0

    def leader_of(self, tenant: str, task_id: str) -> int | None:
        return self._leaders[ids.slot_of(tenant, task_id)] if self._leaders else None

    def note_answer(self, forwarded: bool) -> None:
        """Count a call that could have gone to its leader, and refresh if too many did not."""
        if not forwarded:
            self._direct += 1
            if self._direct >= DIRECT_RUN:
                self._patience = FIRST_PATIENCE
            return
        self._direct = 0
        self._forwarded += 1
        if self._forwarded >= self._patience and len(self._transports) > 1:
            self._forwarded = 0
            self._patience = min(2 * self._patience, MOST_PATIENCE)
            with suppress(ValueError):  # Another thread has closed the client.
                self._refresh()

    def forget(self, node: int) -> None:
        """Prefer this node for nothing, until it is asked again."""
        if node in self._leaders:
            self._leaders = [None if leader == node else leader for leader in self._leaders]

    def _refresh(self) -> None:
        """Ask every endpoint in the background. No call waits for the answers."""
        for node, transport in enumerate(self._transports):
            method = "/raftsched.v1.TaskService/GetLedSlots"
            answer = transport.send(method, GetLedSlotsRequest(), ASK_TIMEOUT_S)
            _unanswered.add(answer)
            answer.add_done_callback(partial(self._learn, node))

    def _learn(self, node: int, answer: futures.Future[Any]) -> None:
        _unanswered.discard(answer)
        self.forget(node)
        if answer.exception() is None:
            leaders = self._leaders = self._leaders or [None] * limits.SLOTS
            for led in answer.result().ranges:
                for slot in range(led.first, min(led.end, limits.SLOTS)):
                    leaders[slot] = node
