"""`raftctl outbox`: runs a relay, and manages the rows that the cluster refused."""

import logging
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import click

from raftsched.cli.common.exits import Failure, require_consent
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import (
    note,
    print_json_array,
    print_outcome,
    print_table,
    printable,
)

if TYPE_CHECKING:
    from raftsched.outbox import Relay

_url = click.argument("url", envvar="RAFTSCHED_OUTBOX_URL")
_rows = click.option(
    "--row",
    "rows",
    type=click.IntRange(1, 2**63 - 1),
    metavar="NUMBER",
    multiple=True,
    help="A row, as `list` shows it. May be repeated.",
)
_all = click.option("--all", "every", is_flag=True, help="Every refused row.")


@click.group(cls=Group)
def outbox() -> None:
    """Deliver the tasks that were submitted with a database transaction.

    URL is postgresql://USER@HOST/DATABASE or sqlite:///FILE. It defaults to RAFTSCHED_OUTBOX_URL,
    which keeps a password out of the list of processes.
    """


@outbox.command()
@_url
@click.option("--once", is_flag=True, help="Deliver what is there now, and exit.")
@pass_invocation
def relay(invocation: Invocation, /, url: str, once: bool) -> None:
    """Deliver committed rows until stopped. Any number of relays may run."""
    running = _relay(invocation, url)
    stderr = logging.StreamHandler()
    stderr.setFormatter(_OneLineFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[stderr])
    if once:
        count = running.run_once()
        print_outcome(invocation.json, f"Delivered {count}.", delivered=count)
        if left := len(running.failed_rows()):
            raise Failure(f"Refused rows: {left}. `raftctl outbox list` shows them")
        return
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: running.stop())
    note("Relaying the outbox. Press Ctrl-C to stop.")
    # On this thread, a signal could arrive while `run` holds the lock that `stop` needs.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(running.run).result()


@outbox.command("list")
@_url
@pass_invocation
def list_(invocation: Invocation, /, url: str) -> None:
    """List the rows that were refused, and those whose last try failed."""
    failed = _relay(invocation, url).failed_rows()
    if invocation.json:
        print_json_array(failed)
    else:
        rows = ([f.row, f.task_id, f.create_time, f.refused, f.held_back, f.error] for f in failed)
        print_table(["row", "task", "written", "refused", "held back", "error"], rows)


@outbox.command()
@_url
@_rows
@_all
@pass_invocation
def retry(invocation: Invocation, /, url: str, rows: tuple[int, ...], every: bool) -> None:
    """Have refused rows sent again."""
    _require_choice(rows, every)
    _change(invocation, _relay(invocation, url).retry, rows, "Retried")


@outbox.command()
@_url
@_rows
@_all
@click.option("--yes", is_flag=True, help="Do not ask first.")
@pass_invocation
def drop(
    invocation: Invocation, /, url: str, rows: tuple[int, ...], every: bool, yes: bool
) -> None:
    """Delete refused rows, and so let the later rows of their keys go."""
    _require_choice(rows, every)
    if every and not yes:
        require_consent("Delete every refused row? Their tasks will never run.")
    _change(invocation, _relay(invocation, url).drop, rows, "Dropped")


def _relay(invocation: Invocation, url: str) -> "Relay":
    from raftsched.outbox import Relay

    return Relay(url, invocation.client)


def _require_choice(rows: tuple[int, ...], every: bool) -> None:
    if bool(rows) == every:
        raise click.UsageError("Give either --row or --all.")


def _change(
    invocation: Invocation,
    change: Callable[[tuple[int, ...] | None], list[int]],
    rows: tuple[int, ...],
    done: str,
) -> None:
    changed = change(rows or None)
    print_outcome(invocation.json, f"{done} {len(changed)}.", rows=changed)
    if missing := sorted(set(rows) - set(changed)):
        raise Failure(f"These are not refused rows: {', '.join(map(str, missing))}")


class _OneLineFormatter(logging.Formatter):
    """An error can quote a task's id, which must not be able to forge a log record."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
