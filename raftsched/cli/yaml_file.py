"""Reads a YAML 1.2 file that is made of lists. Every error gives its line."""

import difflib
import re
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from raftsched import limits
from raftsched.errors import InvalidArgument


class _Constructor(SafeConstructor):
    """YAML 1.2 has no dates, so what looks like one stays text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class YamlFile:
    """`sections` has the items of each list that the file has, from all of its documents."""

    def __init__(self, content: bytes, name: str, keys: Collection[str]) -> None:
        if len(content) > limits.MAX_APPLY_BYTES:
            raise InvalidArgument(f"{name} must be at most {limits.MAX_APPLY_BYTES} bytes")
        self.name = name
        self.sections: dict[str, list[Node]] = {}
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.Constructor = _Constructor
        self._sizes: dict[int, int] = {}
        try:
            for document in list(self._yaml.compose_all(content)):
                self._read(document, keys)
        except MarkedYAMLError as error:
            line = error.problem_mark.line + 1
            hint = "; quote a value that begins with * or @" if _is_bare(content, line) else ""
            raise InvalidArgument(f"{name}, line {line}: {error.problem}{hint}") from None
        except YAMLError as error:
            raise InvalidArgument(f"{name}: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise InvalidArgument(f"{name} is nested too deeply") from None

    def fields(self, node: Node | None, what: str, keys: Collection[str]) -> dict[str, Node]:
        """A key without a value counts as absent."""
        if node is None or _is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            raise self.error(node, f"{what} must be a mapping, with keys among {', '.join(keys)}")
        fields = {}
        for key_node, value in node.value:
            if (key := str(key_node.value)) not in keys:
                near = difflib.get_close_matches(key[:100], keys, 1)
                hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(keys)}"
                raise self.error(key_node, f"{what} has no key {reprlib.repr(key)}; {hint}")
            fields[key] = value
        return {key: value for key, value in fields.items() if not _is_null(value)}

    def value(self, node: Node) -> Any:
        return self._yaml.constructor.construct_document(node)

    @contextmanager
    def at(self, node: Node, key: str = "") -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise self.error(node, f"{key}: {error}" if key else str(error)) from None

    def error(self, node: Node, message: str) -> InvalidArgument:
        return InvalidArgument(f"{self.name}, line {line_of(node)}: {message}")

    def _read(self, document: Node, keys: Collection[str]) -> None:
        if self._size(document) > 4 * limits.MAX_APPLY_BYTES:
            raise self.error(document, "aliases make the file too large")
        with self.at(document):  # Refuses repeated keys, and resolves << in the nodes.
            self.value(document)
        for key, node in self.fields(document, "the file", keys).items():
            if not isinstance(node, SequenceNode):
                raise self.error(node, f"{key} must be a list")
            self.sections.setdefault(key, []).extend(node.value)

    def _size(self, node: Node) -> int:
        """With each alias written out."""
        if isinstance(node, ScalarNode):
            return len(node.value) + 1
        if id(node) not in self._sizes:
            is_mapping = isinstance(node, MappingNode)
            parts = [part for pair in node.value for part in pair] if is_mapping else node.value
            self._sizes[id(node)] = 1 + sum(map(self._size, parts))
        return self._sizes[id(node)]


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def text_of(node: Node) -> str:
    """As it was typed, so that a name like 007 or 1.10 stays itself."""
    if not isinstance(node, ScalarNode):
        raise ValueError("it must be a single value")
    return str(node.value)


def _is_null(node: Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def _is_bare(content: bytes, line: int) -> bool:
    return any(re.search(rb":\s+[*@]", text) for text in content.splitlines()[line - 1 : line])
