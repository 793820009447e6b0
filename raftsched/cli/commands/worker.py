"""`raftctl worker`: imports an app and runs its workers, or lists those that are connected."""

import dataclasses
import importlib
import logging
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from raftsched.addresses import Address
from raftsched.cli.common.exits import Failure
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import format_duration, print_json_array, print_table, printable
from raftsched.cli.common.parameters import DURATION
from raftsched.client.settings import Settings
from raftsched.errors import InvalidArgument
from raftsched.limits import DEFAULT_CONCURRENCY, MIB
from raftsched.worker.task_context import current
from raftsched.worker.worker import DEFAULT_DRAIN_TIMEOUT, DEFAULT_LEASE, DEFAULT_MISMATCH_WAIT

if TYPE_CHECKING:
    from raftsched.app import App
    from raftsched.client.cluster.status import WorkerStatus
    from raftsched.worker.handler import Handler
    from raftsched.worker.supervision.replacing import ReplaceableWorker

logger = logging.getLogger("raftsched.worker")

MAX_PROCESSES = 256
RELOAD_DRAIN_TIMEOUT = timedelta(seconds=1)


@click.group(cls=Group)
def worker() -> None:
    """Run and list workers."""


@worker.command()
@click.argument("target", metavar="[MODULE:APP]", required=False)
@click.option(
    "--queue", "queues", multiple=True, help="A queue to serve. Default: those of the handlers."
)
@click.option(
    "--concurrency",
    default=DEFAULT_CONCURRENCY,
    show_default=True,
    help="How many handlers run at once in each process.",
)
@click.option("--reserved", default=0, help="How many of those slots are for critical tasks only.")
@click.option(
    "--serve-tenant",
    "tenants",
    metavar="NAME",
    multiple=True,
    help="Serve this tenant's queues. Repeat it to have tenants take turns. Default: --tenant.",
)
@click.option(
    "--processes",
    type=click.IntRange(1, MAX_PROCESSES),
    help="Run this many worker processes, and replace any that dies.",
)
@click.option(
    "--lease",
    type=DURATION,
    default=format_duration(DEFAULT_LEASE),
    show_default=True,
    help="How long after its last heartbeat a worker loses its tasks.",
)
@click.option(
    "--drain-timeout",
    type=DURATION,
    help="How long handlers may run once the worker is told to stop. Their tasks are then handed"
    f" back. Default: {format_duration(DEFAULT_DRAIN_TIMEOUT)}, or"
    f" {format_duration(RELOAD_DRAIN_TIMEOUT)} with --reload.",
)
@click.option(
    "--mismatch-wait",
    type=DURATION,
    default=format_duration(DEFAULT_MISMATCH_WAIT),
    show_default=True,
    help="How long a task whose payload does not fit its handler waits for another worker.",
)
@click.option(
    "--reload",
    is_flag=True,
    help="For development: restart when a Python file under this directory changes.",
)
@click.option(
    "--allow-shell",
    is_flag=True,
    help="Serve `shell` tasks. Whoever can submit to its queues can run commands as this account.",
)
@click.option(
    "--pass-env",
    metavar="NAME",
    multiple=True,
    help="Give `shell` tasks this variable of the worker's environment.",
)
@click.option(
    "--allow-http",
    "http_hosts",
    metavar="HOST[:PORT]",
    multiple=True,
    help="Serve `http` tasks, and let them reach this host.",
)
@click.option(
    "--http-secret-file",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="Sign `http` tasks' requests with the Standard Webhooks secrets here, one on each line.",
)
@click.option(
    "--metrics-listen",
    metavar="HOST:PORT",
    help="Serve metrics and probes here. Each further process takes the next port.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    envvar="RAFTSCHED_LOG_FORMAT",
)
@pass_invocation
def run(
    invocation: Invocation,
    target: str | None,
    queues: tuple[str, ...],
    concurrency: int,
    reserved: int,
    tenants: tuple[str, ...],
    processes: int | None,
    lease: timedelta,
    drain_timeout: timedelta | None,
    mismatch_wait: timedelta,
    reload: bool,
    allow_shell: bool,
    pass_env: tuple[str, ...],
    http_hosts: tuple[str, ...],
    http_secret_file: Path | None,
    metrics_listen: str | None,
    log_format: str,
) -> None:
    """Run the handlers of an App, such as tasks:app for `app` in tasks.py, or built-in ones.

    SIGTERM, SIGHUP or Ctrl-C gives the running tasks --drain-timeout to finish, and hands back
    the rest. A second SIGTERM or Ctrl-C stops the worker at once.
    """
    from raftsched.worker.supervision.replacing import OwnProcess
    from raftsched.worker.supervision.supervisor import supervise

    if target is None and not allow_shell and not http_hosts:
        raise click.UsageError("Give MODULE:APP, --allow-shell or --allow-http.")
    if pass_env and not allow_shell:
        raise click.UsageError("--pass-env is for shell tasks, so it needs --allow-shell.")
    if any(not name or "=" in name for name in pass_env):
        raise click.UsageError("--pass-env takes the name of a variable, without a value.")
    if http_secret_file and not http_hosts:
        raise click.UsageError("--http-secret-file is for http tasks, so it needs --allow-http.")
    if http_secret_file and allow_shell:
        raise click.UsageError(
            "A shell task could read --http-secret-file. Serve --allow-shell from another worker,"
            " under another account."
        )
    if reload and processes is not None:
        raise click.UsageError("--reload runs one process, so leave out --processes.")
    if drain_timeout is None:
        drain_timeout = RELOAD_DRAIN_TIMEOUT if reload else DEFAULT_DRAIN_TIMEOUT
    process = OwnProcess()
    # Export the settings, so that the app submits to the cluster that it serves, in every process.
    for name, value in invocation.chosen_settings.items():
        os.environ[f"RAFTSCHED_{name.upper()}"] = value
    flags = {k: v for k, v in invocation.chosen_settings.items() if k in invocation.flags}
    builtins = {
        "allow_shell": allow_shell,
        "pass_env": pass_env,
        "http_hosts": http_hosts,
        "http_secret_file": http_secret_file and http_secret_file.absolute(),
    }
    make_worker = partial(
        _make_worker,
        partial(_set_up, target, flags, builtins, log_format),
        queues=queues or None,
        concurrency=concurrency,
        reserved=reserved,
        tenants=tenants or None,
        lease=lease,
        drain_timeout=drain_timeout,
        mismatch_wait=mismatch_wait,
    )
    makers = [
        partial(make_worker, metrics_listen=each) for each in _ports(metrics_listen, processes or 1)
    ]
    # Made even with --processes, so that a bad setting is reported once.
    only_worker = None if reload else makers[-1]()
    for name in pass_env:
        if name not in os.environ:
            logger.warning("--pass-env %s: the worker has no such variable", name)
    try:
        if only_worker is None:
            _reload_on_change(makers[0], log_format)
        elif processes is None:
            only_worker.run_alone(process)
        else:
            supervise(makers)
    except InterruptedError as error:
        raise Failure(str(error)) from None


@worker.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """List the tenant's connected workers."""
    workers = invocation.client.workers()
    if invocation.json:
        print_json_array(workers)
        return
    headings = "name host queues types slots busy leased cpu memory node connected"
    print_table(headings.split(), map(_row, workers))


def _row(w: "WorkerStatus") -> list[object]:
    cpu = None if w.cpu_cores is None else f"{w.cpu_cores:.0%}"
    memory = w.memory_bytes and f"{w.memory_bytes / MIB:.0f}MiB"
    sizes = w.batch_sizes
    types = [f"{each}[{sizes[each]}]" if each in sizes else each for each in w.types]
    served = [w.name, w.host, w.queues, types or "(all)"]
    return [
        *served,
        w.slots,
        min(w.slots_taken, w.slots),
        w.leased,
        cpu,
        memory,
        w.node,
        w.connect_time,
    ]


def _ports(first: str | None, count: int) -> list[str | None]:
    if first is None:
        return [None] * count
    host, port = Address.parse(first, "--metrics-listen")
    return [str(Address(host, each)) for each in range(port, port + count)]


def _reload_on_change(make_worker: Callable[[], "ReplaceableWorker"], log_format: str) -> None:
    try:
        from raftsched.worker.supervision.reloading import reload_on_change
    except ModuleNotFoundError:
        raise InvalidArgument(
            "--reload needs the package watchfiles: pip install 'raftsched[reload]'"
        ) from None
    _set_up_logging(log_format)
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    reload_on_change(make_worker, Path.cwd())


def _make_worker(set_up: Callable[[], "App"], **options: Any) -> "ReplaceableWorker":
    from raftsched.worker.supervision.replacing import ReplaceableWorker

    return ReplaceableWorker(set_up(), partial(_load_handlers, set_up), **options)


def _load_handlers(set_up: Callable[[], "App"]) -> "dict[str, Handler]":
    return set_up().handlers


def _set_up(
    target: str | None, flags: dict[str, str], builtins: dict[str, Any], log_format: str
) -> "App":
    """Imports the app and sets up logging. Every process that runs handlers calls this first."""
    from raftsched.app import App
    from raftsched.worker.builtin import builtin_handlers

    app = App() if target is None else _import_app(target)
    for builtin in builtin_handlers(**builtins):
        handler = dataclasses.replace(builtin, hooks=app.hooks)
        if app.handlers.setdefault(handler.name, handler) is not handler:
            raise InvalidArgument(
                f"the app has a handler of its own named {handler.name!r};"
                f" rename it or leave out --allow-{handler.name}"
            )
    app.settings = Settings.resolve(**app.settings.arguments | flags)
    # This comes after the import, so that the app's own logging setup wins.
    _set_up_logging(log_format)
    return app


def _set_up_logging(log_format: str) -> None:
    stderr = logging.StreamHandler()
    stderr.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))
    if log_format == "json":
        from raftsched.log import json_formatter

        stderr.setFormatter(json_formatter(_fields_of_task))
    logging.basicConfig(level=logging.INFO, handlers=[stderr])


def _fields_of_task() -> dict[str, object]:
    if (context := current.get(None)) is None:
        return {}
    names = "tenant", "queue", "type", "task_id", "attempt", "traceparent"
    return {name: value for name in names if (value := getattr(context, name))}


def _import_app(target: str) -> "App":
    from raftsched.app import App

    path, _, attribute = target.partition(":")
    module_name = ".".join(Path(path.removesuffix(".py")).parts)
    attribute = attribute or "app"
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise InvalidArgument(
            f"MODULE:APP must name a module and its App, such as tasks:app; got {target!r}"
        )
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module's own import failed, and its traceback shows where
        raise InvalidArgument(
            f"there is no module {module_name!r} in this directory or on Python's path"
        ) from None
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        raise InvalidArgument(f"module {module_name!r} has no raftsched.App named {attribute!r}")
    return app


class _PrintableFormatter(logging.Formatter):
    """Escapes control characters and indents later lines.

    An error can quote a payload, which must not be able to forge a log record.
    """

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join(map(printable, super().format(record).split("\n")))
