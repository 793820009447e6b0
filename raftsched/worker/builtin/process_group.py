"""A process group that cannot outlive the worker."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

# The watchdog reads its stdin, which closes when the worker dies, and then kills the group.
_WATCHDOG = "trap '' HUP INT QUIT TERM TSTP TTIN TTOU; read line; kill -s KILL 0"


@contextlib.contextmanager
def watched_group() -> Iterator[int]:
    """Yields the id of a new group, which is killed if this process dies within the block.

    A watchdog leads the group. It is reaped last, so the id cannot pass to another group meanwhile.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={},
        process_group=0,
    ) as watchdog:
        try:
            yield watchdog.pid
        finally:
            watchdog.kill()


def signal_group(group: int, signum: int) -> None:
    # Some systems refuse to signal a group whose processes have all exited.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signum)
