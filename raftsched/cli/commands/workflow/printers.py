"""Prints workflows and their runs, as tables or JSON."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from raftsched.cli.commands.task.printers import (
    bodies_json,
    cut,
    headline,
    progress_of,
    shown,
    task_json,
)
from raftsched.cli.commands.workflow.drawing import draw
from raftsched.cli.common.output import print_fields, print_json, print_json_array, print_table
from raftsched.client.enums import State, StepRule

if TYPE_CHECKING:
    from raftsched.client.tasks.records import Task
    from raftsched.client.workflows.new_workflow import Step
    from raftsched.client.workflows.records import Workflow, WorkflowRun

_SHOWN_DEPENDENCIES = 4
_RUN_HEADINGS = ["id", "workflow", "version", "state", "due", "steps", "error"]


def print_started(run: "Task", as_json: bool) -> None:
    if as_json:
        print_json(_run_json(run) | {"created": run.created})
    else:
        print_table([*_RUN_HEADINGS[:5], "created"], [[*_run_row(run)[:5], run.created]])


def print_changed(run: "Task", as_json: bool) -> None:
    if as_json:
        print_json(_run_json(run))
    else:
        print_runs([run], as_json)


def print_runs(runs: Iterable["Task"], as_json: bool) -> None:
    if as_json:
        print_json_array(map(_run_json, runs))
    else:
        print_table(_RUN_HEADINGS, map(_run_row, runs))


def print_run(run: "WorkflowRun", as_json: bool, **extra: object) -> None:
    task, steps = run.task, run.definition.steps
    if as_json:
        described = [_step_json(step) | _state_json(run.steps.get(step.name)) for step in steps]
        bodies = bodies_json(task)
        print_json(
            _run_json(task) | bodies | {"params": bodies["payload"], "steps": described} | extra
        )
        return
    assert task.run is not None
    facts = {
        "run": task.id,
        "workflow": f"{task.type}, version {task.run.version}" if task.run.version else task.type,
        "state": task.state,
        "error": task.error,
        "params": shown(task.raw_payload),
        "due": task.scheduled_time,
        "finished": task.finish_time,
        "steps": progress_of(task.children),
        "compensated by": task.run.compensation,
        "followed by": task.run.followers or None,
    }
    print_fields({name.capitalize(): value for name, value in facts.items() if value is not None})
    headings = ["state", "started", "took", "detail"]
    _print_graph(steps, headings, [_state_cells(run.steps.get(step.name)) for step in steps])


def print_workflows(workflows: Iterable["Workflow"], as_json: bool) -> None:
    if as_json:
        print_json_array(map(_workflow_json, workflows))
    else:
        rows = ([w.name, w.version, w.step_count, w.update_time] for w in workflows)
        print_table(["name", "version", "steps", "updated"], rows)


def print_workflow(workflow: "Workflow", as_json: bool) -> None:
    definition, steps = workflow.definition, workflow.definition.steps
    followers = {"on_success": definition.on_success, "on_failure": definition.on_failure}
    if as_json:
        print_json(_workflow_json(workflow) | followers | {"steps": list(map(_step_json, steps))})
        return
    facts = {
        "workflow": workflow.name,
        "version": workflow.version,
        "updated": workflow.update_time,
    }
    print_fields({k.replace("_", " ").capitalize(): v for k, v in (facts | followers).items() if v})
    cells = [[step.type, step.options.get("queue"), _mode_of(step), step.delay] for step in steps]
    _print_graph(steps, ["type", "queue", "mode", "delay"], cells)


def _print_graph(
    steps: Sequence["Step"], headings: list[str], cells: Sequence[Sequence[object]]
) -> None:
    if not steps:
        return
    drawn = draw({step.name: step.depends_on for step in steps})
    width = max(map(len, drawn)) + 1 if drawn else 0
    rows = (
        [f"{drawn[position] if drawn else '':<{width}}{step.name}", _after(step), *cells[position]]
        for position, step in enumerate(steps)
    )
    click.echo()
    print_table([" " * width + "step", "after", *headings], rows)


def _after(step: "Step") -> str:
    names, more = step.depends_on[:_SHOWN_DEPENDENCIES], len(step.depends_on) - _SHOWN_DEPENDENCIES
    text = ",".join(names) + (f" and {more} more" if more > 0 else "")
    return text if step.rule is StepRule.ALL_SUCCEEDED else f"{text} ({step.rule})"


def _mode_of(step: "Step") -> str | None:
    if shards := step.options.get("shards"):
        return f"{shards} shards"
    return "broadcast" if step.options.get("broadcast") else None


def _state_cells(task: "Task | None") -> list[object]:
    if task is None:
        return [State.WAITING, None, None, None]
    started, took = _times_of(task)
    return [
        task.state,
        started,
        took,
        cut(headline(task.error or ""), 80) or progress_of(task.children),
    ]


def _times_of(task: "Task") -> tuple[datetime | None, timedelta | None]:
    """When a step started, and how long it took. A parent counts from when it was due."""
    attempts, finished = task.attempts, task.finish_time
    started = attempts[0].start_time if attempts else task.scheduled_time if task.children else None
    return started, max(finished - started, timedelta()) if started and finished else None


def _state_json(task: "Task | None") -> dict[str, Any]:
    if task is None:
        return {"state": State.WAITING}
    names = ["id", "state", "finish_time", "error", "failure_tolerated", "children"]
    return {name: getattr(task, name) for name in names} | {"start_time": _times_of(task)[0]}


def _step_json(step: "Step") -> dict[str, Any]:
    delay_s = step.delay.total_seconds() if isinstance(step.delay, timedelta) else 0
    names = ["name", "type", "depends_on", "rule", "failure"]
    modes = {mode: step.options.get(mode) for mode in ("shards", "broadcast") if step.options}
    return {name: getattr(step, name) for name in names} | {"delay_s": delay_s} | modes


def _run_json(run: "Task") -> dict[str, Any]:
    return task_json(run) | {"workflow": run.type}


def _run_row(run: "Task") -> list[object]:
    version = run.run and (run.run.version or None)
    progress = progress_of(run.children)
    return [run.id, run.type, version, run.state, run.scheduled_time, progress, run.error]


def _workflow_json(workflow: "Workflow") -> dict[str, Any]:
    names = ["name", "version", "step_count", "update_time"]
    return {name: getattr(workflow, name) for name in names} | {
        "source": workflow.definition.source
    }
