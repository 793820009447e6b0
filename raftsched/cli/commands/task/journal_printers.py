"""Prints a durable function's journal and mailbox for `raftctl`."""

import base64
from collections import deque
from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import click

from raftsched.cli.commands.task.printers import cut, headline, shown
from raftsched.cli.common.output import format_cell, print_json_array, print_table
from raftsched.client.enums import EntryStatus

if TYPE_CHECKING:
    from raftsched.client.tasks.journals import JournalEntry, WaitingSignal

DESCRIBED_ROWS = 50

_HEADINGS = ["entry", "kind", "status", "started", "took", "details"]
_CELL_CHARACTERS = 80


def print_entries(entries: Iterable["JournalEntry"], as_json: bool) -> None:
    if as_json:
        print_json_array(map(entry_json, entries))
    else:
        print_table(_HEADINGS, map(_row, entries))


def print_overview(entries: Iterable["JournalEntry"], signals: list["WaitingSignal"]) -> None:
    """The part of `describe` that shows the last entries, and the signals that are next."""
    if last := deque(enumerate(entries), DESCRIBED_ROWS):
        click.echo()
        if earlier := last[0][0]:
            click.echo(f"Earlier entries, which `raftctl task journal` lists: {earlier}")
        print_table(_HEADINGS, (_row(entry) for _, entry in last))
    if signals:
        click.echo()
        rows = ([each.name, each.send_time] for each in signals[:DESCRIBED_ROWS])
        print_table(["waiting signal", "sent"], rows)
        if (later := len(signals) - DESCRIBED_ROWS) > 0:
            click.echo(f"Later signals: {later}")


def entry_json(entry: "JournalEntry") -> dict[str, Any]:
    import msgspec

    data = {each.name: getattr(entry, each.name) for each in fields(entry)}
    raw = data.pop("raw_result")
    try:  # The JSON is passed on as it is, so that numbers keep every digit.
        result: dict[str, Any] = {
            "result": msgspec.Raw(msgspec.json.format(raw.decode() or "null", indent=-1))
        }
    except ValueError:  # A worker in another language may record any bytes.
        result = {"result": None, "result_base64": base64.b64encode(raw).decode()}
    return {"label": entry.label} | data | result


def _row(entry: "JournalEntry") -> list[object]:
    took = entry.end_time and entry.end_time - entry.start_time
    return [entry.label, entry.kind, entry.status, entry.start_time, took, _details(entry)]


def _details(entry: "JournalEntry") -> str:
    parts = [entry.child_id] if entry.child_id else []
    if entry.child_count:
        parts.append(f"children: {entry.child_count}")
    if entry.status is EntryStatus.PENDING and entry.wake_time:
        parts.append(f"until {format_cell(entry.wake_time)}")
    if entry.raw_result:
        parts.append(cut(shown(entry.raw_result), _CELL_CHARACTERS))
    if entry.failed_tries:
        parts.append(f"failed tries: {entry.failed_tries}")
    if entry.error:
        parts.append(cut(headline(entry.error), _CELL_CHARACTERS))
    return "; ".join(parts)
