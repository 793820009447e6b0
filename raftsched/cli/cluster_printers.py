"""The cluster's status as tables."""

from typing import TYPE_CHECKING

import click

from raftsched.cli.output import print_fields, print_json, print_table

if TYPE_CHECKING:
    from raftsched.client.status import ClusterStatus, GroupStatus, GroupVerification, Verification


def print_status(status: "ClusterStatus", as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    print_fields(
        {"Cluster": status.cluster_id, "State": _verdict(status), "Seen from": status.node_id}
    )
    for alarm in status.alarms:
        print_fields({"Alarm": alarm})
    click.echo()
    print_nodes(status)
    if groups := _groups(status):
        click.echo()
        print_groups(groups)


def print_nodes(status: "ClusterStatus") -> None:
    rows = (
        [
            *(node.id, node.address, node.peer_address, node.zone),
            *(node.reachable, node.member, node.leaders),
            f"{node.clock_offset_s * 1000:+.0f}ms{' ALARM' if node.clock_alarm else ''}"
            if node.reachable
            else None,
        ]
        for node in status.nodes
    )
    headings = ["node", "address", "peer address", "zone", "reachable", "member", "leads", "clock"]
    print_table(headings, rows)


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
