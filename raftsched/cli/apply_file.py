"""Reads the YAML 1.2 file that `raftctl apply` takes. Every error gives its line."""

import difflib
import re
import reprlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from raftsched import limits
from raftsched.cli.parameters import labels_of, parse_duration, parse_time
from raftsched.cli.task_rows import labels_in, option_value
from raftsched.client.new_schedule import (
    COUNTS,
    DURATIONS,
    INSTANTS,
    TEXTS,
    NewSchedule,
    definition_of,
)
from raftsched.client.options import RunOptions
from raftsched.errors import InvalidArgument

_NOT_SUPPORTED = {"queues": "queue limits", "workflows": "workflows", "workflow": "workflows"}
_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys([*(set(TEXTS) - {"source"}), "name", "misfire", "overlap"], str),
    **dict.fromkeys(DURATIONS, parse_duration),
    **dict.fromkeys(INSTANTS, parse_time),
    **dict.fromkeys(COUNTS, lambda text: int(text) if text.isdecimal() else text),
}
_SCHEDULE_KEYS = sorted([*_PARSERS, "exclude", "task"])
_TASK_KEYS = sorted({"type", "payload", *RunOptions.__optional_keys__} - {"content_type"})
# The words with which the cluster's refusals name a key that is spelled otherwise here.
_KEY_OF_WORD = {"zone": "tz", "start_time": "start", "end_time": "end"}


@dataclass
class Entry:
    schedule: NewSchedule
    line: int
    key_lines: dict[str, int]

    def line_of(self, message: str) -> int:
        """The line of the key that an error begins by naming, or else the schedule's."""
        words = (_KEY_OF_WORD.get(word, word) for word in re.findall(r"\w+", message)[:3])
        return next((self.key_lines[w] for w in words if w in self.key_lines), self.line)


class _Constructor(SafeConstructor):
    """YAML 1.2 has no dates, so what looks like one stays text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_schedules(content: bytes, name: str, source: str) -> list[Entry] | None:
    """None if the file has no list of schedules, not even an empty one."""
    if len(content) > limits.MAX_APPLY_BYTES:
        raise InvalidArgument(f"{name} must be at most {limits.MAX_APPLY_BYTES} bytes")
    try:
        return _Reader(name, source).read(content)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        hint = "; quote a value that begins with * or @" if _is_bare(content, line) else ""
        raise InvalidArgument(f"{name}, line {line}: {error.problem}{hint}") from None
    except YAMLError as error:
        raise InvalidArgument(f"{name}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InvalidArgument(f"{name} is nested too deeply") from None


def _is_bare(content: bytes, line: int) -> bool:
    return any(re.search(rb":\s+[*@]", text) for text in content.splitlines()[line - 1 : line])


class _Reader:
    def __init__(self, name: str, source: str) -> None:
        self._name = name
        self._source = source
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.Constructor = _Constructor
        self._sizes: dict[int, int] = {}

    def read(self, content: bytes) -> list[Entry] | None:
        entries: dict[str, Entry] = {}
        has_list = False
        for document in list(self._yaml.compose_all(content)):
            if self._size(document) > 4 * limits.MAX_APPLY_BYTES:
                raise self._error(document, "aliases make the file too large")
            with self._at(document):  # Refuses repeated keys, and resolves << in the nodes.
                self._value(document)
            for node in self._fields(document, "the file", ["schedules"]).values():
                if not isinstance(node, SequenceNode):
                    raise self._error(node, "schedules must be a list")
                has_list = True
                for item in node.value:
                    entry = self._entry(item)
                    if (first := entries.setdefault(entry.schedule.name, entry)) is not entry:
                        message = f"the name {first.schedule.name!r} is also on line {first.line}"
                        raise self._error(item, message)
        return list(entries.values()) if has_list else None

    def _entry(self, node: Node) -> Entry:
        fields = self._fields(node, "a schedule", _SCHEDULE_KEYS)
        task = self._fields(fields.get("task"), "task", _TASK_KEYS)
        for key, given in (("name", fields), ("task", fields), ("type", task)):
            if key not in given:
                raise self._error(fields.get("task", node) if given is task else node, f"no {key}")
        options: dict[str, Any] = {"source": self._source}
        for key, value in (fields | task).items():
            with self._at(value, key):
                if key != "task":
                    options[key] = self._option(key, value)
        lines = {key: value.start_mark.line + 1 for key, value in (fields | task).items()}
        entry = Entry(NewSchedule(**options), node.start_mark.line + 1, lines)
        try:
            definition_of(entry.schedule)
        except InvalidArgument as error:
            line = entry.line_of(error.message)
            raise InvalidArgument(f"{self._name}, line {line}: {error.message}") from None
        return entry

    def _option(self, key: str, node: Node) -> object:
        if key in ("payload", "exclude"):
            return self._value(node)
        if key == "labels":
            if not isinstance(node, MappingNode):
                return labels_of(labels_in(self._value(node)))
            return {_text(name): _text(value) for name, value in node.value}
        return _PARSERS[key](_text(node)) if key in _PARSERS else option_value(key, _text(node))

    def _fields(self, node: Node | None, what: str, keys: Collection[str]) -> dict[str, Node]:
        """A key without a value counts as absent."""
        if node is None or _is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            raise self._error(node, f"{what} must be a mapping, with keys among {', '.join(keys)}")
        fields = {}
        for key_node, value in node.value:
            key = str(key_node.value)
            if key in _NOT_SUPPORTED:
                message = f"{key} is not supported: this release has no {_NOT_SUPPORTED[key]}"
                raise self._error(key_node, message)
            if key not in keys:
                near = difflib.get_close_matches(key[:100], keys, 1)
                hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(keys)}"
                raise self._error(key_node, f"{what} has no key {reprlib.repr(key)}; {hint}")
            fields[key] = value
        return {key: value for key, value in fields.items() if not _is_null(value)}

    def _value(self, node: Node) -> Any:
        return self._yaml.constructor.construct_document(node)

    def _size(self, node: Node) -> int:
        """With each alias written out."""
        if isinstance(node, ScalarNode):
            return len(node.value) + 1
        if id(node) not in self._sizes:
            is_mapping = isinstance(node, MappingNode)
            parts = [part for pair in node.value for part in pair] if is_mapping else node.value
            self._sizes[id(node)] = 1 + sum(map(self._size, parts))
        return self._sizes[id(node)]

    @contextmanager
    def _at(self, node: Node, key: str = "") -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise self._error(node, f"{key}: {error}" if key else str(error)) from None

    def _error(self, node: Node, message: str) -> InvalidArgument:
        return InvalidArgument(f"{self._name}, line {node.start_mark.line + 1}: {message}")


def _text(node: Node) -> str:
    """As it was typed, so that a name like 007 or 1.10 stays itself."""
    if not isinstance(node, ScalarNode):
        raise ValueError("it must be a single value")
    return str(node.value)


def _is_null(node: Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
