"""The conditions under which a queue or a node raises an alert."""

from collections.abc import Iterator, Mapping
from datetime import timedelta

from raftsched import limits
from raftsched.core.catalog.alerts import AlertKind
from raftsched.core.monitoring.activity import Activity, QueueName
from raftsched.core.monitoring.queue_scans import Backlog
from raftsched.core.ordering.queries import OrderSummary
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.cluster.topology import Topology
from raftsched.node.identity import node_name
from raftsched.node.network.router import group_name

Found = tuple[tuple[str, str, AlertKind], str]  # an alert's name, and its summary

LATE_SHARE = 0.01
FEWEST_ATTEMPTS = 20  # With fewer, the failure rate is not judged.


def of_queues(
    policy: DispatchPolicy,
    recent: Mapping[QueueName, Activity],
    backlogs: Mapping[QueueName, Backlog],
) -> Iterator[Found]:
    for name in dict.fromkeys([*recent, *backlogs]):
        activity, backlog = recent.get(name, Activity()), backlogs.get(name, Backlog())
        settings, budget_us = policy.queue(*name), policy.lateness_budget_us(*name)
        budget = f"its budget is {budget_us / limits.SECOND_US:g} s"
        if settings.paused:
            pass
        elif backlog.oldest_age_us > budget_us:
            age = timedelta(seconds=backlog.oldest_age_us // limits.SECOND_US)
            yield (*name, AlertKind.LATE), f"{backlog.queued} due, the oldest for {age}; {budget}"
        elif activity.late > LATE_SHARE * activity.started:
            yield (
                (*name, AlertKind.LATE),
                f"{activity.late} of {activity.started} started late; {budget}",
            )
        attempts, share = activity.failed + activity.succeeded, settings.failure_budget
        allowed = attempts * (limits.DEFAULT_FAILURE_BUDGET if share is None else share)
        if attempts >= FEWEST_ATTEMPTS and activity.failed > allowed:
            yield (
                (*name, AlertKind.FAILURE_RATE),
                f"{activity.failed} of {attempts} attempts failed",
            )


def of_ordered_queues(summaries: Mapping[QueueName, OrderSummary]) -> Iterator[Found]:
    for name, each in summaries.items():
        if each.held_keys == 1:
            summary = f"the dead letter {each.dead_letters[0]} holds its key"
            yield (*name, AlertKind.HELD_KEYS), summary
        elif each.held_keys:
            count = f"{each.held_keys}{' or more' * each.is_capped}"
            summary = f"{count} dead letters hold their keys, such as {each.dead_letters[0]}"
            yield (*name, AlertKind.HELD_KEYS), summary


def of_nodes(topology: Topology) -> Iterator[Found]:
    statuses = dict(topology.live())
    for member in topology.map.members:
        name, status = node_name(member.node), statuses.get(member.node)
        if status is None:
            yield ("", name, AlertKind.NODE_LOST), f"it cannot be reached at {member.peer_address}"
            continue
        if status.clock_skewed:
            most_ms = limits.MAX_CLOCK_SKEW_US // 1000
            yield (
                ("", name, AlertKind.CLOCK_SKEW),
                f"its clock is over {most_ms} ms from most others",
            )
        if status.disk_nearly_full:
            yield ("", name, AlertKind.LOW_DISK), "its disk is nearly full, so it refuses new work"
        if topology.map.format_version < 2:
            continue  # Release 0.1.0 could not apply an alert of the kinds below.
        if status.slowness:
            yield ("", name, AlertKind.SLOW_NODE), f"its {status.slowness}"
        if damaged := [group for group, each in status.replicas.items() if each.is_damaged]:
            groups = ", ".join(map(group_name, damaged))
            yield ("", name, AlertKind.DAMAGED_REPLICA), f"its files of {groups} are damaged"
