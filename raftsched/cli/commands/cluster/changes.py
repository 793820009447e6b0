"""`raftctl cluster rebalance`, `configure` and `wait`."""

from datetime import timedelta
from typing import Any

import click

from raftsched import limits
from raftsched.cli.commands.cluster.moves import follow_plan, plan_options, timeout_option, watching
from raftsched.cli.commands.cluster.printers import (
    describe_policy,
    describe_splitting,
    print_status,
)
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
@click.option(
    "--partitions",
    type=click.IntRange(1, limits.SLOTS),
    metavar="N",
    help="Split the widest partitions until there are this many. This cannot be undone.",
)
@click.option(
    "--auto-split/--no-auto-split",
    default=None,
    help="Whether partitions split for new nodes, and when they grow large.",
)
@click.option(
    "--split-above",
    type=Parsed("size", parse_size),
    help="The size at which a partition splits by itself, such as 16GiB.",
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
    partitions: int | None,
    auto_split: bool | None,
    split_above: int | None,
    yes: bool,
    **waiting: Any,
) -> None:
    """Change how replicas are placed and partitions split. What is not given stays as it is."""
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
        partitions=partitions,
        auto_split=auto_split,
        split_above_bytes=split_above,
        dry_run=waiting["dry_run"],
    )
    # A setting is often changed while replicas move or partitions split, so do not wait for those.
    is_setting = replicas is None and partitions is None and not auto_rebalance
    waiting["no_wait"] |= bool(plan.moves or plan.splits) and is_setting
    done = f"Policy: {describe_policy(plan.policy)}."
    if auto_split is not None or split_above is not None:
        done += f" Splits: {describe_splitting(plan.policy)}."
    if partitions is not None:
        done = f"The cluster has {partitions} partitions. {done}"
    follow_plan(invocation, plan, done, **waiting)


@click.command(cls=Command)
@click.option(
    "--nodes", type=click.IntRange(1), metavar="N", help="Wait for this many, gateways included."
)
@timeout_option
@pass_invocation
def wait(invocation: Invocation, nodes: int | None, timeout: timedelta | None) -> None:
    """Wait until every node is ready and nothing is moving or splitting.

    Then any one node may be stopped.
    """
    client = invocation.client
    status = client.cluster_status()
    with watching(status.moves, status.splits) as watcher:
        status = client.wait_until_settled(timeout, nodes=nodes or 0, watcher=watcher)
    print_status(status, invocation.json)
