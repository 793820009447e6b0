"""Runs handlers for the tasks that a cluster leases out. docs/workers.md is the manual."""

from raftsched.worker.handler import Handler, PermanentError, Snooze
from raftsched.worker.task_context import Context, RunContext, context
from raftsched.worker.worker import Worker

__all__ = ["Context", "Handler", "PermanentError", "RunContext", "Snooze", "Worker", "context"]
