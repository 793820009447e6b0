"""What durable calls raise, and how a step's exception is stored and raised again."""

import asyncio
import contextlib
import traceback
from types import MemberDescriptorType
from typing import Any, TypeVar

import msgspec

from raftsched.client.values import payloads
from raftsched.client.values.conversion import is_plain
from raftsched.worker.handler import AttemptFailed, PermanentError

E = TypeVar("E", bound=BaseException)

# With these, a description stays within the limit of a step's details even after a codec.
_MOST_MESSAGE_BYTES = 1024
_MOST_DESCRIPTION_BYTES = 10_000


class Suspended(asyncio.CancelledError):
    """Unwinds a durable function, which a later attempt will replay. Do not catch it.

    `except Exception` does not see it, and asyncio treats a task that it ends as cancelled.
    """


class Restart(BaseException):
    """Raised by `ctx.restart`, as SystemExit is by `sys.exit`. It has the `args` and `kwargs`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args)
        self.kwargs = kwargs


class Cancelled(Exception):
    """The task was cancelled. The function may run compensating steps, and should then re-raise."""


class DurableError(PermanentError, RuntimeError):
    """A durable call was used in a way that cannot be replayed. Catching this does not help."""


class StepFailed(Exception):
    """A step has failed for good.

    It is also an instance of the class that the step raised, so `except` may name either. It is
    built from the journal, on the first run as on a replay, and has that exception's message and
    those of its arguments and attributes that are plain JSON.
    """

    step: str
    tries: int
    _message = ""

    def __str__(self) -> str:
        return self._message

    def __getattr__(self, name: str) -> Any:
        # This also hides the original class's `__getattr__`, which may need what was not recorded.
        raise AttributeError(
            f"the failure of step {vars(self).get('step')!r} has no attribute {name!r}. Only those"
            " that are plain JSON are recorded, so read any other inside the step"
        )


class _Description(msgspec.Struct, omit_defaults=True):
    """A step's exception, as its entry's `error_details`."""

    classes: list[str] = []  # its class and that one's bases, in the order of their resolution
    message: str = ""
    args: list[Any] = []
    attributes: dict[str, Any] = {}


def recorded(error: E) -> E:
    """Mark an error that every replay would raise too, so that the task is not retried for it."""
    vars(error)["_is_recorded"] = True
    return error


def is_recorded(error: BaseException) -> bool:
    return "_is_recorded" in vars(error)


def describe(error: Exception) -> bytes:
    """Return what `rebuild` needs to raise the error again."""
    described = traceback.TracebackException(type(error), error, None)
    message = str(described).encode(errors="backslashreplace")[:_MOST_MESSAGE_BYTES]
    classes = [_path_of(kind) for kind in type(error).__mro__]
    short = _Description(classes, message.decode(errors="ignore"))
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        attributes = _plain_attributes(error)
        args = list(error.args) if all(map(is_plain, error.args)) else []
        whole = payloads.encode(_Description(classes, short.message, args, attributes))
        if len(whole) <= _MOST_DESCRIPTION_BYTES:
            return whole
    return payloads.encode(short)


def rebuild(step: str, tries: int, error: str, details: bytes) -> StepFailed:
    """Make the exception for a step's final failure."""
    try:
        description = msgspec.json.decode(details, type=_Description)
    except ValueError:  # The cluster, or a worker in another language, recorded the failure.
        description = _Description(message=error)
    failure = _instance_of(_known_classes(description.classes), description.attributes)
    vars(failure).update(description.attributes, step=step, tries=tries)
    failure.args = tuple(description.args) or (description.message,)
    failure._message = description.message
    failure.add_note(f"Step {step!r} failed for good on try {tries}:\n{error}")
    return recorded(failure)


def _plain_attributes(error: Exception) -> dict[str, Any]:
    # Those of a class with slots or written in C, such as an OSError's `errno`, are not in `vars`.
    in_slots = {
        name: getattr(error, name, NotImplemented)
        for kind in type(error).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType)
    }
    return {
        name: value
        for name, value in (in_slots | vars(error)).items()
        if not name.startswith("_") and is_plain(value)
    }


def _known_classes(paths: list[str]) -> list[type[Exception]]:
    """Those of the classes that this process has, most specific first. Nothing is imported."""
    found: list[type[Exception]] = [Exception]
    for path in reversed(paths):
        subclasses = (kind for base in found for kind in reversed(base.__subclasses__()))
        for kind in subclasses:
            if _path_of(kind) == path and not issubclass(kind, StepFailed | AttemptFailed):
                found.insert(0, kind)
                break
    return found[:-1]


def _instance_of(classes: list[type[Exception]], attributes: dict[str, Any]) -> StepFailed:
    for kind in classes:
        # A class may refuse subclasses, or instances without arguments. Its base then stands in.
        with contextlib.suppress(Exception):
            names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
            # The attributes hide the class's slots, which are empty and may be read-only.
            both: Any = type(kind.__name__, (StepFailed, kind), attributes | names)
            failure: StepFailed = both.__new__(both)
            traceback.format_exception_only(failure)  # It must be printable without its __init__.
            return failure
    return StepFailed()


def _path_of(kind: type) -> str:
    # In an isolated process, multiprocessing gives the main module another name.
    return f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}"
