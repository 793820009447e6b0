"""Faults that kill a node at a chosen point in its disk writes, such as just before a sync."""

from functools import partial

from jepsen.nemeses.nemesis import Injection, Nemesis, Target
from jepsen.rig.arguments import CRASHING, LOG_ENTRIES
from jepsen.rig.cluster import Node
from jepsen.rig.controls import CrashPoint
from jepsen.rig.processes import wait_for

PATIENCE_S = 20
_IN_A_CHECKPOINT = {
    CrashPoint.MID_TRANSFER,
    CrashPoint.BEFORE_INSTALL,
    CrashPoint.MID_INSTALL,
    CrashPoint.AFTER_INSTALL,
}


def _crash(point: CrashPoint, injection: Injection) -> None:
    node = injection.any_node()
    injection.detail, log_start = node.name, node.log_end
    if point in _IN_A_CHECKPOINT:
        node.kill()
        _let_fall_behind(next(other for other in injection.cluster.nodes if other is not node))
    node.controls.crash_point = point
    node.start()
    wait_for(lambda: not node.is_running, PATIENCE_S)
    node.pause()  # If it is still running, it must not crash after its log has been read.
    injection.evidence = node.find(CRASHING, log_start)
    node.kill(may_be_dead=bool(injection.evidence))
    node.controls.crash_point = None
    injection.cluster.start([node])


def _let_fall_behind(observer: Node) -> None:
    """Wait until some log has been trimmed past all that the absent node has."""
    first: dict[int, int] = {}

    def has_moved_on() -> bool:
        status = observer.status()
        for group in status.partitions if status else ():
            index = max(replica.applied_index for replica in group.replicas)
            if index - first.setdefault(group.id, index) > 1.25 * LOG_ENTRIES:
                return True
        return False

    wait_for(has_moved_on, PATIENCE_S, 0.2)


NEMESES = [Nemesis(f"crash-{point}", Target.NODES, partial(_crash, point)) for point in CrashPoint]
