"""Faults that change the cluster's members. Each ends with the original nodes and replicas."""

from collections.abc import Callable
from contextlib import suppress

from jepsen.nemeses.nemesis import Injection, Nemesis, Target, names
from jepsen.rig.arguments import REFUSING
from jepsen.rig.cluster import HEAL_S, Node, client_of
from jepsen.rig.processes import wait_for
from raftsched.client.clients import Client
from raftsched.client.cluster.membership import MovePlan
from raftsched.errors import FailedPrecondition, NotFound, Unavailable

_MOVED_AWAY = "deleting a replica that has moved away"
_REMOVED = "has been removed from its cluster"


def _carry_out(
    injection: Injection,
    nodes: list[Node],
    change: Callable[[Client], MovePlan],
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Ask for a change and wait for it. A network fault may get it refused for a while."""
    with client_of(nodes, HEAL_S) as client:

        def ask() -> MovePlan | None:
            with suppress(FailedPrecondition, NotFound, Unavailable):
                return change(client)
            return None

        plan = wait_for(ask, HEAL_S, 0.3)
        meanwhile()
        try:
            client.wait_for_plan(plan or change(client), HEAL_S)
        except (TimeoutError, FailedPrecondition, NotFound, Unavailable) as error:
            injection.cluster.recorder.incident(f"a change of members was not carried out: {error}")


def _id_of(node: Node) -> str:
    status = wait_for(node.status, HEAL_S)
    return status.node_id if status else ""


def _crash_one_of(injection: Injection, parties: list[Node]) -> None:
    injection.hold(0, 1.5)
    victim = injection.random.choice(parties)
    injection.detail += f"; {victim.name} killed meanwhile"
    victim.kill(may_be_dead=victim is parties[0])
    injection.hold(0, 1.5)
    if injection.cluster.start([victim]):  # It fails to start if it has been removed by now.
        victim.kill(may_be_dead=victim is parties[0])


def _replace(injection: Injection, old: Node, new: Node) -> str:
    """Replace one node with another. Returns the old node's log line on deleting its data."""
    cluster, log_start, old_id = injection.cluster, old.log_end, _id_of(old)
    others = [node for node in cluster.nodes if node not in (old, new)]
    cluster.start([new])
    # The old node may be killed and its replicas taken for dead, so the new one must join first.
    wait_for(
        lambda: (
            (seen := new.status()) and any(n.member and n.id == seen.node_id for n in seen.nodes)
        ),
        HEAL_S,
    )
    _carry_out(
        injection,
        others,
        lambda client: client.remove_node(old_id),
        meanwhile=lambda: _crash_one_of(injection, [old, new, *others]),
    )
    old.kill(may_be_dead=True)
    old.wipe()
    return old.find(_MOVED_AWAY, log_start)


def _move_there_and_back(injection: Injection) -> None:
    node, spare = injection.any_node(), injection.cluster.spare
    injection.detail = f"from {node.name} to {spare.name} and back"
    deletions = [_replace(injection, node, spare), _replace(injection, spare, node)]
    injection.evidence = max(deletions)


def _remove_dead(injection: Injection) -> None:
    cluster, node = injection.cluster, injection.any_node()
    injection.detail, node_id, log_start = node.name, _id_of(node), node.log_end
    node.kill()
    others = [other for other in cluster.nodes if other is not node]
    _carry_out(injection, others, lambda client: client.remove_node(node_id))
    cluster.start([node])
    wait_for(lambda: not node.is_running, HEAL_S)
    if node.find(REFUSING, log_start):
        injection.evidence = node.find(_REMOVED, log_start)
    node.kill(may_be_dead=True)
    node.wipe()
    cluster.start([node])
    cluster.wait_until_whole([])


def _shrink_and_grow(injection: Injection) -> None:
    nodes = injection.cluster.nodes
    fewer = injection.random.choice(range(1, len(nodes), 2))
    injection.detail = f"{fewer} of {names(nodes)}"
    log_starts = [node.log_end for node in nodes]
    _carry_out(injection, nodes, lambda client: client.configure_cluster(replicas=fewer))
    injection.hold(1, 3)
    _carry_out(injection, nodes, lambda client: client.configure_cluster(replicas=len(nodes)))
    injection.evidence = max(map(Node.find, nodes, [_MOVED_AWAY] * len(nodes), log_starts))


NEMESES = [
    Nemesis("member-move", Target.NODES, _move_there_and_back),
    Nemesis("member-dead", Target.NODES, _remove_dead),
    Nemesis("member-replicas", Target.NODES, _shrink_and_grow),
]
