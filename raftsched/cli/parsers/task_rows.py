"""Turns the rows of a task file into tasks. A cell is read like the flag of the same name."""

import re
import reprlib
from collections.abc import Callable
from typing import Any

import msgspec

from raftsched.cli.common.parameters import (
    labels_of,
    parse_duration,
    parse_json,
    parse_label,
    parse_switch,
    parse_time,
    parse_whole_number,
)
from raftsched.cli.parsers.task_file import Row
from raftsched.client.tasks.new_task import NewTask
from raftsched.task_options import OPTIONS, Kind

# A comma or semicolon separates two labels only where another NAME= follows.
_BETWEEN_LABELS = re.compile(r"\s*[,;]\s*(?=[\w.:/-]+=)")
# A spreadsheet shows a long number like 1.2E+15. The last digits are lost, so ids would collide.
_ROUNDED = re.compile(r"[1-9](?:[.,][0-9]+)?E\+[0-9]{2}")
# A spreadsheet writes this for one and a half in some countries, and for 1500 in others.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_decode = msgspec.json.Decoder(float_hook=str).decode


def _text(value: Any) -> Any:
    """Where text is wanted, take a whole number or a boolean as JSON spells it."""
    return msgspec.json.encode(value).decode() if isinstance(value, int) else value


def _id(text: str) -> str:
    if _ROUNDED.fullmatch(text):
        raise ValueError(f"{text} is a number that a spreadsheet has rounded; format it as text")
    return text


def _fraction(text: str) -> float:
    return float(text.replace(",", "."))


def _ids(text: str) -> object:
    """A JSON list, or ids with spaces between. An id may hold a comma, but not end in one here."""
    if text.startswith("["):
        return [_text(each) for each in _decode(text)]
    return [each.rstrip(",;") for each in text.split()]


def labels_in(value: object) -> list[tuple[str, Any]]:
    match value:
        case dict():
            return [(name, _text(v)) for name, v in value.items()]
        case list():
            return [parse_label(str(label)) for label in value]
        case str() if value.startswith("{"):
            return labels_in(_decode(value))
        case _:
            return [parse_label(label) for label in _BETWEEN_LABELS.split(str(value))]


_PARSER_OF_KIND: dict[Kind, Callable[[str], object]] = {
    Kind.NAME: str,
    Kind.TEXT: str,
    Kind.CHOICE: str,
    Kind.COUNT: parse_whole_number,
    Kind.FRACTION: _fraction,
    Kind.DURATION: parse_duration,
    Kind.FLAG: parse_switch,
}
_PARSERS: dict[str, Callable[[str], object]] = {
    "payload": parse_json,
    "type": str,
    **dict.fromkeys(["id", "key"], _id),
    **dict.fromkeys(["at", "expires"], parse_time),
    **dict.fromkeys(["delay", "max_delay", "jitter"], parse_duration),
    **dict.fromkeys(["replace", "singleton"], parse_switch),
    "depends_on": _ids,
    **{
        name: _PARSER_OF_KIND[option.kind]
        for name, option in OPTIONS.items()
        if option.in_cli and option.kind in _PARSER_OF_KIND
    },
}
# Where a flag and the SDK's option differ in name, a file may use either.
_OPTION_OF = {"in": "delay", "label": "labels", "header": "headers"}

KEYS = (*_PARSERS, *_OPTION_OF, "labels", "headers")


def option_value(option: str, value: object) -> object:
    if isinstance(value, list):
        return [_text(each) for each in value]
    return _PARSERS[option](str(value)) if type(value) in (str, int) else value


def new_task(row: Row, defaults: dict[str, Any]) -> NewTask:
    """Make a task of a row, with `defaults` from the flags. A ValueError names the bad key."""
    if row.fault:
        raise ValueError(row.fault)
    options: dict[str, Any] = {}
    pairs: dict[str, list[tuple[str, str]]] = {"labels": [], "headers": []}
    for key, value in row.cells:
        option = _OPTION_OF.get(key, key)
        if option in options:
            raise ValueError(f"{key} is given twice")
        if key not in KEYS:
            raise ValueError(f"unknown key {reprlib.repr(key)}; the keys are {', '.join(KEYS)}")
        try:
            if option in pairs:
                pairs[option] += labels_in(value)
            elif row.is_csv and _PARSERS[option] is parse_duration and _GROUPED.fullmatch(value):
                raise ValueError(
                    f"{value} is ambiguous; write {value}s or {value.replace('.', '')}s"
                )
            else:
                options[option] = option_value(option, value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    for option, given in pairs.items():
        if given:
            options[option] = defaults.get(option, {}) | labels_of(given)
    if "at" in options or "delay" in options:
        options = {"at": None, "delay": None} | options  # A row's own time beats both flags.
    options = defaults | options
    if "type" not in options:
        raise ValueError("type is missing; give it here, or for all rows as TYPE")
    return NewTask(**options)
