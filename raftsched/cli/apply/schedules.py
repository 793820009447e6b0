"""Reads the schedules in a file for `raftctl apply`, and keeps their lines for error messages."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node

from raftsched.cli.common.parameters import (
    labels_of,
    parse_duration,
    parse_time,
    parse_whole_number,
)
from raftsched.cli.parsers.task_rows import labels_in, option_value
from raftsched.cli.parsers.yaml_file import YamlFile, line_of
from raftsched.cli.parsers.yaml_values import text_of
from raftsched.client.schedules.new_schedule import (
    COUNTS,
    DURATIONS,
    INSTANTS,
    TEXTS,
    NewSchedule,
    definition_of,
)
from raftsched.errors import InvalidArgument
from raftsched.task_options import OPTIONS

_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys([*(set(TEXTS) - {"source"}), "name", "workflow", "misfire", "overlap"], str),
    **dict.fromkeys(DURATIONS, parse_duration),
    **dict.fromkeys(INSTANTS, parse_time),
    **dict.fromkeys(COUNTS, parse_whole_number),
}
SECTIONS = "tenants", "queues", "types", "workflows", "schedules", "webhooks"
_SCHEDULE_KEYS = sorted([*_PARSERS, "exclude", "task", "params"])
TASK_KEYS = sorted(["type", "payload", *(name for name in OPTIONS if OPTIONS[name].in_cli)])
# The cluster's error messages use these words for keys that a file spells differently.
_KEY_OF_WORD = {"zone": "tz", "start_time": "start", "end_time": "end"}


@dataclass
class ScheduleEntry:
    schedule: NewSchedule
    line: int
    key_lines: dict[str, int]

    def line_of(self, message: str) -> int:
        """The line of the key that an error's first words name, or else the schedule's line."""
        words = (_KEY_OF_WORD.get(word, word) for word in re.findall(r"\w+", message)[:3])
        return next((self.key_lines[w] for w in words if w in self.key_lines), self.line)


def read_schedules(file: YamlFile, source: str) -> dict[str, ScheduleEntry]:
    entries: dict[str, ScheduleEntry] = {}
    for node in file.sections.get("schedules", ()):
        entry = _entry(file, node, source)
        if (first := entries.setdefault(entry.schedule.name, entry)) is not entry:
            raise file.error(node, f"the name {first.schedule.name!r} is also on line {first.line}")
    return entries


def _entry(file: YamlFile, node: Node, source: str) -> ScheduleEntry:
    fields = file.fields(node, "a schedule", _SCHEDULE_KEYS)
    task = file.fields(fields.get("task"), "task", TASK_KEYS)
    if "name" not in fields:
        raise file.error(node, "no name")
    if "workflow" in fields:
        if "type" in task or "payload" in task:
            raise file.error(fields["task"], "a workflow's run has params, and no type or payload")
    elif "params" in fields:
        raise file.error(fields["params"], "params go with workflow; a task has a payload")
    elif "type" not in task:
        raise file.error(fields.get("task", node), "no type" if "task" in fields else "no task")
    options: dict[str, Any] = {"source": source}
    for key, value in (fields | task).items():
        with file.at(value, key):
            if key == "params":
                options["payload"] = file.payload(value)
            elif key in _PARSERS:
                options[key] = _PARSERS[key](text_of(value))
            elif key != "task":
                options[key] = task_option(file, key, value)
    lines = {key: line_of(value) for key, value in (fields | task).items()}
    entry = ScheduleEntry(NewSchedule(**options), line_of(node), lines)
    try:
        definition_of(entry.schedule)
    except InvalidArgument as error:
        line = entry.line_of(error.message)
        raise InvalidArgument(f"{file.name}, line {line}: {error.message}") from None
    return entry


def task_option(file: YamlFile, key: str, node: Node) -> object:
    if key == "payload":
        return file.payload(node)
    if key == "exclude":
        return file.value(node)
    if key in ("labels", "headers"):
        if not isinstance(node, MappingNode):
            return labels_of(labels_in(file.value(node)))
        return file.texts(node)
    return option_value(key, text_of(node))
