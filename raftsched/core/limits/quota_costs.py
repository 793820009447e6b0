"""Computes what each item of a write would count against its tenant's quotas, if applied now.

An item that adds nothing, such as a repeat, has a cost of None, and no quota can refuse it.
"""

from functools import cache

from msgspec import Struct

from raftsched.core.machine.write_back import WriteBack
from raftsched.core.schedules.commands import ChangeSchedule, PutSchedules, ScheduleAction
from raftsched.core.schedules.queries import read_schedule
from raftsched.core.schedules.writes import change_key
from raftsched.core.tasks.commands import Submit
from raftsched.core.tasks.outbox_rows import row_key
from raftsched.core.tasks.records import FINISHED
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.tasks.submit import replacement_key, singleton_key
from raftsched.core.workflows.commands import PutWorkflows
from raftsched.core.workflows.records import decode_workflow
from raftsched.limits import TASK_OVERHEAD_BYTES
from raftsched.storage import keys


class QuotaCost(Struct, array_like=True, omit_defaults=True, gc=False):
    submissions: int = 0
    pending: int = 0
    stored_bytes: int = 0
    lane: bytes = b""  # its `Spec.counts_key`, if this partition has no pending task there yet
    schedules: int = 0


def of_submit(store: WriteBack, command: Submit) -> list[QuotaCost | None]:
    @cache
    def new_lane(spec: int) -> bytes:
        lane = decode_spec(command.specs[spec]).counts_key
        return lane if store.get(lane) is None else b""

    task_keys = [keys.task(command.tenant, task.id) for task in command.tasks]
    records = store.records(task_keys)
    costs: list[QuotaCost | None] = []
    for key, task in zip(task_keys, command.tasks, strict=True):
        size = len(task.payload) + TASK_OVERHEAD_BYTES
        row = task.outbox_row
        if (row and store.get(row_key(command.tenant, task.id, row.id))) or (
            task.singleton and store.get(singleton_key(command, key, task))
        ):
            costs.append(None)
        elif (old := records[key]) is None:
            children = decode_spec(command.specs[task.spec]).shards
            if task.linking is not None and task.linking.workflow_version is not None:
                children, size = (
                    task.linking.workflow_version.tasks,
                    size + len(task.linking.workflow_version.graph),
                )
            size += children * TASK_OVERHEAD_BYTES
            costs.append(QuotaCost(1, 1 + children, size, new_lane(task.spec)))
        elif (task.singleton and old.state in FINISHED) or (
            task.replace and store.get(replacement_key(command, key, task)) is None
        ):
            growth = max(size - old.stored_bytes, 0)
            costs.append(QuotaCost(1, int(old.state in FINISHED), growth, new_lane(task.spec)))
        else:
            costs.append(None)
    return costs


def of_put(store: WriteBack, command: PutSchedules) -> list[QuotaCost | None]:
    found = store.get_many([keys.schedule(command.tenant, each.name) for each in command.schedules])
    return [QuotaCost(schedules=1) if stored is None else None for stored in found]


def of_workflows(store: WriteBack, command: PutWorkflows) -> list[QuotaCost | None]:
    costs: list[QuotaCost | None] = []
    for wanted in command.workflows:
        stored = store.get(keys.workflow(command.tenant, wanted.name))
        growth = len(wanted.graph) - (0 if stored is None else decode_workflow(stored).size)
        costs.append(QuotaCost(stored_bytes=growth) if growth > 0 else None)
    return costs


def of_change(store: WriteBack, command: ChangeSchedule) -> QuotaCost | None:
    """A trigger or a backfill counts as the submission of one run."""
    if command.action in (ScheduleAction.TRIGGER, ScheduleAction.BACKFILL) and not store.get(
        change_key(command)
    ):
        schedule = read_schedule(store, keys.schedule(command.tenant, command.name))
        if schedule is not None:
            return QuotaCost(1, 1, len(schedule.payload) + TASK_OVERHEAD_BYTES)
    return None
