"""The worker, which runs handlers for the tasks that it leases. docs/workers.md is the manual.

`worker.py` is what users see, and `session.py` is the main loop: start there. It joins
`connection/`, which talks to the cluster, to `execution/`, which runs handlers. `supervision/`
deals with signals and child processes, `durable/` has the calls of durable functions, and
`builtin/` has the `shell` and `http` handlers.
"""

from raftsched.worker.handler import Handler, PermanentError, Snooze
from raftsched.worker.task_context import Context, RunContext, context
from raftsched.worker.worker import Worker

__all__ = ["Context", "Handler", "PermanentError", "RunContext", "Snooze", "Worker", "context"]
