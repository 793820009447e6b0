"""Turns YAML into values without changing what was typed.

YAML guesses a type from how a value looks, which makes 1.1 of the name `1.10` and 7 of `007`. Here
a value stays text, and whatever uses it parses it. Only a payload has types of its own.
"""

import math
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from raftsched.errors import InvalidArgument

_TAG = "tag:yaml.org,2002:"
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")


class _TextConstructor(SafeConstructor):
    """Constructs every scalar but null as a string."""


for _kind in ("int", "float", "bool", "timestamp", "value", "merge"):
    _TextConstructor.add_constructor(_TAG + _kind, SafeConstructor.construct_yaml_str)


def text_yaml() -> YAML:
    """A reader of YAML 1.2 that keeps values as text, and refuses a repeated key."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _TextConstructor
    return yaml


@contextmanager
def yaml_errors(name: str, content: bytes) -> Iterator[None]:
    """Turns the library's errors into an InvalidArgument that names the file and the line."""
    try:
        yield
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        is_bare = any(re.search(rb":\s+[*@]", s) for s in content.splitlines()[line - 1 : line])
        hint = "; quote a value that begins with * or @" if is_bare else ""
        # Text that was copied from a page may have one, and YAML notices up to a line later.
        for number, text in list(enumerate(content.splitlines()[:line], 1))[-2:]:
            if "\N{NO-BREAK SPACE}".encode() in text:
                hint = f"; line {number} has a no-break space, which YAML does not take as a space"
        raise InvalidArgument(f"{name}, line {line}: {error.problem}{hint}") from None
    except YAMLError as error:
        raise InvalidArgument(f"{name}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InvalidArgument(f"{name} is nested too deeply") from None


def text_of(node: Node) -> str:
    """A scalar as it was typed, so that a name like 007 or 1.10 is not changed."""
    if not isinstance(node, ScalarNode):
        raise ValueError("it must be a single value")
    return str(node.value)


def is_null(node: Node) -> bool:
    return bool(node.tag == _TAG + "null")


def is_blank(node: Node) -> bool:
    """Whether nothing was written, as when a template's variable is unset. `null` is not blank."""
    return isinstance(node, ScalarNode) and not node.value.strip()


def items_of(node: MappingNode) -> Iterator[tuple[str, Node]]:
    """The keys and values of a mapping whose keys the user chooses."""
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise _error(key, "a key must be a single value; quote a value that has {{ in it")
        # YAML reads {amount: 1,500} as the amount 1, and a key 500 without a value.
        if node.flow_style and is_null(value) and is_blank(value):
            problem = f"{reprlib.repr(key.value)} has no value; quote a value that has a comma"
            raise _error(key, problem)
        yield key.value, value


def json_of(node: Node) -> msgspec.Raw:
    """A payload as JSON, in which numbers keep every digit. Raises an error for `yaml_errors`."""
    return msgspec.Raw(msgspec.json.encode(_json_value(node)))


def _json_value(node: Node) -> object:
    match node, str(node.tag).removeprefix(_TAG):
        case MappingNode(), "map":
            return {key: _json_value(value) for key, value in items_of(node)}
        case SequenceNode(), "seq":
            return [_json_value(item) for item in node.value]
        case ScalarNode(), "str" | "timestamp" | "value" | "merge":
            return node.value
        case ScalarNode(), "null":
            return None
        case ScalarNode(), "bool" if node.value.lower() in SafeConstructor.bool_values:
            return SafeConstructor.bool_values[node.value.lower()]
        case ScalarNode(), "int" | "float":
            return _json_number(node)
        case _, kind:
            raise _error(node, f"a payload is JSON, which has no !!{kind}")


def _json_number(node: Node) -> msgspec.Raw:
    # JSON needs a digit on each side of the point, and supplying one loses nothing.
    text = re.sub(r"\.(?![0-9])", ".0", re.sub(r"^(-?)\.(?=[0-9])", r"\g<1>0.", node.value))
    if not _JSON_NUMBER.fullmatch(text) or ("e" in text.lower() and math.isinf(float(text))):
        raise _error(
            node,
            f"{reprlib.repr(node.value)} would not arrive as it is written; quote it if it is"
            " text, or write the number in plain digits, with no leading 0 or +",
        )
    return msgspec.Raw(text.encode())


def _error(node: Node, problem: str) -> ConstructorError:
    return ConstructorError(problem=problem, problem_mark=node.start_mark)
