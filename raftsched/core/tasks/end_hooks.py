"""The one place where other features hear that a task has ended.

To add a hook, write a function and list it in `ON_END`. It is called once for a whole batch of
tasks, so a large herd costs one call and not one for each task. It runs in the middle of a state
change, so it must not move tasks itself. A hook that needs to do so appends to a list on the
transaction, such as `moved_runs`, which is worked off after the command by `_follow_up` of
`machine/partition.py`.

Limits by key count attempts, which also end when a task is retried, so they use `left_state`.
Cluster-wide limits need no hook: the leader reads the running counts that `lifecycle` keeps.
"""

from collections.abc import Callable

from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.core.tasks.spec import Spec
from raftsched.storage import keys

Tasks = list[tuple[bytes, TaskRecord]]  # each with its key
# The state is the one that the tasks end in. Their records may not show it yet.
Hook = Callable[[Transaction, Tasks, State], None]


def _tell_workflows(txn: Transaction, tasks: Tasks, state: State) -> None:
    """Have the parents and dependents of these tasks updated after the command."""
    txn.work.moved += [key for key, record in tasks if record.links is not None]


def _tell_schedules(txn: Transaction, tasks: Tasks, state: State) -> None:
    """Have each run's schedule updated after the command, or once its handlers have stopped."""
    for key, run in tasks:
        if run.incarnation:  # Only a schedule's run has one.
            # A cancel has yet to reach a parent's children, some of which may be running.
            is_cancelling = state is _CANCELLED and run.has_children and txn.format_version >= 2
            if run.stopping or run.stopping_below or is_cancelling:
                run.is_winding_down = True
            else:
                txn.moved_runs.append((key, run.incarnation, state))


_CANCELLED = State.CANCELLED  # Looking up an enum's member costs as much as a call.

ON_END: tuple[Hook, ...] = (_tell_workflows, _tell_schedules)


def ended(txn: Transaction, tasks: Tasks, state: State) -> None:
    """These tasks have finished. Tasks that were replaced are left out."""
    for hook in ON_END:
        hook(txn, tasks, state)


def restarted(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    """A task that had finished is about to run again, which undoes its end."""
    if record.is_winding_down:  # Its schedule has not heard that it ended.
        record.is_winding_down = False
    elif record.incarnation:
        txn.moved_runs.append((key, record.incarnation, State.SCHEDULED))
    if record.links is not None:
        txn.work.moved.append(key)


def left_state(txn: Transaction, tasks: Tasks, spec: Spec) -> None:
    """These tasks are changing state. Those that were running give back their key's capacity."""
    for key, record in tasks if spec.keyed else ():
        if record.counts_for_key:
            txn.keyed.state(spec.tenant, spec.queue, keys.root_of(key)).running -= 1
            record.counts_for_key = False
