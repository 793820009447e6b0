"""The clocks that a partition's leader uses, each as certain as its purpose needs.

Tasks start by `cluster_us`, log entries carry `stamp_us`, and `trusted_us` decides timeouts and
deletions. timing/cluster_time.py derives them from the voters' clocks.
"""

import asyncio

from raftsched.core.machine.transaction import read_serials
from raftsched.core.tasks.commands import Leased
from raftsched.errors import Unavailable
from raftsched.limits import MILLISECOND_US, SECOND_US
from raftsched.node.replication.group import Group
from raftsched.timing.clock import ceil_ms

# Work is done earlier to make up for a round trip between these lengths. The lead covers a shorter
# one, and a longer one is more likely a fault than a distance.
SHORT_ROUND_TRIP_US = 20 * MILLISECOND_US
LONG_ROUND_TRIP_US = 250 * MILLISECOND_US
MEASURE_EVERY_US = 100 * MILLISECOND_US


class LeaderTime:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._host = group.host
        self._clock = group.host.env.clock
        self._coasting_base_us = read_serials(group.store).stamp_us - self._clock.monotonic_us()
        # Horizons are rounded up to a millisecond, which must not take a lease past the lead.
        self.lead_us = max(group.host.env.tuning.lead_us - MILLISECOND_US, 0)
        self._round_trip_us = self._measure_at_us = 0
        self._leases_show_at_us = 0  # by the monotonic clock

    def cluster_us(self) -> int | None:
        """The latest time that a majority of clocks has passed. Tasks start by this alone."""
        return self._host.peers.clocks.cluster_time_us(self._group.voter_nodes)

    def horizon_ms(self, cluster_us: int) -> int:
        """Tasks that are due by then may be fired and leased.

        A lease that is proposed now takes a round trip to commit, and the lead counts from then.
        """
        return ceil_ms(cluster_us + self.lead_us + self.round_trip_us())

    def round_trip_us(self) -> int:
        """The time to hear back from a majority of the voters, or 0 if they are near."""
        if (now_us := self._clock.monotonic_us()) >= self._measure_at_us:
            self._measure_at_us = now_us + MEASURE_EVERY_US
            self._round_trip_us = self._measure_round_trip_us()
        return self._round_trip_us

    def note_leases(self, granted: list[list[Leased]], cluster_us: int) -> None:
        """Call this when leases have been applied; see `hide_early_leases`."""
        due_us = max([record.due_us for own in granted for _, record in own], default=0)
        if (early_us := due_us - ceil_ms(cluster_us + self.lead_us) * 1000) > 0:
            show_at_us = self._clock.monotonic_us() + early_us
            self._leases_show_at_us = max(self._leases_show_at_us, show_at_us)

    async def hide_early_leases(self) -> None:
        """Holds an answer until no lease that it may reflect is further ahead than the lead.

        It waits only after a commit that was quicker than the measured round trip.
        """
        if (early_us := self._leases_show_at_us - self._clock.monotonic_us()) > 0:
            await asyncio.sleep(early_us / SECOND_US)

    def agreed_us(self) -> int | None:
        """The present, or None unless a majority of clocks agrees on it."""
        agreed_us = self._host.peers.clocks.agreed_time_us(self._group.voter_nodes)
        if agreed_us is not None:
            self._coasting_base_us = agreed_us - self._clock.monotonic_us()
        return agreed_us

    def trusted_us(self) -> int | None:
        """The agreed time, or None if this clock has jumped. Use it for what cannot be undone."""
        return None if self._host.jumps.has_jumped() else self.agreed_us()

    def stamp_us(self) -> int:
        """The time for a log entry. While clocks disagree, it runs on from the last agreed time."""
        if (agreed_us := self.agreed_us()) is None:
            # A new leader runs on from the last entry's time, which may be days old, so the cluster
            # time is a lower bound.
            return max(self._coasting_base_us + self._clock.monotonic_us(), self.cluster_us() or 0)
        return agreed_us

    def _measure_round_trip_us(self) -> int:
        # Each of two nodes sees the other's clock behind by the delay one way. In the sum of the
        # two views, any real difference between the clocks cancels out.
        topology, clocks = self._host.topology, self._host.peers.clocks
        voters = self._group.voter_nodes
        trips_us = [0]  # to this node itself
        for node in voters:
            if node != topology.me and (status := topology.statuses.get(node)):
                ours_us, theirs_us = clocks.ahead_us(node), status.clocks_ahead_us.get(topology.me)
                if ours_us is not None and theirs_us is not None:
                    trips_us.append(-ours_us - theirs_us)
        if len(trips_us) <= len(voters) // 2:
            return 0
        trip_us = sorted(trips_us)[len(voters) // 2]
        return trip_us if SHORT_ROUND_TRIP_US <= trip_us <= LONG_ROUND_TRIP_US else 0

    async def require_agreement(self) -> None:
        if self.agreed_us() is None:
            await asyncio.sleep(2 * self._host.env.tuning.timeouts.heartbeat_s)
        if self.agreed_us() is None:
            raise Unavailable(
                "the time cannot be told while no majority of clocks agrees", "CLOCKS_DISAGREE"
            )
