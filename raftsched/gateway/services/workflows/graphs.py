"""Converts workflows between their proto messages and stored graphs, and validates them."""

import asyncio
import re
import reprlib
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from msgspec import Raw, msgpack, structs

from raftsched import limits
from raftsched.core.api import Graph, Step, StepFailure, StepRule, decode_graph, decode_spec
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.services.tasks.specs import duration, options_as_sent, spec_for
from raftsched.v1 import workflow_service_pb2 as pb

# Names that begin with a digit are reserved for shards and for a schedule's runs.
_STEP_NAME = re.compile(rf"[A-Za-z_][A-Za-z0-9_.:/-]{{0,{limits.MAX_STEP_NAME_BYTES - 1}}}")
_STEPS_PER_YIELD = 250
_SHOWN_OF_CYCLE = 20


async def graph_for(tenant: str, given: pb.WorkflowDefinition) -> bytes:
    if not given.steps:
        raise InvalidArgument("steps must hold at least one step")
    fields.batch(given.steps, "steps", limits.MAX_CHILDREN)
    if (edges := sum(len(step.depends_on) for step in given.steps)) > limits.MAX_WORKFLOW_EDGES:
        raise InvalidArgument(
            f"steps may have at most {limits.MAX_WORKFLOW_EDGES} dependencies in all; got {edges}"
        )
    on_success = _followers(given.name, given.on_success, "on_success")
    on_failure = _followers(given.name, given.on_failure, "on_failure")
    steps: dict[str, tuple[Step, bytes]] = {}
    for number, each in enumerate(given.steps, 1):
        try:
            if each.name in steps:
                raise InvalidArgument("another step has this name")
            steps[each.name] = _parse_step(tenant, each)
        except InvalidArgument as error:
            raise InvalidArgument(f"step {reprlib.repr(each.name)}: {error.message}") from None
        if number % _STEPS_PER_YIELD == 0:
            await asyncio.sleep(0)
    specs: dict[bytes, int] = {}
    encoded_steps = []
    names = await _in_order({name: step for name, (step, _) in steps.items()})
    if any(each.failure == pb.STEP_FAILURE_HANDLED for each in given.steps):
        await _check_handlers(given, names)
    for name in names:
        step, spec = steps[name]
        step.spec = specs.setdefault(spec, len(specs))
        encoded_steps.append(Raw(msgpack.encode(step)))
    tasks = sum(1 + decode_spec(spec).shards for _, spec in steps.values())
    if tasks > limits.MAX_WORKFLOW_TASKS:
        raise InvalidArgument(
            f"steps and their shards may be at most {limits.MAX_WORKFLOW_TASKS}; got {tasks}"
        )
    encoded = msgpack.encode(Graph(list(specs), encoded_steps, tasks, on_success, on_failure))
    # GetWorkflow repeats the options in every step, and that larger form must fit in an answer.
    size = len(encoded) + sum(len(spec) for _, spec in steps.values()) - sum(map(len, specs))
    if size > limits.MAX_WORKFLOW_BYTES:
        raise InvalidArgument(
            f"steps may hold at most {limits.MAX_WORKFLOW_BYTES} bytes in all; got {size}"
        )
    return encoded


async def definition(name: str, encoded: bytes, *, in_full: bool) -> pb.WorkflowDefinition:
    graph = decode_graph(encoded)
    view = pb.WorkflowDefinition(
        name=name, on_success=graph.on_success, on_failure=graph.on_failure
    )
    for position in range(len(graph.steps)):
        step = graph.step(position)
        spec = decode_spec(graph.specs[step.spec])
        view.steps.add(
            name=step.name,
            type=spec.type,
            payload=step.payload if in_full else b"",
            options=options_as_sent(graph.specs[step.spec]) if in_full else None,
            depends_on=step.depends_on,
            rule=int(step.rule),
            failure=int(spec.failure),
            delay=duration(step.delay_us) if step.delay_us else None,
        )
        if position and position % _STEPS_PER_YIELD == 0:
            await asyncio.sleep(0)
    return view


def _parse_step(tenant: str, given: pb.Step) -> tuple[Step, bytes]:
    if not _STEP_NAME.fullmatch(given.name):
        raise InvalidArgument(
            f"name must be 1 to {limits.MAX_STEP_NAME_BYTES} letters, digits or _ . : / - and"
            " begin with a letter or _"
        )
    if len(payload := given.payload) > limits.MAX_PAYLOAD_BYTES:
        raise InvalidArgument(
            f"payload must be at most {limits.MAX_PAYLOAD_BYTES} bytes; got {len(payload)}"
        )
    rule = StepRule(fields.number(given.rule, "rule", 0, max(StepRule)) or StepRule.ALL_SUCCEEDED)
    if rule is not StepRule.ALL_SUCCEEDED and not given.depends_on:
        raise InvalidArgument(f"rule {rule.name.lower()} needs depends_on")
    depends_on, delay_us = (
        tuple(dict.fromkeys(given.depends_on)),
        fields.duration_us(given.delay, "delay"),
    )
    options = given.options.SerializeToString(deterministic=True)
    spec = spec_for(tenant, given.type or given.name, options, keyed=False)
    if fields.number(given.failure, "failure", 0, max(StepFailure)) > StepFailure.FATAL:
        spec = structs.replace(decode_spec(spec), failure=StepFailure(given.failure)).encode()
    return Step(given.name, 0, payload, depends_on, True, rule, delay_us), spec


async def _check_handlers(given: pb.WorkflowDefinition, in_order: list[str]) -> None:
    """Refuses a handled failure that would release no step whose own failure counts."""
    steps = {each.name: each for each in given.steps}
    handled: set[str] = set()
    for number, name in enumerate(reversed(in_order), 1):
        step = steps[name]
        if step.failure == pb.STEP_FAILURE_HANDLED and name not in handled:
            raise InvalidArgument(
                f"step {name!r}: failure is handled, so an any_failed step must come after it, and"
                " that step's own failure must not be allowed"
            )
        if step.rule == pb.STEP_RULE_ANY_FAILED:
            passes_on = step.failure != pb.STEP_FAILURE_ALLOWED
        else:  # A step that is skipped passes the failure on to whatever handles its own.
            passes_on = step.rule != pb.STEP_RULE_ALL_DONE and name in handled
        if passes_on:
            handled.update(step.depends_on)
        if number % _STEPS_PER_YIELD == 0:
            await asyncio.sleep(0)


async def _in_order(steps: dict[str, Step]) -> list[str]:
    """Sorts the steps' names topologically, and refuses a cycle.

    It also clears `is_last` on each step that another depends on.
    """
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(steps, ()))
    for number, step in enumerate(steps.values(), 1):
        for name in step.depends_on:
            if name not in steps:
                raise InvalidArgument(
                    f"step {step.name!r}: depends_on names {reprlib.repr(name)}, which is no step"
                )
            steps[name].is_last = False
        sorter.add(step.name, *step.depends_on)
        if number % _STEPS_PER_YIELD == 0:
            await asyncio.sleep(0)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        path = error.args[1]
        if len(path) > _SHOWN_OF_CYCLE:
            path = [
                *path[: _SHOWN_OF_CYCLE - 2],
                f"({len(path) - _SHOWN_OF_CYCLE + 1} more)",
                path[-1],
            ]
        raise InvalidArgument(f"step {path[0]!r} is in a cycle: {' -> '.join(path)}") from None


def _followers(own_name: str, names: Sequence[str], field: str) -> tuple[str, ...]:
    fields.batch(names, field, limits.MAX_FOLLOWERS)
    if own_name in names:
        raise InvalidArgument(f"{field} must not name the workflow itself")
    return tuple(dict.fromkeys(fields.name(name, f"each of {field}") for name in names))
