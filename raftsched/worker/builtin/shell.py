"""The `shell` handler: runs a command in a process group of its own."""

import asyncio
import logging
import os
import pwd
import reprlib
import signal
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from raftsched import limits
from raftsched.supervision import describe_exit
from raftsched.worker.builtin.payloads import read_payload, refusal
from raftsched.worker.builtin.process_group import signal_group, watched_group
from raftsched.worker.execution.notes import Transcript
from raftsched.worker.handler import AttemptFailed, Snooze
from raftsched.worker.supervision.signals import was_terminated
from raftsched.worker.task_context import Context, context

_log = logging.getLogger("raftsched.worker.builtin.shell")

_STDIN, _STDOUT, _STDERR = range(3)

# A command inherits only these variables of the worker's, since the others may be secrets.
_LOCALE_CATEGORIES = (
    *("ALL", "ADDRESS", "COLLATE", "CTYPE", "IDENTIFICATION", "MEASUREMENT", "MESSAGES"),
    *("MONETARY", "NAME", "NUMERIC", "PAPER", "TELEPHONE", "TIME"),
)
_INHERITED = ("HOME", "PATH", "TZ", "LANG", "LANGUAGE", *(f"LC_{c}" for c in _LOCALE_CATEGORIES))
_CRON_PATH = "/usr/bin:/bin"

# A service manager signals processes one by one, so the worker may get its SIGTERM this long after
# a command does.
_SIGNAL_SPREAD_S = 0.25
_DRAIN_POLL_S = 0.01


class ShellCommand(Struct, forbid_unknown_fields=True):
    """The payload of a `shell` task."""

    command: str
    env: dict[str, str | int] = {}
    stdin: str = ""
    cwd: str | None = None
    shell: str = "/bin/sh"
    user: str | None = None

    def __post_init__(self) -> None:
        if not self.command.strip():
            raise ValueError("`command` is empty")
        if any(not name or "=" in name for name in self.env):
            raise ValueError("a name in `env` is empty or has =")
        texts = [self.command, self.cwd, self.shell, self.user, *self.env, *self.env.values()]
        if any("\0" in str(text) for text in texts):
            raise ValueError("only `stdin` may have a NUL character")

    @property
    def directory(self) -> Path | None:
        return Path(self.cwd).expanduser() if self.cwd else None


class ShellHandler:
    def __init__(self, pass_env: Iterable[str] = ()) -> None:
        self._inherited = (*_INHERITED, *pass_env)

    async def __call__(self, /, *raw: bytes, **fields: Any) -> dict[str, object]:
        command, attempt = read_payload(ShellCommand, raw, fields), context()
        if command.user:
            _check_account(command.user)
        environment = _environment(command, attempt, self._inherited)
        with watched_group() as group:
            exit_code, stdout, stderr = await _run(command, environment, attempt, group)
        if exit_code == 0:
            return {
                "exit_code": 0,
                "stdout": stdout.text(),
                "stderr": stderr.text(),
                "truncated": bool(stdout.dropped or stderr.dropped),
            }
        cause = describe_exit(exit_code)
        if await _was_terminated_with_worker(exit_code):
            cause = "it was killed by a SIGTERM that was sent to all of the worker's processes"
            if not attempt.leased.options.at_most_once:
                _log.warning("task %s runs again: %s", attempt.task_id, cause)
                await _until_draining(attempt)
                raise Snooze(0)  # The command is not at fault, so no attempt is spent.
        streams = {"stdout": stdout.text(), "stderr": stderr.text()}
        output = "".join(f"\n\n{name}:\n{text.rstrip()}" for name, text in streams.items() if text)
        raise AttemptFailed(f"the command failed: {cause}{output}")


async def _was_terminated_with_worker(exit_code: int | None) -> bool:
    # A shell whose child dies of a signal exits with 128 plus the signal's number.
    if exit_code not in (-signal.SIGTERM, 128 + signal.SIGTERM) or context().cancelled:
        return False
    if not was_terminated():
        await asyncio.sleep(_SIGNAL_SPREAD_S)
    return was_terminated()


async def _until_draining(attempt: Context) -> None:
    """Until its main loop acts on the signal, this worker would start the command again itself."""
    while was_terminated() and not (attempt.draining or attempt.cancelled):  # noqa: ASYNC110
        await asyncio.sleep(_DRAIN_POLL_S)


class _Observer(asyncio.SubprocessProtocol):
    def __init__(self, attempt: Context) -> None:
        self.captures = {fd: Transcript(limits.MAX_CAPTURED_BYTES) for fd in (_STDOUT, _STDERR)}
        self._attempt = attempt
        self.exited = asyncio.Event()
        self.finished = asyncio.Event()  # it has exited, and its pipes have closed

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.captures[fd].add(data)
        self._attempt.open_notes().write(data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.finished.set()


async def _run(
    command: ShellCommand, environment: dict[str, str], attempt: Context, group: int
) -> tuple[int | None, Transcript, Transcript]:
    try:
        process, observer = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Observer(attempt),
            *(command.shell, "-c", command.command),
            env=environment,
            cwd=command.directory,
            process_group=group,
        )
    except OSError as error:
        raise AttemptFailed(f"the command could not start: {error}") from None
    except asyncio.CancelledError:
        signal_group(group, signal.SIGKILL)
        raise
    try:
        stdin = process.get_pipe_transport(_STDIN)
        assert isinstance(stdin, asyncio.WriteTransport)
        stdin.write(command.stdin.encode())
        stdin.close()
        with attempt.on_cancel(lambda: signal_group(group, signal.SIGTERM)):
            if attempt.cancelled:
                signal_group(group, signal.SIGTERM)
            await observer.finished.wait()
    finally:
        # As under cron, what a finished command has left in the background lives on.
        if attempt.cancelled or not observer.finished.is_set():
            signal_group(group, signal.SIGKILL)
            await observer.exited.wait()
        process.close()
    return process.get_returncode(), observer.captures[_STDOUT], observer.captures[_STDERR]


def _environment(
    command: ShellCommand, attempt: Context, inherited: Iterable[str]
) -> dict[str, str]:
    return {
        **_account_variables(),
        "SHELL": command.shell,
        "PATH": _CRON_PATH,
        **{name: os.environ[name] for name in inherited if name in os.environ},
        **{name: str(value) for name, value in command.env.items()},
        **{field.name.upper(): value for field, value in attempt.leased.trace.ListFields()},
        "RAFTSCHED_TASK_ID": attempt.task_id,
        "RAFTSCHED_ATTEMPT": str(attempt.attempt),
        "RAFTSCHED_FENCING_TOKEN": str(attempt.fencing_token),
        "RAFTSCHED_IDEMPOTENCY_KEY": attempt.idempotency_key,
        "RAFTSCHED_SCHEDULED_TIME": _rfc3339(attempt.scheduled_time),
        **({"RAFTSCHED_TICK": _rfc3339(attempt.tick)} if attempt.tick else {}),
    }


def _rfc3339(time: datetime) -> str:
    return time.isoformat().replace("+00:00", "Z")


def _account_variables() -> dict[str, str]:
    try:
        account = pwd.getpwuid(os.geteuid())
        name, home = account.pw_name, account.pw_dir
    except KeyError:  # A container may run under a uid that has no account.
        name, home = str(os.geteuid()), "/"
    return {"LOGNAME": name, "USER": name, "HOME": home}


def _check_account(user: str) -> None:
    try:
        is_own = pwd.getpwnam(user).pw_uid == os.geteuid()
    except KeyError:
        is_own = False
    if not is_own:
        raise refusal(
            f"the command must run as {reprlib.repr(user)}, which is not this worker's account"
            f" (uid {os.geteuid()}); give it a queue whose worker runs as that account"
        )
