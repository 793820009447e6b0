"""The clocks that a partition's leader uses, each as certain as its purpose needs.

Tasks start by `cluster_us`, log entries carry `stamp_us`, and `trusted_us` decides timeouts and
deletions. timing/cluster_time.py derives them from the voters' clocks.
"""

import asyncio

from raftsched.core.machine.transaction import read_serials
from raftsched.errors import Unavailable
from raftsched.node.replication.group import Group
from raftsched.timing.clock import ceil_ms


class LeaderTime:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._host = group.host
        self._clock = group.host.env.clock
        self._coasting_base_us = read_serials(group.store).stamp_us - self._clock.monotonic_us()
        self.lead_us = group.host.env.tuning.lead_us

    def cluster_us(self) -> int | None:
        """The latest time that a majority of clocks has passed. Tasks start by this alone."""
        return self._host.peers.clocks.cluster_time_us(self._group.voter_nodes)

    def horizon_ms(self, cluster_us: int) -> int:
        """Tasks that are due by then may be fired and leased."""
        return ceil_ms(cluster_us + self.lead_us)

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

    async def require_agreement(self) -> None:
        if self.agreed_us() is None:
            await asyncio.sleep(2 * self._host.env.tuning.timeouts.heartbeat_s)
        if self.agreed_us() is None:
            raise Unavailable(
                "the time cannot be told while no majority of clocks agrees", "CLOCKS_DISAGREE"
            )
