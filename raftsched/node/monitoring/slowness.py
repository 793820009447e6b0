"""Notices that this node's event loop, disk or links are much slower than the other members'.

A leader takes part in every commit, while a follower can be outvoted. So a slow node does least
harm if it leads nothing. Slowness is judged against the others: where all are slow, moving
leaderships would gain nothing and cost an election each time.
"""

from collections import deque
from statistics import median_low

from raftsched.core.catalog.cluster_map import NodeId
from raftsched.limits import MILLISECOND_US, MINUTE_US, SECOND_US
from raftsched.log import log
from raftsched.node.cluster.statuses import shares_a_group
from raftsched.node.identity import Identity
from raftsched.node.messages import Delays, PeerStatus
from raftsched.node.replication.host import Host
from raftsched.node.replication.replicas import Replicas

# A node is slow if, in most of the last few seconds, it has had a delay that is both this long and
# this many times the other members'. A single stall is over before a hand-over could help.
SECONDS_JUDGED = 5
NOTICEABLE_US = 200 * MILLISECOND_US
FACTOR = 4
# It counts as slow until it has been well for this long. The time doubles with each relapse,
# since a node may be slow only while it leads.
SHORTEST_RECOVERY_US = 10 * SECOND_US
LONGEST_RECOVERY_US = 5 * MINUTE_US
RELAPSE_US = 10 * MINUTE_US

_NO_DELAYS = Delays(0, 0, 0)
# In the order of `Delays`. A slow loop also delays what is measured of the others, so it is first.
_CAUSES = (
    "event loop is slow (it stalls for {:.1f} s)",
    "disk is slow ({:.1f} s for an fsync)",
    "links are slow ({:.1f} s for a round trip)",
)


class Slowness:
    def __init__(self, host: Host, identity: Identity, replicas: Replicas) -> None:
        self._topology = host.topology
        self._clock = host.env.clock
        self._identity = identity
        self._replicas = replicas
        self._heartbeat_us = round(host.env.tuning.timeouts.heartbeat_s * SECOND_US)
        self._started_us = self._second_began_us = self._clock.monotonic_us()
        self._worst = _NO_DELAYS  # of the second that is under way
        self._seconds = deque([_NO_DELAYS] * SECONDS_JUDGED, maxlen=SECONDS_JUDGED)
        self._slow_at_us: int | None = None
        self._recovery_us = SHORTEST_RECOVERY_US
        self.cause = ""  # empty unless this node is slow
        self.delays = _NO_DELAYS  # for the others to compare theirs with

    @property
    def is_disk_in_doubt(self) -> bool:
        return any(each.disk_us > NOTICEABLE_US // 2 for each in (self._worst, *self._seconds))

    def beat(self, loop_lag_us: int) -> None:
        now_us, others = self._clock.monotonic_us(), self._other_members()
        sample = loop_lag_us, self._replicas.take_longest_sync_us(), self._links_us(now_us, others)
        self._worst = Delays(*map(max, self._worst, sample))
        if now_us - self._second_began_us < SECOND_US:
            return
        latest, self._worst, self._second_began_us = self._worst, _NO_DELAYS, now_us
        self._seconds.append(latest)
        usual = Delays(*map(median_low, zip(*self._seconds, strict=True)))
        # Nodes do not measure over the same seconds. So each publishes its worse figure and judges
        # itself by its better one, and none stands out when all slow down or recover at once.
        self.delays = Delays(*map(max, usual, latest))
        self._judge(now_us, Delays(*map(min, usual, latest)), others)
        # An idle disk shows no delay and would pass for a fast one, so it is probed with a sync.
        if self.is_disk_in_doubt or any(each.is_disk_in_doubt for each in others.values()):
            self._replicas.probe_disk()

    def _other_members(self) -> dict[NodeId, PeerStatus]:
        """The other reachable nodes that hold replicas and whose release measures delays."""
        cluster_map, me = self._identity.cluster_map, self._identity.node
        if cluster_map is None or not self._identity.replicas:
            return {}
        return {
            node: status
            for node, status in self._topology.live()
            if node != me and status.replicas and status.delays is not None
        }

    def _links_us(self, now_us: int, others: dict[NodeId, PeerStatus]) -> int:
        """The round trip to the nearer half of its groups' other nodes, as a commit takes."""
        own = self._topology.statuses[self._topology.me]
        # An echoed timestamp waits up to a heartbeat at each end, which is subtracted. One from
        # before this process started is ignored.
        round_trips_us = [
            max(now_us - status.echo_us - 2 * self._heartbeat_us, 0)
            for status in others.values()
            if status.echo_us is not None and self._started_us <= status.echo_us <= now_us
            if shares_a_group(own, status)
        ]
        return median_low(round_trips_us or [0])

    def _judge(self, now_us: int, own: Delays, others: dict[NodeId, PeerStatus]) -> None:
        well_for_us = RELAPSE_US if self._slow_at_us is None else now_us - self._slow_at_us
        if cause := self._find_cause(own, others):
            if not self.cause:
                doubled_us = min(2 * self._recovery_us, LONGEST_RECOVERY_US)
                self._recovery_us = doubled_us if well_for_us < RELAPSE_US else SHORTEST_RECOVERY_US
                log.warning("this node is slow", cause=cause)
            self.cause, self._slow_at_us = cause, now_us
        elif self.cause and well_for_us >= self._recovery_us:
            self.cause = ""
            log.info("this node is no longer slow")

    def _find_cause(self, own: Delays, others: dict[NodeId, PeerStatus]) -> str:
        theirs = [status.delays for status in others.values() if status.delays is not None]
        for kind, cause in enumerate(_CAUSES if theirs else ()):
            bar_us = max(NOTICEABLE_US, FACTOR * median_low(each[kind] for each in theirs))
            # The bar is lower for a node that is slow already, so that one near it does not flap.
            if own[kind] > (bar_us // 2 if self.cause else bar_us):
                return cause.format(own[kind] / SECOND_US)
        return ""
