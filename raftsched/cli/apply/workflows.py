"""The workflows in a file for `raftctl apply`: reading them, and what putting them would change."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ruamel.yaml.nodes import Node, SequenceNode

from raftsched.cli.apply.reconciling import PlannedChange
from raftsched.cli.apply.schedules import SECTIONS, TASK_KEYS, task_option
from raftsched.cli.common.exits import Exit, Failure
from raftsched.cli.common.invocation import Invocation
from raftsched.cli.common.output import format_cell, note
from raftsched.cli.parsers.yaml_file import YamlFile, line_of
from raftsched.cli.parsers.yaml_values import text_of
from raftsched.client.workflows.new_workflow import NewWorkflow, Step, definition_of, step_message
from raftsched.errors import InvalidArgument, NotFound, QuotaExceeded
from raftsched.task_options import OPTIONS, Kind

KIND = "workflow"

_WORKFLOW_KEYS = "name", "steps", "on_success", "on_failure"
_STEP_KEYS = sorted({*TASK_KEYS, "name", "depends_on", "rule", "failure", "delay"})
# A diff leaves out a step's settings that have these values. An option with a queue default is
# not among them, since a step that sets it to the built-in default still overrides its queue.
_DEFAULTS = {
    "payload": "{}",
    "rule": "all_succeeded",
    "failure": "fatal",
    **{
        name: timedelta(microseconds=option.default)
        if option.kind is Kind.DURATION
        else option.default
        for name, option in OPTIONS.items()
        if not option.queue_default
    },
}


@dataclass
class WorkflowEntry:
    workflow: NewWorkflow
    line: int
    step_lines: dict[str, int]

    def line_of(self, message: str) -> int:
        """The line of the step that an error's first words name, or else the workflow's line."""
        named = re.match(r"step '([^']*)'", message)
        return self.step_lines.get(named[1], self.line) if named else self.line


def read_workflows(file: YamlFile, source: str) -> dict[str, WorkflowEntry]:
    entries: dict[str, WorkflowEntry] = {}
    for node in file.sections.get("workflows", ()):
        entry = _entry(file, node, source)
        if (first := entries.setdefault(entry.workflow.name, entry)) is not entry:
            raise file.error(node, f"the name {first.workflow.name!r} is also on line {first.line}")
    return entries


def steps_in(content: bytes, file_name: str, name: str) -> list[Step]:
    entries = read_workflows(YamlFile(content, file_name, SECTIONS), "")
    if name not in entries:
        raise InvalidArgument(f"{file_name} has no workflow {name!r}")
    if entries[name].workflow.on_success or entries[name].workflow.on_failure:
        raise InvalidArgument(f"{name} starts other workflows, so register it with `raftctl apply`")
    return entries[name].workflow.steps


class WorkflowList:
    """A file's workflows, which are first compared with the cluster's and then put there."""

    def __init__(self, file: YamlFile, source: str) -> None:
        self.entries = read_workflows(file, source)
        self._file_name = file.name
        self._source = source
        self.added_bytes = 0  # Set by `compare`.

    def compare(self, invocation: Invocation) -> tuple[list[PlannedChange], list[PlannedChange]]:
        """Return the changes to the file's workflows, and deletions of those it has dropped."""
        client, changes = invocation.client, []
        for result in client.put_workflows(self._workflows(), dry_run=True):
            entry = self.entries[result.name]
            if isinstance(error := result.error, InvalidArgument):
                note(f"{self._file_name}, line {entry.line_of(error.message)}: {error.message}")
            elif error is not None and not isinstance(error, QuotaExceeded):
                raise error
            else:  # The quota is checked later, for the file as a whole.
                self.added_bytes += result.added_bytes
                changes.append(change := PlannedChange(result.name, str(result.effect), kind=KIND))
                if result.effect == "created":
                    change.diff = _diff(
                        NewWorkflow(result.name, [], source=self._source), entry.workflow
                    )
                elif result.effect == "updated":
                    change.diff = _diff(client.get_workflow(result.name).definition, entry.workflow)
        if len(changes) < len(self.entries):
            raise Failure("Nothing was changed.", Exit.BAD_INPUT)
        names = (each.name for each in client.workflows(source=self._source))
        return changes, [
            PlannedChange(n, "deleted", kind=KIND) for n in names if n not in self.entries
        ]

    def carry_out(
        self,
        invocation: Invocation,
        changes: list[PlannedChange],
        done: Callable[[PlannedChange], None],
    ) -> None:
        own = {change.name: change for change in changes if change.kind == KIND}
        for result in invocation.client.put_workflows(self._workflows()):
            if (error := result.error) is not None:
                raise type(error)(f"workflow {result.name!r}: {error.message}", error.reason)
            own[result.name].effect = str(result.effect)
            done(own[result.name])
        for change in own.values():
            if change.effect == "deleted":
                with suppress(NotFound):
                    invocation.client.delete_workflow(change.name)
                    done(change)

    def _workflows(self) -> list[NewWorkflow]:
        return [entry.workflow for entry in self.entries.values()]


def _diff(old: NewWorkflow, new: NewWorkflow) -> dict[str, tuple[str | None, str | None]]:
    before, after = _flat(old), _flat(new)
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _flat(workflow: NewWorkflow) -> dict[str, str]:
    """Each setting that differs from its default."""
    flat: dict[str, object] = {"on_success": workflow.on_success, "on_failure": workflow.on_failure}
    flat |= {"source": workflow.source} if workflow.source else {}
    for step in workflow.steps:
        names = "type", "depends_on", "rule", "failure", "delay"
        given = {name: getattr(step, name) for name in names}
        payload = step_message(step).payload.decode(errors="replace")
        for name, value in (given | {"payload": payload, **step.options}).items():
            if value != _DEFAULTS.get(name):
                flat[f"{step.name}.{name}"] = value
    return {name: format_cell(value) for name, value in flat.items() if value not in ([], {})}


def _entry(file: YamlFile, node: Node, source: str) -> WorkflowEntry:
    fields = file.fields(node, "a workflow", _WORKFLOW_KEYS)
    for key in ("name", "steps"):
        if key not in fields:
            raise file.error(node, f"no {key}")
    if not isinstance(listed := fields.pop("steps"), SequenceNode):
        raise file.error(listed, "steps must be a list")
    steps = [_step(file, each) for each in listed.value]
    given: dict[str, Any] = {}
    for key, value in fields.items():
        with file.at(value, key):
            given[key] = text_of(value) if key == "name" else _names(value)
    workflow = NewWorkflow(steps=steps, source=source, **given)
    with file.at(node):
        definition_of(workflow)
    lines = {step.name: line_of(each) for step, each in zip(steps, listed.value, strict=True)}
    return WorkflowEntry(workflow, line_of(node), lines)


def _step(file: YamlFile, node: Node) -> Step:
    given: dict[str, Any] = {}
    for key, value in file.fields(node, "a step", _STEP_KEYS).items():
        with file.at(value, key):
            if key in ("name", "rule", "failure"):
                given[key] = text_of(value)
            else:
                given[key] = _names(value) if key == "depends_on" else task_option(file, key, value)
    if "name" not in given:
        raise file.error(node, "no name")
    with file.at(node):
        step_message(step := Step(**given))
    return step


def _names(node: Node) -> list[str]:
    """A list, or one name, or several with commas between."""
    if isinstance(node, SequenceNode):
        return [text_of(each) for each in node.value]
    return text_of(node).replace(",", " ").split()
