"""Counts the tasks that a grant has started, and how late they were, for the node's metrics."""

from collections import Counter, defaultdict

from raftsched.core.monitoring.activity import Activity, Histogram, QueueName
from raftsched.core.tasks.commands import Leased
from raftsched.core.tasks.records import State
from raftsched.core.tasks.spec import decode_spec
from raftsched.node.cluster.dispatch_policy import DispatchPolicy

_RUNNING = State.RUNNING


def measure_starts(
    granted: list[list[Leased]], cluster_us: int, policy: DispatchPolicy
) -> dict[QueueName, Activity]:
    """A task that was submitted after its due time is late from its submission."""
    started: defaultdict[QueueName, Activity] = defaultdict(Activity)
    batches = Counter(
        [(r.spec, r.due_us, r.created_us, r.state) for own in granted for _, r in own]
    )
    for (encoded, due_us, created_us, state), count in batches.items():
        if state is _RUNNING:
            name = (spec := decode_spec(encoded)).tenant, spec.queue
            activity, late_us = started[name], max(cluster_us - max(due_us, created_us), 0)
            activity.started += count
            activity.late += count * (late_us > policy.lateness_budget_us(*name))
            activity.lateness = activity.lateness or Histogram()
            activity.lateness.observe(late_us, count)
    return started
