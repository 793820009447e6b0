"""Submits tasks that have `depends_on`, after checking that their dependencies exist.

A partition can check only its own tasks, so the gateway looks up dependencies that may be in other
partitions first.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from raftsched import ids, limits
from raftsched.core.api import (
    GetStates,
    NewLinks,
    Refusal,
    RefusedKeys,
    State,
    Submission,
    SubmitOutcome,
)
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.routing.scatter import COMMAND_BYTES, positions_by_partition, scatter
from raftsched.node.node import Node

Answers = list[SubmitOutcome | Refusal]

_EDGES_PER_COMMAND = 250


def parse(depends_on: Sequence[str]) -> tuple[str, ...]:
    fields.batch(depends_on, "depends_on", limits.MAX_DEPENDENCIES)
    for task_id in depends_on:
        ids.check_id(task_id, "each of depends_on")
    return tuple(dict.fromkeys(depends_on))


def check_parent_id(task_id: str) -> None:
    if len(task_id.encode()) > limits.MAX_PARENT_ID_BYTES:
        raise InvalidArgument(
            f"id must be at most {limits.MAX_PARENT_ID_BYTES} bytes for a task with children"
        )


def weight_of(linking: NewLinks) -> int:
    """The work of applying a task's links, expressed as extra bytes of its command."""
    graph = b"" if linking.workflow_version is None else linking.workflow_version.graph
    return len(graph) + len(linking.depends_on) * COMMAND_BYTES // _EDGES_PER_COMMAND


async def submit_in_waves(
    node: Node,
    tenant: str,
    tasks: list[Submission],
    ordered_ids: set[str],
    send: Callable[[list[Submission]], Awaitable[Answers]],
    deadline: float,
) -> Answers:
    """Submits in rounds, so that a task is sent only after its dependencies in the same call."""
    answers: dict[int, SubmitOutcome | Refusal] = {}
    # By dependency: why it cannot be used, or None if it can.
    faults: dict[str, Refusal | None] = {}
    refused_keys = RefusedKeys(ordered_ids)
    for positions in _waves(tasks, ordered_ids):
        unknown = {
            each: None
            for p in positions
            for each in _remote_dependencies(tasks[p])
            if each not in faults
        }
        faults |= await _look_up(node, tenant, list(unknown), deadline)
        for position in positions:
            if refusal := refused_keys.refusal_for(tasks[position].id):
                answers[position] = refusal
            elif (linking := tasks[position].linking) is not None:
                fault = next(filter(None, map(faults.get, linking.depends_on)), None)
                if fault is not None and fault.error().retryable:
                    answers[position] = fault
                    refused_keys.note(tasks[position].id, fault)
                # Send the refusal along instead of refusing here. If the task is a repeat, it no
                # longer needs its dependencies, and only its partition can tell.
                linking.refusal = linking.refusal or fault
        ready = [position for position in positions if position not in answers]
        answers.update(zip(ready, await send([tasks[position] for position in ready]), strict=True))
        for position in positions:
            task_id, answer = tasks[position].id, answers[position]
            refused_keys.note(task_id, answer)
            if isinstance(answer, SubmitOutcome):
                faults[task_id] = None
            elif answer.error().retryable:
                unstored = Unavailable(f"its dependency {task_id!r} may not be stored yet")
                faults[task_id] = Refusal.of(unstored)
    return [answers[position] for position in range(len(tasks))]


def _waves(tasks: list[Submission], ordered_ids: set[str]) -> list[list[int]]:
    """Groups the tasks' positions into rounds.

    Tasks whose ids share a root go to one partition, in order, so they can share a round. A task
    of an ordered queue goes no sooner than the one before it with the same key.
    """
    wave_of: dict[str, int] = {}
    wave_of_key: dict[str, int] = {}
    waves: defaultdict[int, list[int]] = defaultdict(list)
    for position, task in enumerate(tasks):
        depends_on, far = (
            task.linking.depends_on if task.linking else (),
            set(_remote_dependencies(task)),
        )
        earlier = [wave_of[each] + (each in far) for each in depends_on if each in wave_of]
        wave = max([wave_of.get(task.id, 0), *earlier])
        if task.id in ordered_ids:
            key = ids.root_of(task.id)
            wave = wave_of_key[key] = max(wave, wave_of_key.get(key, 0))
        wave_of[task.id] = wave
        waves[wave].append(position)
    return [waves[wave] for wave in sorted(waves)]


def _remote_dependencies(task: Submission) -> list[str]:
    """The dependencies whose ids have another root, and so may be in another partition."""
    root = ids.root_of(task.id)
    return (
        [each for each in task.linking.depends_on if ids.root_of(each) != root]
        if task.linking
        else []
    )


async def _look_up(
    node: Node, tenant: str, task_ids: list[str], deadline: float
) -> dict[str, Refusal | None]:
    async def read(partition: int, chunk: list[str]) -> list[tuple[State, int] | None]:
        states: list[tuple[State, int] | None] = []
        while rest := chunk[len(states) :]:
            states += await node.router.ask(partition, GetStates(tenant, rest), deadline)
        return states

    found = await scatter(task_ids, positions_by_partition(node, tenant, task_ids), len, read)
    return {
        task_id: each if isinstance(each, Refusal) else None if each else NewLinks.missing(task_id)
        for task_id, each in zip(task_ids, found, strict=True)
    }
