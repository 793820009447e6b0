"""Keeps a call's order when some of its tasks are refused for now.

The caller will send such a task again. If a later task of its key had been stored meanwhile, the
two would have changed places. So the later one is refused too, for the same reason.
"""

from collections.abc import Awaitable, Callable, Sequence, Set

from msgspec import structs

from raftsched.core.machine.requests import Refusal
from raftsched.core.tasks.commands import Submission, SubmitOutcome
from raftsched.errors import QuotaExceeded
from raftsched.ids import root_of

Answers = Sequence[SubmitOutcome | Refusal]


class RefusedKeys:
    """The keys of one call that have had such a refusal. It must be told of tasks in order."""

    def __init__(self, ordered_ids: Set[str]) -> None:
        self._ordered_ids = ordered_ids  # of the call's tasks that are in ordered queues
        self._refusals: dict[str, Refusal] = {}

    def note(self, task_id: str, answer: object) -> None:
        if isinstance(answer, Refusal) and task_id in self._ordered_ids:
            error, key = answer.error(), root_of(task_id)
            if key not in self._refusals and (error.retryable or isinstance(error, QuotaExceeded)):
                message = f"it comes after {task_id!r}, which was refused: {answer.message}"
                self._refusals[key] = structs.replace(answer, message=message)

    def refusal_for(self, task_id: str) -> Refusal | None:
        if self._refusals and task_id in self._ordered_ids:
            return self._refusals.get(root_of(task_id))
        return None

    async def send(
        self, tasks: list[Submission], send: Callable[[list[Submission]], Awaitable[Answers]]
    ) -> Answers:
        """Sends the next part of the call, without the tasks that are refused already."""
        if not self._ordered_ids:
            return await send(tasks)
        refusals = [self.refusal_for(task.id) for task in tasks]
        rest = [task for task, refusal in zip(tasks, refusals, strict=True) if not refusal]
        sent = iter(await send(rest) if rest else ())
        answers = [refusal or next(sent) for refusal in refusals]
        for task, answer in zip(tasks, answers, strict=True):
            self.note(task.id, answer)
        return answers
