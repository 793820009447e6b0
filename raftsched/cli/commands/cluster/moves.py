"""What the commands that move replicas or split partitions share: their options, and waiting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import click

from raftsched.cli.commands.cluster.printers import print_moves, print_splits
from raftsched.cli.common.exits import Failure
from raftsched.cli.common.invocation import Invocation
from raftsched.cli.common.output import note, print_json, progress
from raftsched.cli.common.parameters import DURATION

if TYPE_CHECKING:
    from raftsched.client.cluster.membership import MovePlan
    from raftsched.client.cluster.status import ClusterStatus, Move, Split

_F = TypeVar("_F", bound=Callable[..., Any])

timeout_option = click.option(
    "--timeout", type=DURATION, help="Stop waiting after this long, and exit with 1."
)


def plan_options(command: _F) -> _F:
    """Adds --dry-run, --no-wait and --timeout, which the command passes to `follow_plan`."""
    dry_run = click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
    no_wait = click.option("--no-wait", is_flag=True, help="Return while it is still under way.")
    return dry_run(no_wait(timeout_option(command)))


def node_id_of(invocation: Invocation, node: str) -> str:
    """A node is named by its id, its address or its peer address."""
    nodes = invocation.client.cluster_status().nodes
    found = [each.id for each in nodes if node in (each.address, each.peer_address)]
    if len(found) > 1:
        raise Failure(f"nodes {' and '.join(found)} have both had the address {node}; give an id")
    # The address that a service's processes share is none of theirs.
    host = node.rsplit(":", 1)[0]
    there = [each.address for each in nodes if each.address.startswith(f"{host}:")]
    if not found and len(there) > 1:
        raise Failure(f"there is no node {node!r}; those on its host are {', '.join(there)}")
    return found[0] if found else node


def follow_plan(
    invocation: Invocation,
    plan: "MovePlan",
    done: str,
    *,
    dry_run: bool,
    no_wait: bool,
    timeout: timedelta | None,
) -> None:
    """Prints the plan and, unless told otherwise, waits for it and prints `done`."""
    if invocation.json:
        print_json(plan)
    else:
        if plan.moves:
            print_moves(plan.moves, with_progress=False)
        if plan.splits:
            print_splits(plan.splits, with_progress=False)
    if dry_run:
        note(f"{_summary(plan, 'would move', 'would be added')}. Nothing was changed.")
    elif no_wait:
        summary = _summary(plan, "are moving", "will be added")
        note(f"{summary}; `raftctl cluster status` shows how far.")
    else:
        with watching(plan.moves, plan.splits) as watcher:
            invocation.client.wait_for_plan(plan, timeout, watcher)
        note(done)


def _summary(plan: "MovePlan", move: str, add: str) -> str:
    moves = f"{len(plan.moves)} groups {move}"
    splits = f"{len(plan.splits)} partition{'s' * (len(plan.splits) > 1)} {add}"
    return moves if not plan.splits else f"{moves}, and {splits}" if plan.moves else splits


@contextmanager
def watching(
    moves: "list[Move]", splits: "list[Split]"
) -> Iterator[Callable[["ClusterStatus"], None]]:
    """Shows how far these moves and splits are, and each alarm that may be holding them up."""
    groups, children = {move.group for move in moves}, {split.new_partition for split in splits}
    told: set[str] = set()

    def watcher(status: "ClusterStatus") -> None:
        moving = [move for move in status.moves if move.group in groups]
        copied = sum(move.copied_bytes / move.total_bytes for move in moving if move.total_bytes)
        moved = len(groups) - len(moving) + min(copied, 0.99 * len(moving))
        percents = [each.copied_percent for each in status.splits if each.new_partition in children]
        split = sum(child <= len(status.partitions) for child in children) + 0.0099 * sum(percents)
        advance(moved + split)
        # A group briefly has no leader during a hand-over, so that alarm is not shown.
        for alarm in (each for each in status.alarms if not each.startswith("no leader")):
            if alarm not in told:
                told.add(alarm)
                note(f"Alarm: {alarm}")

    title = "Splitting" if children else "Moving replicas" if groups else "Waiting"
    with progress(title, len(groups) + len(children) or None) as advance:
        try:
            yield watcher
        except TimeoutError as error:
            raise Failure(f"{error}; the cluster carries on by itself") from None
