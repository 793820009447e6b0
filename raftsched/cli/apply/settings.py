"""Reads and applies the tenants, queues and task types in a file for `raftctl apply`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from ruamel.yaml.nodes import Node

from raftsched.cli.apply.reconciling import PlannedChange
from raftsched.cli.common.invocation import Invocation
from raftsched.cli.common.output import format_cell
from raftsched.cli.common.setting_commands import cleared, update
from raftsched.cli.common.setting_kinds import PAUSED, QUEUE, TENANT, TYPE, SettingKind
from raftsched.cli.parsers.yaml_file import YamlFile, line_of
from raftsched.cli.parsers.yaml_values import text_of
from raftsched.errors import InvalidArgument

KINDS = {"tenants": TENANT, "queues": QUEUE, "types": TYPE}  # by the key of their list

_UNSET = {"weight": 1, "paused": False, "ordered": False, "on_dead_letter": "hold"}


@dataclass
class _Entry:
    node: Node
    nodes: dict[str, Node]  # by key
    options: dict[str, Any]


class SettingsList:
    """One of those lists in a file.

    A setting that an entry leaves out is cleared. The exception is a queue's `paused`, which stays
    as it is.
    """

    def __init__(self, file: YamlFile, key: str, source: str) -> None:
        self._file = file
        self._kind: SettingKind = KINDS[key]
        self._source = source
        self._entries: dict[str, _Entry] = {}
        for node in file.sections[key]:
            self._read(node)

    def compare(self, invocation: Invocation) -> tuple[list[PlannedChange], list[PlannedChange]]:
        """Returns the changes that applying would make, and those that --prune would add."""
        kind, changes = self._kind, []
        stored = {each.name: each for each in getattr(invocation.client, f"{kind.name}_settings")()}
        for name, entry in self._entries.items():
            try:
                new = update(invocation, kind)(name, dry_run=True, **entry.options)
            except InvalidArgument as error:
                node = entry.nodes.get(error.message.partition(" ")[0], entry.node)
                raise self._file.error(node, error.message) from None
            old = stored.pop(name, None)
            diff = _diff(old, new)
            effect = "created" if old is None else "updated" if diff else "unchanged"
            changes.append(PlannedChange(name, effect, diff, kind.name))
        own = [name for name, old in stored.items() if old.source == self._source]
        return changes, [PlannedChange(name, "deleted", kind=kind.name) for name in own]

    def carry_out(
        self,
        invocation: Invocation,
        changes: list[PlannedChange],
        done: Callable[[PlannedChange], None],
    ) -> None:
        for change in changes:
            if change.kind == self._kind.name:
                entry = self._entries.get(change.name)
                if change.effect != "unchanged":
                    options = entry.options if entry else cleared(self._kind)
                    update(invocation, self._kind)(change.name, **options)
                done(change)

    def _read(self, node: Node) -> None:
        file, kind = self._file, self._kind
        settings = {**kind.settings, "paused": PAUSED} if kind is QUEUE else kind.settings
        nodes = file.fields(node, f"a {kind.name}", ["name", *settings])
        if "name" not in nodes:
            raise file.error(node, "no name")
        options = cleared(kind) | {"source": self._source}
        for key, value in nodes.items():
            with file.at(value, key):
                text = text_of(value)
                if key == "name" or text.lower() != "none":
                    options[key] = text if key == "name" else settings[key].parse(text)
        name, entry = options.pop("name"), _Entry(node, nodes, options)
        if (first := self._entries.setdefault(name, entry)) is not entry:
            raise file.error(node, f"the name {name!r} is also on line {line_of(first.node)}")


def _diff(old: Any, new: Any) -> dict[str, tuple[str | None, str | None]]:
    before, after = {} if old is None else asdict(old), asdict(new)
    ignored = {"name", "version"} | ({"source"} if old is None else set())
    pairs = {
        name: (_unless_unset(name, before.get(name)), _unless_unset(name, value))
        for name, value in after.items()
        if name not in ignored
    }
    return {name: (_text(was), _text(now)) for name, (was, now) in pairs.items() if was != now}


def _unless_unset(name: str, value: object) -> object:
    return None if value == _UNSET.get(name) else value


def _text(value: object) -> str | None:
    return None if value is None else format_cell(value)
