"""The handlers that need no Python of the user's. A worker serves each only if told to."""

from collections.abc import Sequence

from raftsched.worker.handler import Handler


def builtin_handlers(
    *, allow_shell: bool = False, pass_env: Sequence[str] = (), http_hosts: Sequence[str] = ()
) -> list[Handler]:
    handlers = []
    if allow_shell:
        from raftsched.worker.builtin.shell import ShellHandler

        handlers.append(Handler("shell", ShellHandler(pass_env)))
    if http_hosts:
        from raftsched.worker.builtin.http import HttpHandler

        handlers.append(Handler("http", HttpHandler(http_hosts)))
    return handlers
