"""`raftctl cluster recover`: shows what a lost majority costs, asks, and then recovers."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from raftsched.cli.common.exits import Failure, require_consent
from raftsched.cli.common.invocation import Command, Invocation, pass_invocation
from raftsched.cli.common.output import format_cell, note, print_json, printable, progress
from raftsched.errors import RaftschedError

if TYPE_CHECKING:
    from raftsched.client.cluster.recovery import LostGroup, RecoveryPlan

_PROBE_S = 1


@click.command(cls=Command)
@click.option("--dry-run", is_flag=True, help="Only say what would be lost.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@pass_invocation
def recover(invocation: Invocation, dry_run: bool, yes: bool) -> None:
    """Go on without a majority that is lost for good.

    Acknowledged writes may be lost, and the lost nodes can never return. Start every node that
    still has its data first.
    """
    with progress("Asking the surviving nodes"):
        plan = invocation.client.plan_recovery()
    if not plan.lost_groups:
        raise Failure("Every group has a majority of its replicas, so there is nothing to recover")
    _refuse_if_a_lost_node_answers(invocation, plan)
    for line in _describe(plan):
        click.echo(printable(line), err=invocation.json)
    if not dry_run:
        if not yes:
            require_consent("Are they lost for good, and may this be lost?", "Nothing was changed.")
        with progress("Recovering"):
            invocation.client.recover_cluster(plan)
        note("Recovered. Start new nodes with empty directories to regain the replicas.")
    if invocation.json:
        print_json(
            {
                "recovered": not dry_run,
                "lost_nodes": plan.lost_nodes,
                "lost_groups": plan.lost_groups,
            }
        )


def _refuse_if_a_lost_node_answers(invocation: Invocation, plan: "RecoveryPlan") -> None:
    """Tries every endpoint, in case a node that seems lost is only cut off.

    The survivors cannot tell a dead node from one across a network split, but this machine may
    reach it.
    """
    from raftsched.client.clients import Client

    for endpoint in invocation.settings.endpoints:
        arguments = invocation.settings.arguments
        arguments.update(endpoints=endpoint, timeout=_PROBE_S)
        with suppress(RaftschedError), Client(**arguments) as client:
            node_id = client.cluster_status().node_id
            if any(node.id == node_id for node in plan.lost_nodes):
                raise Failure(
                    f"Node {node_id} answers at {endpoint}, so it is cut off and not lost."
                    " Mend the network, or stop that node for good"
                )


def _describe(plan: "RecoveryPlan") -> Iterator[str]:
    yield "These have lost their majority:"
    for group in plan.lost_groups:
        yield f"  {f'partition {group.id}' if group.id else 'the catalog'}: {_loss(group)}"
        for node_id in group.stopped_node_ids:
            yield f"    Its stopped replica on node {node_id} will be deleted."
    yield "Tasks submitted since may be gone. Tasks finished or cancelled since may run again."
    yield "At-most-once tasks that may have started since become dead letters instead."
    if any(group.id == 0 for group in plan.lost_groups):
        yield "Tokens revoked since may work again: check `raftctl token list` afterwards."
    if plan.lost_nodes:
        yield "These nodes will be fenced, and can never return:"
    for node in plan.lost_nodes:
        yield f"  {node.id} ({node.peer_address or 'address unknown'})"


def _loss(group: "LostGroup") -> str:
    if group.source_node_id is None:
        return "no copy is left, so EVERYTHING in it is lost"
    at_risk = "the latest changes"
    if group.complete_time is not None:
        at_risk = f"writes acknowledged after {format_cell(group.complete_time)}"
    left = f"{group.running_voters} of {group.voters} replicas left"
    return f"{left}; goes on from node {group.source_node_id}; {at_risk} may be lost"
