"""Gates new storage and message formats during a rolling upgrade.

A release knows a range of formats and announces it in its greetings. The map names the one in use,
and the catalog's leader raises that once every node knows a newer one. Until then nothing of the
newer format is sent or stored, so a node can still go back to the older release.
"""

from typing import Any

from raftsched.core.machine.requests import Request
from raftsched.errors import FailedPrecondition
from raftsched.node.environment import Greeting
from raftsched.node.identity import Identity


class Formats:
    def __init__(self, known: range, identity: Identity) -> None:
        self._known = known
        self._identity = identity

    @property
    def in_use(self) -> int:
        cluster_map = self._identity.cluster_map
        return cluster_map.format_version if cluster_map else self._known[0]

    def require(self, request: Request[Any]) -> None:
        """Refuses a request that needs a newer format. Call it before sending or logging one."""
        if request.since_format > self.in_use:
            raise FailedPrecondition(
                f"this needs format {request.since_format}, and the cluster uses format"
                f" {self.in_use} until all its nodes run a release that knows a newer one",
                "UPGRADE_PENDING",
            )

    def check(self, peer: Greeting) -> None:
        """Refuses a peer whose release shares no format with this cluster."""
        oldest, newest = peer.oldest_format_version, peer.format_version
        ours = range(self.in_use, self.in_use + 1) if self._identity.cluster_map else self._known
        if newest < ours[0] or oldest > ours[-1]:
            raise FailedPrecondition(
                f"the release at {peer.peer_address} knows formats {oldest} to {newest}, and the"
                f" cluster uses format {self.in_use}",
                "OTHER_FORMAT",
            )
