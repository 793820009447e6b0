"""Prints the cluster's status, its plans and the results of `verify`, as tables or JSON."""

from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from raftsched.cli.common.output import format_duration, print_fields, print_json, print_table
from raftsched.limits import KIB, MIB

if TYPE_CHECKING:
    from raftsched.client.cluster.status import (
        ClusterPolicy,
        ClusterStatus,
        GroupStatus,
        GroupVerification,
        Move,
        Split,
        Verification,
    )


MILLISECOND = timedelta(milliseconds=1)


def print_status(status: "ClusterStatus", as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    fields: dict[str, object] = {"Cluster": status.cluster_id, "State": _verdict(status)}
    if status.policy is not None:
        fields["Policy"] = describe_policy(status.policy)
        fields |= {"Splits": describe_splitting(status.policy), "Format": status.format_version}
    fields["Seen from"] = status.node_id
    notices = (("Notice", notice) for notice in key_notices(status.partitions))
    print_fields(fields, *(("Alarm", alarm) for alarm in status.alarms), *notices)
    click.echo()
    print_nodes(status)
    if groups := _groups(status):
        click.echo()
        print_groups(groups)
    if status.moves:
        click.echo()
        print_moves(status.moves, with_progress=True)
    if status.splits:
        click.echo()
        print_splits(status.splits, with_progress=True)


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


def print_splits(splits: "list[Split]", *, with_progress: bool) -> None:
    def row(split: "Split") -> list[object]:
        copied = f" {split.copied_percent}%" if split.stage == "copying" else ""
        stage = [split.stage + copied] if with_progress else []
        slots = f"{split.first_slot}-{split.last_slot}"
        return [split.partition, split.new_partition, slots, *stage]

    headings = ["splitting", "new partition", "its slots", *(["stage"] if with_progress else [])]
    print_table(headings, map(row, splits))


def key_notices(partitions: "list[GroupStatus]") -> Iterator[str]:
    for each in partitions:
        for found, how, what in (each.hot_key, "hot", "writes"), (each.large_key, "large", "data"):
            if found is not None:
                yield (
                    f"Partition {each.id} is {how} because the key {found.key!r} of tenant"
                    f" {found.tenant!r} has {found.percent}% of its {what}; no split can part a key"
                )


def describe_splitting(policy: "ClusterPolicy") -> str:
    if not policy.auto_split:
        return "by hand"
    return f"for new nodes, and above {_size(policy.split_above_bytes)}"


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
            None if group.stored_bytes is None else _size(group.stored_bytes),
            group.leader_node_id or "none",
            group.term,
            "  ".join(f"{r.node_id}:{r.role}@{r.applied_index}" for r in group.replicas),
        ]
        for group in groups
    )
    headings = ["partition", "slots", "size", "leader", "term", "replicas (node:role@applied)"]
    print_table(headings, rows)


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


def _size(size: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB":
        if size < KIB:
            return f"{round(size, 1):g} {unit}"
        size /= KIB
    return f"{round(size, 1):g} TiB"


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
