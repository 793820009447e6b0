"""Prints tasks for `raftctl`, as tables or as JSON."""

import base64
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from raftsched.cli.common.output import (
    in_seconds,
    print_fields,
    print_json,
    print_json_array,
    print_lines,
    print_table,
)
from raftsched.client.enums import State

if TYPE_CHECKING:
    from raftsched.client.monitoring.records import Explanation
    from raftsched.client.tasks.records import Progress, Task

SHOWN_CHARACTERS = 2000

_HEADINGS = ["id", "type", "queue", "state", "due", "attempt", "error"]


def print_task(task: "Task", as_json: bool) -> None:
    if as_json:
        print_json(task_json(task) | bodies_json(task))
    else:
        print_table(_HEADINGS, [_row(task)])


def print_tasks(
    tasks: Iterable["Task"], as_json: bool, with_payloads: bool = False, with_times: bool = False
) -> None:
    if as_json:
        print_json_array(task_json(t) | (bodies_json(t) if with_payloads else {}) for t in tasks)
        return

    def row(task: "Task") -> list[object]:
        *cells, error = _row(task)
        cells += [task.create_time, task.finish_time] if with_times else []
        return [*cells, error, shown(task.raw_payload)] if with_payloads else [*cells, error]

    headings = [*_HEADINGS[:-1], *(["created", "finished"] if with_times else []), "error"]
    print_table([*headings, "payload"] if with_payloads else headings, map(row, tasks))


def print_submitted(task: "Task", as_json: bool) -> None:
    if as_json:
        names = ["id", "state", "created", "tenant", "type", "queue", "priority", "key", "labels"]
        print_json({name: getattr(task, name) for name in [*names, "scheduled_time"]})
    else:
        row = [task.id, task.type, task.queue, task.state, task.scheduled_time, task.created]
        print_table(["id", "type", "queue", "state", "due", "created"], [row])


def print_finished(task: "Task", as_json: bool, **extra: object) -> None:
    if as_json:
        print_json(task_json(task) | bodies_json(task) | extra)
    elif _has_result(task):
        print_table([*_HEADINGS[:-1], "result"], [[*_row(task)[:-1], shown(task.raw_result)]])
    else:
        print_task(task, as_json)


def print_description(explained: "Explanation", as_json: bool, **extra: object) -> None:
    task = explained.task
    if as_json:
        names = ["reason", "message", "blockers", "progress", "progress_message"]
        explanation = {name: getattr(explained, name) for name in names}
        print_json(task_json(task) | bodies_json(task) | explanation | extra)
        return
    progress = None
    if explained.progress is not None:
        progress = f"{explained.progress:.0%} {explained.progress_message or ''}".rstrip()
    facts = {
        "id": task.id,
        "tenant": task.tenant,
        "type": task.type,
        "state": task.state,
        "waits because": explained.message,
        "cancelling": (task.journal and task.journal.cancelling) or None,
        "progress": progress,
        "error": task.error and headline(task.error),
        "key": task.key,
        "parent": task.parent,
        "children": progress_of(task.children),
        "depends on": task.depends_on or None,
        "dependencies": progress_of(task.dependencies),
        "due": task.scheduled_time,
        "expires": task.expire_time,
        "payload": shown(task.raw_payload),
        "result": shown(task.raw_result) if _has_result(task) else None,
        **{name.replace("_", " "): value for name, value in task.options.items()},
        "version": task.version,
        "generation": task.generation,
        "replacement pending": task.replacement_pending or None,
        "idempotency key": task.idempotency_key,
    }
    print_fields({name.capitalize(): value for name, value in facts.items() if value is not None})
    click.echo()
    print_table(["time", "event"], _timeline(task))
    if task.error and task.error != headline(task.error):
        click.echo()
        print_lines(task.error)


def task_json(task: "Task") -> dict[str, Any]:
    """Everything but the payload and the result."""
    names = ["id", "state", "tenant", "type", "key", "scheduled_time", "expire_time"]
    names += ["create_time", "finish_time", "submitter", "version", "generation"]
    names += ["parent", "children", "depends_on", "dependencies", "run", "result_too_large"]
    names += ["failure_tolerated", "journal"]
    names += ["replacement_pending", "idempotency_key", "error", "attempts"]
    return {name: getattr(task, name) for name in names} | in_seconds(task.options)


def bodies_json(task: "Task") -> dict[str, Any]:
    import msgspec

    from raftsched.client.values.codecs import holds_encoded

    # What a codec has encoded is stored as JSON, and is shown as it is stored.
    payload = {} if holds_encoded(task.raw_payload) else task.payload
    result: Any = None
    if _has_result(task):
        result = {} if holds_encoded(task.raw_result) else task.result
    bodies: dict[str, Any] = {}
    for name, body in (("payload", payload), ("result", result)):
        if isinstance(body, bytes):
            bodies |= {name: None, f"{name}_base64": base64.b64encode(body).decode()}
        elif body is None:
            bodies[name] = None
        else:  # The JSON is passed on as it is, so that numbers keep every digit.
            bodies[name] = msgspec.Raw(msgspec.json.format(getattr(task, f"raw_{name}"), indent=-1))
    return bodies


def progress_of(progress: "Progress | None") -> str | None:
    if progress is None:
        return None
    others = (
        (getattr(progress, name), name) for name in ("failed", "cancelled", "expired", "skipped")
    )
    rest = "".join(f", {count} {name}" for count, name in others if count)
    if progress.tolerated:
        rest += f" ({progress.tolerated} with a tolerated failure)"
    return f"{progress.succeeded} of {progress.total} succeeded{rest}"


def _has_result(task: "Task") -> bool:
    return task.state is State.SUCCEEDED and not task.result_too_large


def _row(task: "Task") -> list[object]:
    attempts = task.attempts
    number = attempts[-1].number if attempts else None
    error = cut(headline(task.error or ""), 80)
    return [task.id, task.type, task.queue, task.state, task.scheduled_time, number, error]


def _timeline(task: "Task") -> list[tuple[Any, str]]:
    events = [(task.create_time, f"submitted by {task.submitter}")]
    for attempt in task.attempts:
        name = f"attempt {attempt.number}"
        if attempt.generation != task.generation:
            name += f" of generation {attempt.generation}"
        token = attempt.fencing_token
        events.append((attempt.start_time, f"{name} leased to {attempt.worker}, token {token}"))
        if attempt.outcome is not None:
            cause = f": {headline(attempt.error)}" if attempt.error else ""
            events.append((attempt.end_time, f"{name} {attempt.outcome}{cause}"))
    events.append((task.finish_time, f"finished as {task.state}"))
    return sorted(((time, event) for time, event in events if time), key=lambda each: each[0])


def shown(body: bytes) -> str:
    return cut(body.decode(errors="backslashreplace"), SHOWN_CHARACTERS)


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def headline(error: str) -> str:
    """An error's message without its traceback, which follows an empty line."""
    return error.partition("\n\n")[0]
