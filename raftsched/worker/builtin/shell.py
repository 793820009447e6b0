"""The `shell` handler: runs a command in a process group of its own."""

import asyncio
import os
import pwd
import reprlib
import signal
from pathlib import Path
from typing import Any

from msgspec import Struct

from raftsched import limits
from raftsched.worker.builtin.payloads import read_payload, refusal
from raftsched.worker.builtin.process_group import signal_group, watched_group
from raftsched.worker.children import describe_exit
from raftsched.worker.handler import AttemptFailed
from raftsched.worker.notes import Transcript
from raftsched.worker.task_context import Context, context

_STDIN, _STDOUT, _STDERR = range(3)


class Command(Struct, forbid_unknown_fields=True):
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


async def run_command(*raw: bytes, **fields: Any) -> dict[str, object]:
    command = read_payload(Command, raw, fields)
    if command.user:
        _check_account(command.user)
    with watched_group() as group:
        exit_code, stdout, stderr = await _run(command, context(), group)
    if exit_code != 0:
        streams = {"stdout": stdout.text(), "stderr": stderr.text()}
        output = "".join(f"\n\n{name}:\n{text.rstrip()}" for name, text in streams.items() if text)
        raise AttemptFailed(f"the command failed: {describe_exit(exit_code)}{output}")
    return {
        "exit_code": 0,
        "stdout": stdout.text(),
        "stderr": stderr.text(),
        "truncated": bool(stdout.dropped or stderr.dropped),
    }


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
    command: Command, attempt: Context, group: int
) -> tuple[int | None, Transcript, Transcript]:
    try:
        process, observer = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Observer(attempt),
            *(command.shell, "-c", command.command),
            env=_environment(command, attempt),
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


def _environment(command: Command, attempt: Context) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if name != "RAFTSCHED_TOKEN"},
        **{name: str(value) for name, value in command.env.items()},
        **{field.name.upper(): value for field, value in attempt.leased.trace.ListFields()},
        "RAFTSCHED_TASK_ID": attempt.task_id,
        "RAFTSCHED_ATTEMPT": str(attempt.attempt),
        "RAFTSCHED_FENCING_TOKEN": str(attempt.fencing_token),
        "RAFTSCHED_IDEMPOTENCY_KEY": attempt.idempotency_key,
        "RAFTSCHED_SCHEDULED_TIME": attempt.scheduled_time.isoformat().replace("+00:00", "Z"),
    }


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
