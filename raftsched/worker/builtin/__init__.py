"""The built-in `shell` and `http` handlers. A worker serves each only if it is told to."""

from collections.abc import Sequence
from pathlib import Path

from raftsched.worker.handler import Handler


def builtin_handlers(
    *,
    allow_shell: bool = False,
    pass_env: Sequence[str] = (),
    http_hosts: Sequence[str] = (),
    http_secret_file: Path | None = None,
) -> list[Handler]:
    handlers = []
    if allow_shell:
        from raftsched.worker.builtin.shell import ShellCommand, ShellHandler

        handlers.append(
            Handler("shell", ShellHandler(pass_env), fields=ShellCommand.__struct_fields__)
        )
    if http_hosts:
        from raftsched.worker.builtin.http import HttpCall, HttpHandler

        http = HttpHandler(http_hosts, http_secret_file)
        handlers.append(Handler("http", http, fields=HttpCall.__struct_fields__))
    return handlers
