"""`raftctl task submit -f`: checks a whole file, then streams it to the cluster."""

import io
import shutil
import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, BinaryIO

import click

from raftsched import limits
from raftsched.cli.common.exits import Exit, Failure
from raftsched.cli.common.invocation import Invocation
from raftsched.cli.common.output import note, print_json, progress
from raftsched.cli.parsers.task_file import Row, read_rows
from raftsched.cli.parsers.task_rows import KEYS, new_task
from raftsched.client.clients import Client
from raftsched.client.tasks.new_task import NewTask, checked
from raftsched.client.transport.items import Refusal
from raftsched.errors import OutcomeUnknown, Unavailable

MAX_FAULTS_SHOWN = 20
MAX_KINDS_CHECKED = 20
ROWS_PER_REDRAW = 1000


@dataclass
class RowCounts:
    """What became of a file's rows."""

    rows: int = 0
    kinds: set[tuple[str, str]] = field(default_factory=set)
    """The first few pairs of queue and type."""
    counts: Counter[str] = field(default_factory=Counter)
    last_sent_line: int = 0
    exit_code: Exit = Exit.DONE


def submit_file(invocation: Invocation, source: BinaryIO, defaults: dict[str, Any]) -> RowCounts:
    client = invocation.client
    # The copy can be read twice even if the source is a pipe, and cannot change in between.
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(source, copy)
        with io.TextIOWrapper(copy, "utf-8-sig", "surrogateescape", newline="") as text:
            summary = _check(_rows(text), defaults)
            _send(client, _rows(text), defaults, summary)
    _print_counts(summary, invocation.json)
    return summary


def _rows(text: IO[str]) -> Iterator[Row]:
    text.seek(0)
    return read_rows(_lines(text), KEYS)


def _lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_CALL_BYTES), ""), 1):
        if len(line) == limits.MAX_CALL_BYTES:
            raise _bad_file(f"line {number} is longer than {limits.MAX_CALL_BYTES} characters")
        try:
            line.encode()
        except UnicodeEncodeError:
            raise _bad_file(f"line {number} is not UTF-8; save the file as UTF-8") from None
        yield line


def _bad_file(cause: str) -> Failure:
    return Failure(f"{cause}. Nothing was submitted.", Exit.BAD_INPUT)


def _check(rows: Iterator[Row], defaults: dict[str, Any]) -> RowCounts:
    summary, faults = RowCounts(), 0
    with progress("Checking rows") as show:
        for row in rows:
            summary.rows += 1
            try:
                message = checked(new_task(row, defaults))
            except ValueError as error:
                note(f"line {row.line}: {error}")
                if (faults := faults + 1) == MAX_FAULTS_SHOWN:
                    raise _bad_file(f"gave up checking after {faults} bad lines") from None
                continue
            if len(summary.kinds) < MAX_KINDS_CHECKED:
                summary.kinds.add((message.options.queue or limits.DEFAULT_QUEUE, message.type))
            if summary.rows % ROWS_PER_REDRAW == 0:
                show(summary.rows)
    if faults:
        raise _bad_file(f"{faults} bad line{'s' if faults > 1 else ''}")
    return summary


def _send(
    client: Client, rows: Iterator[Row], defaults: dict[str, Any], summary: RowCounts
) -> None:
    unanswered_lines: deque[int] = deque()

    def tasks() -> Iterator[NewTask]:
        for row in rows:
            unanswered_lines.append(row.line)
            summary.last_sent_line = row.line
            yield new_task(row, defaults)

    try:
        with progress("Submitting rows", summary.rows) as show:
            for done, outcome in enumerate(client.submit_each(tasks())):
                if isinstance(outcome, Refusal):
                    _record_refusal(unanswered_lines[0], outcome, summary)
                else:
                    summary.counts["created" if outcome.created else "existing"] += 1
                unanswered_lines.popleft()
                if done % ROWS_PER_REDRAW == 0:
                    show(done)
    except KeyboardInterrupt:
        summary.counts["unknown"] += len(unanswered_lines)
        summary.exit_code = Exit.OUTCOME_UNKNOWN
        if unanswered_lines:
            first, last = unanswered_lines[0], unanswered_lines[-1]
            note(f"lines {first} to {last}: may or may not have been submitted: interrupted")


def _record_refusal(line: int, refusal: Refusal, summary: RowCounts) -> None:
    error = refusal.error
    if isinstance(error, OutcomeUnknown):
        summary.counts["unknown"] += 1
        note(f"line {line}: may or may not have been submitted as {refusal.id}: {error}")
    else:
        summary.counts["refused"] += 1
        note(f"line {line}: not submitted: {error}")
    # Exit code 2 is kept for a file of which nothing was submitted.
    code = Exit.of(error) if isinstance(error, Unavailable) else Exit.REFUSED
    summary.exit_code = max(summary.exit_code, code)


def _print_counts(summary: RowCounts, as_json: bool) -> None:
    counts = {name: summary.counts[name] for name in ("created", "existing", "refused", "unknown")}
    submitted = counts["created"] + counts["existing"]
    unsent = summary.rows - sum(counts.values())
    if unsent:
        note(f"lines after {summary.last_sent_line}: not submitted: stopped before them")
    if as_json:
        print_json({"rows": summary.rows, "submitted": submitted, **counts, "unsent": unsent})
        return
    details = [f"{count} {name}" for name, count in {**counts, "unsent": unsent}.items() if count]
    click.echo(
        f"Submitted {submitted} of {summary.rows} rows: {', '.join(details) or 'none found'}."
    )
