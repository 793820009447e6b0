"""The node-wide services that every replica and leader on a node shares."""

from dataclasses import dataclass, field

from raftsched.core.catalog.cluster_map import NodeId
from raftsched.node.cluster.settings_cache import SettingsCache
from raftsched.node.cluster.topology import Topology
from raftsched.node.environment import Environment
from raftsched.node.leader.leasing.rooms import Rooms
from raftsched.node.leader.leasing.roster import Roster
from raftsched.node.monitoring.meters import Meters
from raftsched.node.network.calls import Calls
from raftsched.node.network.peers import Peers
from raftsched.node.network.pushes import Pushes
from raftsched.node.replication.rounds import Rounds
from raftsched.node.ticker import Ticker
from raftsched.timing.cluster_time import JumpDetector


@dataclass(frozen=True)
class Host:
    env: Environment
    peers: Peers
    calls: Calls
    pushes: Pushes
    topology: Topology
    jumps: JumpDetector
    settings: SettingsCache
    meters: Meters
    rounds: Rounds
    ticker: Ticker
    roster: Roster
    rooms: Rooms
    # When each peer's latest status came, by the monotonic clock.
    status_heard_us: dict[NodeId, int] = field(default_factory=dict)
    # The zones of stored schedules that this node's tzdata has been found to lack.
    missing_zones: set[str] = field(default_factory=set)
