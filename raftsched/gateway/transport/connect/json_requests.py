"""Reads a request in protobuf's JSON mapping.

The library does the conversion, but it lets some mistakes through: it drops whatever is not base64
from a payload, and takes `[]` for a message. So the JSON is first checked against the descriptors,
which also gives errors that say where the mistake is and what would be right.
"""

import difflib
import json
import re
import reprlib
from functools import cache
from itertools import islice
from typing import Any, NoReturn

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from raftsched import limits
from raftsched.errors import InvalidArgument

_BASE64 = re.compile(r"([A-Za-z0-9+/_-]*+)={0,2}")
_INTEGER = re.compile(r"-?[0-9]{1,20}(\.0+)?([eE]\+?[0-9]{1,2})?")
# A string, which is skipped, or the punctuation that comes before a value.
_BEFORE_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(,|[\[{](?!\s*+[\]}]))', re.DOTALL)
# The messages that JSON writes as strings.
_TEXT_FORMS = {
    "google.protobuf.Duration": (
        re.compile(r"-?[0-9]{1,12}(\.[0-9]{1,9})?s"),
        'a string of seconds, such as "90s" or "0.5s"',
    ),
    "google.protobuf.Timestamp": (
        re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:[0-5]\d)", re.ASCII),
        'a time with its zone, such as "2030-01-31T09:00:00Z"',
    ),
    "google.protobuf.FieldMask": (re.compile(r".*"), "a string of names, separated by commas"),
}
_SHOWN_CHARACTERS = 300


def parse(body: bytes, request: Message) -> None:
    """Fills in `request`, or raises InvalidArgument."""
    _limit_values(text := _text_of(body))
    try:
        content = json.loads(text, object_pairs_hook=_object, parse_constant=_constant)
        _check_message(content, request.DESCRIPTOR, "")
        json_format.ParseDict(content, request)
    except InvalidArgument:  # It is a ValueError too.
        raise
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InvalidArgument(f"the body is not JSON: {error.msg} ({place})") from None
    except RecursionError:
        raise InvalidArgument("the JSON is nested too deeply") from None
    except (json_format.ParseError, ValueError, OverflowError) as error:
        cause = str(error)[:_SHOWN_CHARACTERS].rstrip(".")
        raise InvalidArgument(f"the JSON is not a {request.DESCRIPTOR.name}: {cause}") from None


def _text_of(body: bytes) -> str:
    if not body.strip():
        # It is not taken for {}, since it is what a failed command in a pipeline leaves.
        raise InvalidArgument("the body is empty; send {} for a request without fields")
    if body.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise InvalidArgument("the body begins with a byte order mark; send UTF-8 without one")
    try:
        return body.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"the body is not UTF-8, at byte {error.start}") from None


def _limit_values(text: str) -> None:
    """Counts before parsing, since the parser keeps other threads from running until it is done."""
    if len(text) > limits.MAX_JSON_VALUES:
        values = (found for found in _BEFORE_VALUE.finditer(text) if found[1])
        if next(islice(values, limits.MAX_JSON_VALUES, None), None):
            raise InvalidArgument(f"a request may have at most {limits.MAX_JSON_VALUES} values")


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, value in pairs:
        if name in found:
            raise InvalidArgument(f"the key {reprlib.repr(name)} is given twice")
        found[name] = value
    return found


def _constant(name: str) -> NoReturn:
    raise InvalidArgument(f"the body is not JSON, which has no {name}")


def _check_message(content: object, described: Any, path: str) -> None:
    """Checks names and kinds of values. Ranges are left to the library and to the services."""
    where = path or "the request"
    if not isinstance(content, dict):
        raise InvalidArgument(f"{where} must be an object")
    fields, seen = _fields_of(described), set()
    for name, value in content.items():
        if (field := fields.get(name)) is None:
            hint = _hint(name, [each.json_name for each in described.fields])
            raise InvalidArgument(f"{where} has no field {reprlib.repr(name)}; {hint}")
        if field.number in seen:
            raise InvalidArgument(f"{where} has both {field.name} and {field.json_name}")
        seen.add(field.number)
        if value is not None:
            _check_field(value, field, f"{path}.{name}" if path else name)


def _check_field(content: object, field: Any, path: str) -> None:
    if field.message_type and field.message_type.GetOptions().map_entry:
        if not isinstance(content, dict):
            raise InvalidArgument(f"{path} must be an object")
        for key, value in content.items():
            place = f"{path}[{reprlib.repr(key)}]"
            _check_value(value, field.message_type.fields_by_name["value"], place)
    elif field.default_value == []:  # Older releases of protobuf lack `is_repeated`.
        if not isinstance(content, list):
            raise InvalidArgument(f"{path} must be an array")
        for index, value in enumerate(content):
            _check_value(value, field, f"{path}[{index}]")
    else:
        _check_value(content, field, path)


def _check_value(value: object, field: Any, path: str) -> None:
    if field.message_type and field.message_type.full_name not in _TEXT_FORMS:
        _check_message(value, field.message_type, path)
    elif wanted := _wanted_instead(value, field):
        raise InvalidArgument(f"{path} must be {wanted}")


def _wanted_instead(value: object, field: Any) -> str:
    """What the field takes, or "" if the value is of that kind."""
    match field.cpp_type:
        case FieldDescriptor.CPPTYPE_MESSAGE:
            form, wanted = _TEXT_FORMS[field.message_type.full_name]
            fits = isinstance(value, str) and form.fullmatch(value) is not None
        case FieldDescriptor.CPPTYPE_STRING if field.type == FieldDescriptor.TYPE_BYTES:
            digits = _BASE64.fullmatch(value) if isinstance(value, str) else None
            fits = digits is not None and digits.end(1) % 4 != 1
            wanted = "a string of base64 on one line, such as jq's @base64 makes"
        case FieldDescriptor.CPPTYPE_STRING:
            fits, wanted = isinstance(value, str), "a string"
        case FieldDescriptor.CPPTYPE_BOOL:
            fits, wanted = isinstance(value, bool), "true or false"
        case FieldDescriptor.CPPTYPE_ENUM:
            # The library's own mapping fails on a key with half of a surrogate pair.
            names = list(field.enum_type.values_by_name)
            fits = type(value) is int or (isinstance(value, str) and value in names)
            wanted = "" if fits else f"one of {', '.join(names)}"
        case FieldDescriptor.CPPTYPE_DOUBLE | FieldDescriptor.CPPTYPE_FLOAT:
            fits, wanted = type(value) in (int, float, str), "a number"
        case _:
            fits = type(value) in (int, float, str) and _INTEGER.fullmatch(str(value)) is not None
            wanted = "a whole number"
    return "" if fits else wanted


@cache
def _fields_of(described: Descriptor) -> dict[str, FieldDescriptor]:
    """A field goes by its name in the proto file, and by that name in camel case."""
    return {name: field for field in described.fields for name in (field.name, field.json_name)}


def _hint(name: str, known: list[str]) -> str:
    if near := difflib.get_close_matches(name[:100], known, 1):
        return f"did you mean {near[0]}?"
    return f"its fields are {', '.join(known)}" if known else "it has no fields"
