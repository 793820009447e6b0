"""Runs the rounds of all of a node's groups together, so that they share frames and fsyncs."""

import asyncio
from typing import Protocol

from raftsched.node.network.peers import Peers


class Participant(Protocol):
    def begin_round(self) -> None:
        """Proposes and steps, and queues the messages and the log write."""

    def end_round(self) -> None:
        """Stores the log write, and applies what has committed."""


class Rounds:
    """Sends before it writes or applies, so that the other nodes can work in the meantime."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._awake: dict[Participant, None] = {}

    def wake(self, group: Participant) -> None:
        """Schedules a round. All input from this turn of the event loop shares it."""
        if not self._awake:
            asyncio.get_running_loop().call_soon(self._run)
        self._awake[group] = None

    def _run(self) -> None:
        groups, self._awake = self._awake, {}
        self._peers.hold_frames()
        try:
            for group in groups:
                group.begin_round()
        finally:
            self._peers.send_frames()
        for group in groups:
            group.end_round()
