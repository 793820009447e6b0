"""Formats what a handler or a step has raised, for the error that the cluster stores."""

import traceback
from types import TracebackType

# The modules whose frames lie between the worker and the user's code.
_CALLERS = ("raftsched.worker.execution.invoke", "raftsched.worker.durable.")


def describe(error: BaseException) -> str:
    """Format the exception's summary first, for lists that show one line, then its traceback."""
    frames = _users_frames(error)
    described = traceback.TracebackException(type(error), error, frames)
    summary = "".join(described.format_exception_only()).rstrip()
    if frames is None:
        return summary
    return f"{summary}\n\n{''.join(described.format()).rstrip()}"


def _users_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith(_CALLERS):
        frames = frames.tb_next
    return frames
