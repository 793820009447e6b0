"""Prints schedules and their runs, as tables or JSON."""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import fields
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from raftsched.cli.commands.task.printers import SHOWN_CHARACTERS, cut, task_json
from raftsched.cli.common.output import (
    as_json_data,
    format_cell,
    in_seconds,
    print_fields,
    print_json,
    print_json_array,
    print_table,
    warn,
)

if TYPE_CHECKING:
    from raftsched.client.schedules.new_schedule import NewSchedule
    from raftsched.client.schedules.records import Schedule, ScheduleRun

_HEADINGS = ["name", "rule", "zone", "type", "state", "next run", "jitter", "runs", "skipped"]


def settings_of(definition: "NewSchedule") -> dict[str, Any]:
    """A stored definition, laid out as in a file for `raftctl apply`."""
    import msgspec

    from raftsched.client.tasks.options import RunOptions

    assert isinstance(definition.payload, bytes)
    task: dict[str, Any] = {"type": definition.type} if definition.type else {}
    try:
        task["payload"] = msgspec.Raw(msgspec.json.format(definition.payload, indent=-1))
    except (ValueError, RecursionError):
        task["payload_base64"] = base64.b64encode(definition.payload).decode()
    settings: dict[str, Any] = {}
    for option, value in definition.options.items():
        if value is not None:
            section = task if option in RunOptions.__optional_keys__ else settings
            section[option] = value
    return settings | {"task": task}


def flat_settings(definition: "NewSchedule") -> dict[str, str]:
    settings = settings_of(definition)
    task = settings.pop("task")
    if "payload" in task:
        task["payload"] = bytes(task["payload"]).decode(errors="replace")
    settings |= {f"task.{name}": value for name, value in task.items()}
    return {name: format_cell(value) for name, value in settings.items()}


def schedule_json(schedule: "Schedule") -> dict[str, Any]:
    status = {
        field.name: as_json_data(getattr(schedule, field.name))
        for field in fields(schedule)
        if field.name != "definition"
    }
    settings = settings_of(schedule.definition)
    return status | in_seconds(settings) | {"task": in_seconds(settings["task"])}


def print_schedule(schedule: "Schedule", as_json: bool) -> None:
    if as_json:
        print_json(schedule_json(schedule))
    else:
        print_table(_HEADINGS, [_row(schedule)])
    if schedule.warning:
        warn(f"{schedule.name}: {schedule.warning}")


def print_schedules(schedules: Iterable["Schedule"], as_json: bool) -> None:
    warnings: list[str] = []

    def listed() -> Iterator["Schedule"]:
        for schedule in schedules:
            if schedule.warning:
                warnings.append(f"{schedule.name}: {schedule.warning}")
            yield schedule

    if as_json:
        print_json_array(map(schedule_json, listed()))
    else:
        rows = ([*_row(each), *_last_run(each)] for each in listed())
        print_table([*_HEADINGS, "last run", "outcome", "detail"], rows)
    for warning in warnings:
        warn(warning)


def print_description(schedule: "Schedule") -> None:
    last = schedule.last_run
    facts: dict[str, object] = {
        "name": schedule.name,
        "state": schedule.state,
        "paused because": schedule.pause_reason,
        "warning": schedule.warning,
        "next tick": schedule.next_tick_time,
        "next run": _next_run(schedule),
        "next jitter": _jitter(schedule),
        "runs": schedule.run_count,
        "skipped ticks": schedule.skip_count,
        "unfinished runs": schedule.unfinished_count,
        "waiting runs": schedule.waiting_count,
        "failures in a row": schedule.failure_count,
        "last run": schedule.last_run_id,
        "last outcome": last and last.state,
        "last finished": last and last.finish_time,
        "last error": last and last.error,
        "latest ticks": _latest_skip(schedule),
        "backfilled up to": schedule.backfill_time,
        "version": schedule.version,
        "created": schedule.create_time,
    }
    settings = {k: v[:SHOWN_CHARACTERS] for k, v in flat_settings(schedule.definition).items()}
    print_fields({name: value for name, value in facts.items() if value is not None} | settings)


def print_runs(runs: Iterable["ScheduleRun"], as_json: bool) -> None:
    if as_json:
        print_json_array(map(_run_json, runs))
    else:
        print_table(["tick", "cause", "state", "task", "detail"], map(_run_row, runs))


def _row(schedule: "Schedule") -> list[object]:
    settings = settings_of(schedule.definition)
    rule = (
        settings.get("cron")
        or settings.get("rrule")
        or next(
            f"{kind} {format_cell(settings[kind])}"
            for kind in ("every", "after_each")
            if kind in settings
        )
    )
    if "roll" in settings:
        rule += f" (roll {settings['roll']})"
    return [
        schedule.name,
        f"{rule} (!)" if schedule.warning else rule,
        settings["tz"],
        schedule.definition.type or f"workflow {settings['workflow']}",
        schedule.state,
        _next_run(schedule),
        _jitter(schedule),
        schedule.run_count,
        schedule.skip_count,
    ]


def _last_run(schedule: "Schedule") -> list[object]:
    if (last := schedule.last_run) is None:
        return [None, None, _latest_skip(schedule)]
    return [last.tick_time, last.state, _latest_skip(schedule) or cut(last.error or "", 80)]


def _latest_skip(schedule: "Schedule") -> str | None:
    if (skip := schedule.last_skip) is None:
        return None
    return f"{skip.count} skipped: {_why_skipped(skip.explanation, skip.blocking_run_id)}"


def _why_skipped(explanation: str, blocking_run_id: str | None) -> str:
    return f"{explanation}: {blocking_run_id}" if blocking_run_id else explanation


def _next_run(schedule: "Schedule") -> datetime | str | None:
    if schedule.state == "ACTIVE" and schedule.next_run_time is None:
        return "after this run"
    return schedule.next_run_time


def _jitter(schedule: "Schedule") -> timedelta | None:
    if schedule.next_run_time is None or schedule.next_tick_time is None:
        return None
    return schedule.next_run_time - schedule.next_tick_time


def _run_json(run: "ScheduleRun") -> dict[str, Any]:
    return {field.name: getattr(run, field.name) for field in fields(run)} | {
        "id": run.task and run.task.id,
        "state": run.task.state if run.task else "SKIPPED",
        "task": run.task and task_json(run.task),
    }


def _run_row(run: "ScheduleRun") -> list[object]:
    if run.task is not None:
        error = (run.task.error or "").partition("\n")[0][:100]
        return [run.tick_time, run.cause, run.task.state, run.task.id, error]
    detail = str(run.skip_reason)
    if run.skip_explanation:
        detail += f": {_why_skipped(run.skip_explanation, run.blocking_run_id)}"
    if run.count > 1:
        detail += f" ({run.count} ticks, up to {format_cell(run.last_tick_time)})"
    return [run.tick_time, run.cause, "SKIPPED", None, detail]
