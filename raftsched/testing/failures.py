"""Collects the failures of a test cluster's handlers, to show them if the test fails."""

from raftsched.worker.task_context import Context

_MOST_SHOWN = 5


class Failures:
    def __init__(self) -> None:
        self._attempts: dict[tuple[str, str], list[str]] = {}  # by task type and error

    def note(self, context: Context, what: str, error: str) -> None:
        """`what` is the attempt or the try of a step that failed, in words."""
        error = context.decoded(error.encode(), "the error").decode()
        attempts = self._attempts.setdefault((context.type, error), [])
        attempts.append(f"{what} of task {context.task_id}")

    def describe(self) -> str:
        parts = [
            f"The handler of {task_type} failed in {attempts[0]}"
            + (f", and {len(attempts) - 1} more like it" if len(attempts) > 1 else "")
            + f":\n{error}"
            for (task_type, error), attempts in self._attempts.items()
        ]
        if (more := len(parts) - _MOST_SHOWN) > 0:
            parts[_MOST_SHOWN:] = [f"Other failures that are not shown: {more}"]
        return "\n\n".join(parts)
