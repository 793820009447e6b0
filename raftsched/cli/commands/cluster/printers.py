"""Prints the cluster's status, its moves and the results of `verify`, as tables or JSON."""

from datetime import timedelta
from typing import TYPE_CHECKING

import click

from raftsched.cli.common.output import format_duration, print_fields, print_json, print_table
from raftsched.limits import MIB

if TYPE_CHECKING:
    from raftsched.client.cluster.status import (
        ClusterPolicy,
        ClusterStatus,
        GroupStatus,
        GroupVerification,
        Move,
        Verification,
    )


MILLISECOND = timedelta(milliseconds=1)


def print_status(status: "ClusterStatus", as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    fields: dict[str, object] = {"Cluster": status.cluster_id, "State": _verdict(status)}
    if status.policy is not None:
        fields |= {"Policy": describe_policy(status.policy), "Format": status.format_version}
    fields["Seen from"] = status.node_id
    print_fields(fields, *(("Alarm", alarm) for alarm in status.alarms))
    click.echo()
    print_nodes(status)
    if groups := _groups(status):
        click.echo()
        print_groups(groups)
    if status.moves:
        click.echo()
        print_moves(status.moves, with_progress=True)


def print_nodes(status: "ClusterStatus") -> None:
    rows = (
        [
            *(node.id, node.address, node.peer_address, node.zone),
            node.standing or ("gateway" if node.gateway_only else "not a member"),
            *(node.reachable, node.ready, node.replicas, node.leaders, node.format_version),
            f"{round(node.clock_offset / MILLISECOND):+}ms{' ALARM' if node.clock_alarm else ''}"
            if node.reachable
            else None,
        ]
        for node in status.nodes
    )
    headings = ["node", "address", "peer address", "zone", "standing", "reachable", "ready"]
    print_table([*headings, "replicas", "leads", "format", "clock"], rows)


def print_moves(moves: "list[Move]", *, with_progress: bool) -> None:
    def row(move: "Move") -> list[object]:
        copied = f" {move.copied_bytes / MIB:.0f} of {move.total_bytes / MIB:.0f} MiB"
        stage = [move.stage + (copied if move.total_bytes else "")] if with_progress else []
        return [move.group or "catalog", move.from_node_ids, move.to_node_ids, *stage]

    print_table(["moving", "from", "to", *(["stage"] if with_progress else [])], map(row, moves))


def describe_policy(policy: "ClusterPolicy") -> str:
    dead_after = policy.replace_dead_after
    replaced = f"after {format_duration(dead_after)}" if dead_after else "by hand"
    return (
        f"{policy.replicas} replica{'s' * (policy.replicas > 1)},"
        f" evened out {'automatically' if policy.auto_rebalance else 'by hand'},"
        f" moved at up to {policy.move_bytes_per_s / MIB:g} MiB/s; dead nodes replaced {replaced}"
    )


def print_groups(groups: "list[GroupStatus]") -> None:
    rows = (
        [
            group.id or "catalog",
            f"{group.first_slot}-{group.last_slot}" if group.id else None,
            group.leader_node_id or "none",
            group.term,
            "  ".join(f"{r.node_id}:{r.role}@{r.applied_index}" for r in group.replicas),
        ]
        for group in groups
    )
    print_table(["partition", "slots", "leader", "term", "replicas (node:role@applied)"], rows)


def print_verification(verification: "Verification", as_json: bool) -> None:
    if as_json:
        print_json(verification)
        return
    rows = (
        [
            *(group.id or "catalog", _finding(group), group.index),
            "  ".join(f"{node}:{(digest or 'none')[:8]}" for node, digest in group.digests.items()),
        ]
        for group in verification.groups
    )
    print_table(["partition", "replicas", "at index", "digests (node:prefix)"], rows)


def _finding(group: "GroupVerification") -> str:
    if group.consistent:
        return "identical"
    answers = [digest for digest in group.digests.values() if digest]
    if len(set(answers)) <= 1 and len(answers) < len(group.digests):
        return f"{len(answers)} of {len(group.digests)} answered"
    return "DIFFERENT"


def _groups(status: "ClusterStatus") -> "list[GroupStatus]":
    return [status.catalog, *status.partitions] if status.catalog else status.partitions


def _verdict(status: "ClusterStatus") -> str:
    if status.cluster_id is None:
        return "not initialised; once all its nodes are listed below, run `raftctl cluster init`"
    members = [node for node in status.nodes if node.member]
    reach = f"{sum(node.reachable for node in members)} of {len(members)} nodes reachable"
    if status.available:
        return f"available, {reach}"
    groups = _groups(status)
    leaderless = sum(group.leader_node_id is None for group in groups)
    return f"UNAVAILABLE: {leaderless} of {len(groups)} groups have no leader, {reach}"
