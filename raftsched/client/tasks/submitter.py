"""Who is submitting, as tasks record it."""

import getpass
import os
import socket
from functools import cache


@cache
def submitter() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user who has no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
