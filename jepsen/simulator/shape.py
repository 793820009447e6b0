"""`Shape`: the size and tuning of a simulated cluster, and the speed of its network and disks."""

from dataclasses import dataclass, field
from random import Random

from jepsen.simulator.mix import Mix
from raftsched.consensus import Timeouts
from raftsched.core.splits.division import STEP_ROWS
from raftsched.limits import KIB
from raftsched.node.environment import Tuning


@dataclass(frozen=True)
class Shape:
    nodes: int = 3
    replicas: int = 3
    partitions: int = 1
    # If set, an operator changes the members, and asks for no fewer replicas than this.
    elastic_down_to: int | None = None
    splits_up_to: int = 0  # An operator splits partitions until there are this many.
    split_step_rows: int = STEP_ROWS  # Few rows make a copy last, so that writes overtake it.
    network_delay_s: float = 0.001  # This delay and the next are means.
    sync_delay_s: float = 0.002
    lease_s: float = 1.5
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def fewest_replicas(self) -> int:
        return self.elastic_down_to or self.replicas

    @staticmethod
    def draw(random: Random, mix: Mix) -> "Shape":
        nodes, replicas = random.choices([(1, 1), (3, 3), (5, 3), (5, 5)], [1.5, 7, 0.5, 1])[0]
        # Runs are cheaper when there are few heartbeats per election timeout.
        timeouts = random.choices(
            [Timeouts(0.25, 0.6), Timeouts(0.2, 0.5), Timeouts()], [6, 4, 0.5]
        )
        # These features have work to do between partitions.
        is_spread = any(feature in mix for feature in ("functions", "limits", "graphs"))
        return Shape(
            nodes,
            replicas,
            partitions=random.choice([1, 2, 2] if is_spread else [1, 1, 1, 2]),
            elastic_down_to=(
                min(replicas, random.choice([1, 3, 3])) if "membership" in mix else None
            ),
            splits_up_to=random.randint(3, 5) if "splits" in mix else 0,
            split_step_rows=random.choice([1, 5, STEP_ROWS]),
            network_delay_s=random.choice([0.0002, 0.002, 0.015]),
            sync_delay_s=random.choice([0.0005, 0.005, 0.025]),
            lease_s=random.choice([1, 1, 2]),
            # These are so small that a few dozen tasks cause trims, checkpoints and timer wheel
            # reloads.
            tuning=Tuning(
                timeouts[0],
                log_bytes=random.choice([4 * KIB, 64 * KIB]),
                log_entries=random.choice([4, 12, 40]),
                wheel_timers=random.choice([1, 3, 100]),
                scrub_rest_s=0.5,
            ),
        )
