"""A rolling upgrade, in which faults strike each mix of the two releases."""

import logging
import time
from collections.abc import Callable, Sequence
from random import Random

from jepsen.history import Fault
from jepsen.nemeses.nemesis import Nemesis
from jepsen.nemeses.schedule import strike_until
from jepsen.recorder import now_us
from jepsen.rig.cluster import HEAL_S, Cluster, Node
from jepsen.rig.processes import wait_for
from raftsched.storage.interface import FORMAT_VERSION

logger = logging.getLogger(__name__)

# These need the newest format, or guards that work only once every node has been upgraded.
_AFTER_UPGRADE = ("split", "member", "restore", "disk-old-copy", "disk-slow")


def upgrade_nodes(
    duration_s: float,
    cluster: Cluster,
    nemeses: Sequence[Nemesis],
    random: Random,
    between_rounds: Callable[[], None],
) -> None:
    """Restart each node on this checkout, and wait until the cluster uses its format."""
    bearable = [each for each in nemeses if not each.kind.startswith(_AFTER_UPGRADE)]
    for node in random.sample(cluster.nodes, len(cluster.nodes)):
        deadline = time.monotonic() + duration_s / len(cluster.nodes)
        strike_until(deadline, cluster, bearable, random, between_rounds)
        _upgrade(cluster, node)
    if not wait_for(lambda: all(map(_has_newest_format, cluster.nodes)), HEAL_S, 0.2):
        cluster.recorder.incident(f"not in format {FORMAT_VERSION} {HEAL_S} s after the upgrade")


def _upgrade(cluster: Cluster, node: Node) -> None:
    began_us, status = now_us(), node.status()
    node.terminate()
    node.release = None
    cluster.wait_until_whole([node])
    evidence = f"it was in format {status.format_version}" if status else ""
    cluster.recorder.record(Fault("upgrade", began_us, now_us(), node.name, evidence))
    logger.info("upgrade (%s): %s", node.name, evidence or "no effect")


def _has_newest_format(node: Node) -> bool:
    status = node.status()
    return status is not None and status.format_version == FORMAT_VERSION
