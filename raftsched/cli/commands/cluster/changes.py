"""`raftctl cluster rebalance`, `configure` and `wait`."""

from datetime import timedelta
from typing import Any

import click

from raftsched import limits
from raftsched.cli.commands.cluster.moves import follow_plan, plan_options, timeout_option, watching
from raftsched.cli.commands.cluster.printers import describe_policy, print_status
from raftsched.cli.common.exits import require_consent
from raftsched.cli.common.invocation import Command, Invocation, pass_invocation
from raftsched.cli.common.parameters import Parsed, parse_duration, parse_size


def _parse_duration_or_never(text: str) -> timedelta:
    return timedelta() if text.strip().lower() == "never" else parse_duration(text)


def _parse_rate(text: str) -> int:
    return parse_size(text.strip().removesuffix("/s"))


@click.command(cls=Command)
@plan_options
@pass_invocation
def rebalance(invocation: Invocation, /, **waiting: Any) -> None:
    """Spread replicas over zones and even them out over the nodes.

    The cluster does this by itself, unless it is configured with --no-auto-rebalance.
    """
    plan = invocation.client.rebalance(dry_run=waiting["dry_run"])
    follow_plan(invocation, plan, "The replicas are even.", **waiting)


@click.command(cls=Command)
@click.option("--replicas", type=click.Choice(limits.REPLICA_COUNTS), help="Copies of each group.")
@click.option(
    "--auto-rebalance/--no-auto-rebalance",
    default=None,
    help="Whether a node that joins is given replicas without `cluster rebalance`.",
)
@click.option(
    "--replace-dead-after",
    type=Parsed("duration", _parse_duration_or_never),
    help="Build a silent node's replicas elsewhere after this long, or never.",
)
@click.option(
    "--move-rate",
    type=Parsed("size/s", _parse_rate),
    help="How fast a node may send and receive checkpoints, such as 64MiB/s.",
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask before keeping fewer copies.")
@plan_options
@pass_invocation
def configure(
    invocation: Invocation,
    /,
    replicas: int | None,
    auto_rebalance: bool | None,
    replace_dead_after: timedelta | None,
    move_rate: int | None,
    yes: bool,
    **waiting: Any,
) -> None:
    """Change how replicas are placed and moved. What is not given stays as it is."""
    client = invocation.client
    if replicas and not (yes or waiting["dry_run"]):
        before = client.configure_cluster(dry_run=True).policy.replicas
        if replicas < before:
            require_consent(f"Keep only {replicas} of the {before} copies of each partition?")
    plan = client.configure_cluster(
        replicas=replicas,
        auto_rebalance=auto_rebalance,
        replace_dead_after=replace_dead_after,
        move_bytes_per_s=move_rate,
        dry_run=waiting["dry_run"],
    )
    # A new move rate is often set while replicas move, so do not wait for those moves.
    waiting["no_wait"] |= bool(plan.moves) and replicas is None and not auto_rebalance
    follow_plan(invocation, plan, f"Policy: {describe_policy(plan.policy)}.", **waiting)


@click.command(cls=Command)
@click.option(
    "--nodes", type=click.IntRange(1), metavar="N", help="Wait for this many, gateways included."
)
@timeout_option
@pass_invocation
def wait(invocation: Invocation, nodes: int | None, timeout: timedelta | None) -> None:
    """Wait until every node is ready and no replica is moving.

    Then any one node may be stopped.
    """
    client = invocation.client
    with watching({move.group for move in client.cluster_status().moves}) as watcher:
        status = client.wait_until_settled(timeout, nodes=nodes or 0, watcher=watcher)
    print_status(status, invocation.json)
