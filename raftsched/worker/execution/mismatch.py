"""Tells a payload that does not fit its handler from a handler that ran and failed."""

import inspect
import traceback

from raftsched.worker.handler import AttemptFailed, Handler


class PayloadMismatch(AttemptFailed):
    """An argument cannot be converted. During a deploy, another worker's handler may take it."""


def is_mismatch(error: BaseException, handler: Handler | None) -> bool:
    """Whether the error shows that the handler's body never began, because of its arguments.

    Missing and unknown arguments are left for the call to find, because a decorator may add or
    remove some.
    """
    if isinstance(error, PayloadMismatch):
        return True
    if type(error) is not TypeError or handler is None:
        return False
    function = inspect.unwrap(handler.function)
    if not inspect.isroutine(function):
        function = type(function).__call__
    if (code := getattr(function, "__code__", None)) is None:
        return False
    name = function.__qualname__
    if not str(error).startswith((f"{name}() missing ", f"{name}() got an unexpected keyword ")):
        return False
    return all(frame.f_code is not code for frame, _ in traceback.walk_tb(error.__traceback__))
