"""The kinds of time that a partition's leader goes by."""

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
        """What a majority of clocks has passed. Tasks start by this alone."""
        return self._host.peers.clocks.cluster_time_us(self._group.voter_nodes)

    def horizon_ms(self, cluster_us: int) -> int:
        """Tasks that are due by then may be fired and leased."""
        return ceil_ms(cluster_us + self.lead_us)

    def agreed_us(self) -> int | None:
        agreed_us = self._host.peers.clocks.agreed_time_us(self._group.voter_nodes)
        if agreed_us is not None:
            self._coasting_base_us = agreed_us - self._clock.monotonic_us()
        return agreed_us

    def trusted_us(self) -> int | None:
        """The time, if it is sure enough to destroy something by."""
        return None if self._host.jumps.has_jumped() else self.agreed_us()

    def stamp_us(self) -> int:
        """The time for a log entry. While the clocks disagree it coasts on monotonic time."""
        if (agreed_us := self.agreed_us()) is None:
            # A new leader coasts from the last entry, which may be days old.
            return max(self._coasting_base_us + self._clock.monotonic_us(), self.cluster_us() or 0)
        return agreed_us

    async def require_agreement(self) -> None:
        if self.agreed_us() is None:
            await asyncio.sleep(2 * self._host.env.tuning.timeouts.heartbeat_s)
        if self.agreed_us() is None:
            raise Unavailable(
                "the time cannot be told while no majority of clocks agrees", "CLOCKS_DISAGREE"
            )
