"""Reads the rows of a task file, JSON Lines or CSV, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec

from raftsched import limits

# The header may stand below a title, within this many lines.
HEAD_LINES = 30
DELIMITERS = ",;\t|"

_TOTAL = re.compile(r"(?:Total|TOTAL|Subtotal|Grand [Tt]otal):?")


class Row(NamedTuple):
    line: int
    cells: list[tuple[str, Any]]
    """Keys and values. A payload is JSON text."""
    fault: str | None = None
    is_csv: bool = False


@lru_cache(maxsize=256)
def normal_key(text: str) -> str:
    """`Max Attempts`, `maxAttempts` and `--max-attempts` are all `max_attempts`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", text).strip("_").lower()


def read_rows(lines: Iterable[str], keys: Collection[str]) -> Iterator[Row]:
    """Yields every row that is not empty, after detecting the format and a CSV's header.

    If an error makes the rest of the file unreadable, a last row carries it as its `fault`.
    """
    remaining = iter(lines)
    skipped = 0
    for first in remaining:
        if first.strip():
            break
        skipped += 1
    else:
        return
    head = [first, *islice(remaining, HEAD_LINES)]
    _, position, delimiter = min(
        (-sum(key in keys for key in _header(line, delimiter)), position, delimiter)
        for position, line in enumerate(head)
        for delimiter in DELIMITERS
    )
    if first.lstrip().startswith("{"):
        yield from _json_rows(chain(head, remaining), skipped + 1)
    elif any(key in keys for key in _header(head[position], delimiter)):
        yield from _csv_rows(
            chain(head[position:], remaining), skipped + position + 1, delimiter, keys
        )
    elif first.lstrip().startswith("["):
        yield Row(skipped + 1, [], "this is a JSON array; write one object a line (jq -c '.[]')")
    else:
        yield Row(
            skipped + 1, [], "expected a JSON object, or a CSV header such as type,payload,at"
        )


def _header(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True), [])
    return [normal_key(cell) for cell in cells]


def _json_rows(lines: Iterable[str], first_line: int) -> Iterator[Row]:
    decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    # An id or a label may look like a number, and 1.10 must not become 1.1.
    decode_value = msgspec.json.Decoder(float_hook=str).decode
    for number, line in enumerate(lines, first_line):
        if not line.strip():
            continue
        try:
            raw = [(normal_key(key), value) for key, value in decode_object(line).items()]
            cells = [
                (key, str(value, "utf-8") if key == "payload" else decode_value(value))
                for key, value in raw
                if bytes(value) != b"null"
            ]
        except (ValueError, RecursionError) as error:
            yield Row(number, [], f"each line must be one JSON object ({error})")
        else:
            yield Row(number, cells)


def _csv_rows(
    lines: Iterable[str], first_line: int, delimiter: str, keys: Collection[str]
) -> Iterator[Row]:
    csv.field_size_limit(limits.MAX_CALL_BYTES)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first_line
    try:
        titles = next(reader)
        header = [normal_key(title) for title in titles]
        if unknown := [t for t, key in zip(titles, header, strict=True) if key and key not in keys]:
            yield Row(number, [], f"unknown column {unknown[0]!r}; the keys are {', '.join(keys)}")
            return
        number = first_line + reader.line_num
        for values in reader:
            if values != titles and (row := _csv_row(number, header, values)) is not None:
                yield row
            number = first_line + reader.line_num
    except csv.Error as error:
        yield Row(number, [], f'broken CSV ({error}); a " inside a quoted cell is written ""')


def _csv_row(number: int, header: list[str], values: list[str]) -> Row | None:
    cells = []
    for column, value in enumerate(values):
        if value := value.strip():
            if column >= len(header) or not header[column]:
                fault = f"column {column + 1} has a value but no header"
                return Row(number, [], f"{fault}; quote a cell that holds the separator")
            cells.append((header[column], value))
    if cells and _TOTAL.fullmatch(cells[0][1]):
        return Row(number, [], "this looks like a spreadsheet's row of totals; delete it")
    if cells and any(header[len(values) :]):
        # A cut-off row would lose its due time, and a footer would become a task.
        return Row(number, [], f"it has {len(values)} of the header's {len(header)} columns")
    return Row(number, cells, is_csv=True) if cells else None
