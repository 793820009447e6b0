"""Carries leased tasks from a leader to a gateway, with no call before and no answer after."""

from collections.abc import Callable

from raftsched.core.catalog.cluster_map import NodeId
from raftsched.node.leader.leasing.messages import Pushed
from raftsched.node.network.peers import Peers


class Pushes:
    """A push may be lost with its link, but no later answer to a call overtakes it."""

    def __init__(self, me: NodeId, peers: Peers) -> None:
        self._me = me
        self._peers = peers
        self.receive: Callable[[Pushed], None] = lambda _: None  # This node's gateway sets it.

    def send(self, gateway: NodeId, pushed: Pushed) -> None:
        if gateway == self._me:
            self.receive(pushed)
        else:
            self._peers.send(gateway, pushed)
