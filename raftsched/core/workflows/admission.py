"""Storing a new task that has dependencies, or that is a workflow's run."""

from raftsched.core.machine.requests import Refusal
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.commands import NewLinks
from raftsched.core.tasks.records import TaskRecord
from raftsched.core.tasks.spec import Spec
from raftsched.core.workflows import dependencies, parents
from raftsched.core.workflows.links import EndingCounts, Join, Links, RunInfo
from raftsched.core.workflows.records import Dependent
from raftsched.errors import FailedPrecondition
from raftsched.storage import keys


def links_for(linking: NewLinks) -> Links:
    ids = linking.depends_on
    return Links(
        join=Join(EndingCounts.of(len(ids)), ids) if ids else None,
        run=RunInfo(digest=linking.digest) if linking.digest else None,
    )


def refusal_to_admit(txn: Transaction, key: bytes, linking: NewLinks) -> Refusal | None:
    """Check that the dependencies with this task's root exist. The gateway checks the others."""
    for dependency in linking.depends_on:
        dependency_key = keys.task(keys.tenant_of(key), dependency)
        if keys.root_of(dependency_key) == keys.root_of(key) and not txn.fetch(dependency_key):
            return NewLinks.missing(dependency)
    return linking.refusal


def content(record: TaskRecord) -> tuple[tuple[str, ...], bytes]:
    """The parts of a task's links that a repeat must match, which omit a workflow's version."""
    links = record.links or Links()
    return links.join.ids if links.join else (), links.run.digest if links.run else b""


def admit(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec, linking: NewLinks) -> None:
    if linking.workflow_version is not None:
        parents.set_graph(txn, key, record, linking.workflow_version)
    if not linking.depends_on:
        parents.start(txn, key, record)
        return
    lifecycle.wait(txn, key, record, spec)
    for position, dependency in enumerate(linking.depends_on):
        dependencies.link(txn, Dependent(key, position), keys.task(spec.tenant, dependency))


def refusal_to_replace(task_id: str, old: TaskRecord) -> Refusal | None:
    """Refuse to replace a task that has children or dependencies, which could not carry over.

    Having dependents is no obstacle: they follow the new generation.
    """
    if (links := old.links) is None or not (links.join or links.family or links.run):
        return None
    return Refusal.of(
        FailedPrecondition(f"cannot replace task {task_id!r}: it has dependencies or children")
    )
