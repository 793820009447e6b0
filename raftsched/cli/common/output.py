"""Tables, JSON, warnings and progress. Results go to stdout and everything else to stderr."""

import os
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from typing import Any

import click

# A table takes its columns' widths from this many rows, and streams the rest.
MEASURED_ROWS = 1000

# Control and text-direction characters, by which stored text could take over a terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_duration(duration: timedelta) -> str:
    rest_ms, text = round(duration.total_seconds() * 1000), ""
    for unit, unit_ms in _UNITS_MS.items():
        count, rest_ms = divmod(rest_ms, unit_ms)
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def format_cell(value: object) -> str:
    match value:
        case None | "" | [] | ():
            return "-"
        case bool():
            return "yes" if value else "no"
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%S}Z"
        case timedelta():
            return format_duration(value)
        case dict():
            return format_cell([f"{name}={each}" for name, each in value.items()])
        case list() | tuple():
            return ",".join(map(format_cell, value))
        case _:
            return printable(str(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row and nothing cut off, so that ids can be copied and lines grepped."""
    from rich.cells import cell_len

    def aligned(cells: Sequence[str]) -> str:
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(cells, widths, strict=True))
        return "  ".join(padded).rstrip()

    lines = ([format_cell(value) for value in row] for row in rows)
    measured = list(islice(lines, MEASURED_ROWS))
    widths = [max(map(cell_len, column)) for column in zip(headings, *measured, strict=True)]
    click.echo(_styled(aligned([heading.upper() for heading in headings]), bold=True))
    for line in chain(measured, lines):
        click.echo(aligned(line))


def print_fields(fields: Mapping[str, object], *repeated: tuple[str, object]) -> None:
    """Prints aligned `name: value` lines. `repeated` is for names that occur more than once."""
    rows = [*fields.items(), *repeated]
    width = max(len(name) for name, _ in rows) + 1
    for name, value in rows:
        click.echo(f"{name + ':':<{width}}  {format_cell(value)}")


def print_lines(text: str) -> None:
    """Prints stored text indented, so that it cannot be mistaken for raftctl's own output."""
    for line in text.removesuffix("\n").split("\n") if text else ():
        click.echo(f"  {printable(line.removesuffix(chr(13)).expandtabs())}".rstrip())


def print_outcome(as_json: bool, text: str, **fields: object) -> None:
    if as_json:
        print_json(fields)
    else:
        click.echo(text)


def in_seconds(fields: Mapping[str, object], durations: Container[str] = ()) -> dict[str, object]:
    """For JSON: each duration becomes NAME_s. `durations` names those that may be None."""
    return {
        f"{name}_s" if isinstance(value, timedelta) or name in durations else name: (
            value.total_seconds() if isinstance(value, timedelta) else value
        )
        for name, value in fields.items()
    }


def as_json_data(value: Any) -> Any:
    """Converts dataclasses to dicts, at any depth, with durations as in `in_seconds`."""
    if is_dataclass(value):
        members = {field.name: as_json_data(getattr(value, field.name)) for field in fields(value)}
        return in_seconds(members, [f.name for f in fields(value) if f.type == timedelta | None])
    return [as_json_data(each) for each in value] if isinstance(value, list) else value


def print_json(value: object) -> None:
    """Prints indented JSON. The value may hold dataclasses and datetimes."""
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(as_json_data(value))).decode())


def print_json_array(items: Iterable[object]) -> None:
    """Streams an array with one item a line.

    If `items` raises, the array is left unclosed, so that no parser takes it for complete.
    """
    import msgspec

    opening = "[\n"
    for item in items:
        click.echo(f"{opening}  {msgspec.json.encode(as_json_data(item)).decode()}", nl=False)
        opening = ",\n"
    click.echo("[]" if opening == "[\n" else "\n]")


def note(message: str) -> None:
    click.echo(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    click.echo(f"{_styled('Warning:', fg='yellow')} {printable(message)}", file=sys.stderr)


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a bar if stderr is a terminal. Call what this yields with the amount done so far."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as display:
        bar = display.add_task(printable(description), total=total)
        yield lambda done: display.update(bar, completed=done)


def _styled(text: str, *, bold: bool | None = None, fg: str | None = None) -> str:
    """Styles text unless NO_COLOR is set. click.echo strips the style outside a terminal."""
    return text if os.environ.get("NO_COLOR") else click.style(text, bold=bold, fg=fg)
