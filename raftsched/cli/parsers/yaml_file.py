"""Reads a YAML 1.2 file for `raftctl apply`, whose top-level keys hold lists.

It keeps the parser's nodes, so that every error can give its line.
"""

import difflib
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from raftsched import limits
from raftsched.cli.parsers.yaml_values import (
    is_blank,
    is_null,
    items_of,
    json_of,
    text_of,
    text_yaml,
    yaml_errors,
)
from raftsched.errors import InvalidArgument

# These keys hold lists or mappings, so a blank value is a natural way to say "none".
_MAY_BE_BLANK = {
    "exclude",
    "labels",
    "headers",
    "payload",
    "params",
    "depends_on",
    "on_success",
    "on_failure",
}


class YamlFile:
    """A parsed file. `sections` has the items of each top-level list, from all its documents."""

    def __init__(self, content: bytes, name: str, keys: Collection[str]) -> None:
        if len(content) > limits.MAX_APPLY_BYTES:
            raise InvalidArgument(f"{name} must be at most {limits.MAX_APPLY_BYTES} bytes")
        self.name = name
        self.sections: dict[str, list[Node]] = {}
        self._content = content
        self._yaml = text_yaml()
        self._sizes: dict[int, int] = {}
        with yaml_errors(name, content):
            for document in list(self._yaml.compose_all(content)):
                self._read(document, keys)

    def fields(self, node: Node | None, what: str, keys: Collection[str]) -> dict[str, Node]:
        """A mapping's values by key. `null` counts as absent, and a blank value is an error."""
        fields = self._mapping(node, what, keys)
        for key, (key_node, value) in fields.items():
            if is_blank(value) and key not in _MAY_BE_BLANK:
                raise self.error(key_node, f"{key} has no value; give one, or leave the key out")
        return {key: value for key, (_, value) in fields.items() if not is_null(value)}

    def value(self, node: Node) -> Any:
        """Converts a node to lists, dicts and strings."""
        return self._yaml.constructor.construct_document(node)

    def payload(self, node: Node) -> object:
        with yaml_errors(self.name, self._content):
            return json_of(node)

    def texts(self, node: MappingNode) -> dict[str, str]:
        with yaml_errors(self.name, self._content):
            return {key: text_of(value) for key, value in items_of(node)}

    @contextmanager
    def at(self, node: Node, key: str = "") -> Iterator[None]:
        """Adds the node's file and line to a ValueError or TypeError that the block raises."""
        try:
            yield
        except (ValueError, TypeError) as error:
            if str(error).startswith(f"{self.name}, line "):
                raise
            raise self.error(node, f"{key}: {error}" if key else str(error)) from None

    def error(self, node: Node, message: str) -> InvalidArgument:
        return InvalidArgument(f"{self.name}, line {line_of(node)}: {message}")

    def _read(self, document: Node, keys: Collection[str]) -> None:
        if self._size(document) > 4 * limits.MAX_APPLY_BYTES:
            raise self.error(document, "aliases make the file too large")
        with self.at(document):  # Refuses repeated keys, and resolves << in the nodes.
            self.value(document)
        for key, (_, node) in self._mapping(document, "the file", keys).items():
            if isinstance(node, SequenceNode):
                self.sections.setdefault(key, []).extend(node.value)
            elif not is_null(node):
                raise self.error(node, f"{key} must be a list")

    def _mapping(
        self, node: Node | None, what: str, keys: Collection[str]
    ) -> dict[str, tuple[Node, Node]]:
        """The nodes of each key and its value."""
        if node is None or is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            raise self.error(node, f"{what} must be a mapping, with keys among {', '.join(keys)}")
        pairs = {}
        for key_node, value in node.value:
            if (key := str(key_node.value)) not in keys:
                near = difflib.get_close_matches(key[:100], keys, 1)
                hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(keys)}"
                raise self.error(key_node, f"{what} has no key {reprlib.repr(key)}; {hint}")
            pairs[key] = key_node, value
        return pairs

    def _size(self, node: Node) -> int:
        """The node's size with every alias expanded."""
        if isinstance(node, ScalarNode):
            return len(node.value) + 1
        if id(node) not in self._sizes:
            is_mapping = isinstance(node, MappingNode)
            parts = [part for pair in node.value for part in pair] if is_mapping else node.value
            self._sizes[id(node)] = 1 + sum(map(self._size, parts))
        return self._sizes[id(node)]


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1
