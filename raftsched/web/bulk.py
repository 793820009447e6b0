"""Replays, retries, cancels or purges all the tasks of a search: count, confirm, then change.

The count and the change each take any number of the API's steps. A request does steps for about a
second, and its page has a form that holds how far it got. So the node keeps nothing, any node can
go on, and sending a form twice changes no task twice.
"""

import asyncio
import shlex
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from aiohttp import web
from google.protobuf.timestamp_pb2 import Timestamp

from raftsched import ids, limits
from raftsched.errors import InvalidArgument, RaftschedError
from raftsched.v1 import bulk_service_pb2 as pb
from raftsched.web.rendering import render
from raftsched.web.search import FINISHED, Search
from raftsched.web.visit import Visit, number_in

STEPS_S = 1
MOST_EXAMPLES = 3
# The token of the first step. Release 0.1.0 refuses it, where it would ignore the newer filters.
_FIRST = "first"


class Operation(NamedTuple):
    number: pb.BulkOperation.ValueType
    command: str  # of raftctl
    things: str
    doing: str
    done: str
    effect: str


OPERATIONS = {
    "replay": Operation(
        pb.BULK_OPERATION_REPLAY,
        "dlq replay",
        "dead letter",
        "Replaying",
        "Replayed",
        "Each runs again, with fresh attempts and the same idempotency key.",
    ),
    "retry": Operation(
        pb.BULK_OPERATION_RETRY,
        "task retry",
        "task",
        "Retrying",
        "Retried",
        "Each runs again now, with the same idempotency key.",
    ),
    "cancel": Operation(
        pb.BULK_OPERATION_CANCEL,
        "task cancel",
        "task",
        "Cancelling",
        "Cancelled",
        "Running handlers are told to stop. A cancelled task can be retried.",
    ),
    "purge": Operation(
        pb.BULK_OPERATION_PURGE,
        "dlq purge",
        "dead letter",
        "Purging",
        "Purged",
        "Each is deleted with its payload and logs. This cannot be undone.",
    ),
}


@dataclass
class Job:
    """How far a count or a change has got. The page's form carries all but the examples."""

    request_id: str = field(default_factory=ids.new_id)
    token: str = _FIRST  # of the next step; empty after the last
    as_of_us: int = 0
    is_confirmed: bool = False
    counted: int = 0
    changed: int = 0
    refused: int = 0
    examples: list[str] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, form: dict[str, str]) -> Self:
        as_of_us, counted, changed, refused = (
            number_in(form.get(name, ""), f"the form's {name}")
            for name in ("as_of_us", "counted", "changed", "refused")
        )
        if as_of_us > limits.LATEST_TIME_US or not (form.get("token") and form.get("request_id")):
            raise InvalidArgument("the form does not say how far it had got; reload the page")
        is_confirmed = form.get("confirmed") == "yes"
        return cls(
            form["request_id"], form["token"], as_of_us, is_confirmed, counted, changed, refused
        )

    def add(self, step: pb.ChangeTasksResponse) -> None:
        self.token = step.next_page_token
        self.refused += len(step.refusals)
        if self.is_confirmed:
            self.changed += step.changed_count
        else:
            self.counted += step.changed_count
            self.as_of_us = self.as_of_us or step.as_of_time.ToMicroseconds()
        self.examples += step.ids[: MOST_EXAMPLES - len(self.examples)]
        for task_id in sorted(step.refusals)[: MOST_EXAMPLES - len(self.refusals)]:
            self.refusals[task_id] = step.refusals[task_id].message

    def next_form(self) -> dict[str, object]:
        """The fields that go on with the job, or that begin the change once all is counted."""
        begins = not self.token
        return {
            "request_id": self.request_id,
            "token": self.token or _FIRST,
            "as_of_us": self.as_of_us,
            "confirmed": "yes" if begins or self.is_confirmed else "",
            "counted": self.counted,
            "changed": self.changed,
            "refused": 0 if begins else self.refused,
        }


def offered(visit: Visit, search: Search) -> list[str]:
    """The operations that could change a search's tasks, and that the caller may use."""
    if not (visit.may_write_in_bulk and search.filters):
        return []
    state = "failed" if search.get("error_group") else search.get("state")
    is_finished = state in FINISHED or search.is_by_finish
    allowed = {
        "replay": state in ("failed", ""),
        "retry": state in ("retrying", "cancelled", "expired"),
        "cancel": not is_finished,
        "purge": state == "failed" and visit.is_admin,
    }
    return [name for name, is_allowed in allowed.items() if is_allowed]


async def work(visit: Visit) -> web.Response:
    """Does some steps. A GET begins a count, so only a form of the dashboard can change tasks."""
    await visit.identify()
    if (operation := OPERATIONS.get(name := visit.given("operation"))) is None:
        raise InvalidArgument(f"operation must be one of {', '.join(OPERATIONS)}")
    search = Search.of(visit)
    job = Job.of(visit.form) if visit.request.method == "POST" else Job()
    hold_up = await _take_steps(visit, job, operation=operation.number, filter=search.fields())
    return await render(
        "bulk",
        visit,
        name=name,
        operation=operation,
        search=search,
        job=job,
        hold_up=hold_up,
        examples=[] if job.token else await visit.tasks(job.examples),
        command=_command(visit, operation, search),
    )


async def _take_steps(visit: Visit, job: Job, **fields: Any) -> RaftschedError | None:
    """Returns an error that will pass, as during a failover, so that the page can try again."""
    loop = asyncio.get_running_loop()
    until_s = loop.time() + STEPS_S
    while True:
        as_of = Timestamp()
        as_of.FromMicroseconds(job.as_of_us)
        try:
            step = await visit.call(
                "BulkService/ChangeTasks",
                dry_run=not job.is_confirmed,
                request_id=job.request_id,
                page_token=job.token,
                as_of_time=as_of if job.as_of_us else None,
                **fields,
            )
        except RaftschedError as error:
            if not error.retryable:
                raise
            return error
        job.add(step)
        if not job.token or loop.time() >= until_s:
            return None


def _command(visit: Visit, operation: Operation, search: Search) -> str:
    if operation.things == "dead letter":  # The dlq commands take no state.
        search = search.changed(state="")
    tenant = shlex.join(["--tenant", visit.tenant])
    return f"raftctl {operation.command} {tenant} {search.flags() or '--all'}"
