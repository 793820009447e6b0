"""The records that the monitoring calls return."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from raftsched.client.enums import WaitReason, WebhookFormat, member_at
from raftsched.client.tasks.records import Attempt, StoredTask, Task
from raftsched.client.values.times import instant_of
from raftsched.v1 import alert_service_pb2 as alert_api
from raftsched.v1 import monitor_service_pb2 as pb


@dataclass(frozen=True, slots=True)
class Explanation:
    """Why a task is waiting. `reason` and `message` are None if it is running or finished."""

    task: Task
    reason: WaitReason | None
    message: str | None
    blockers: list[str]  # up to ten ids of the tasks that it waits for
    progress: float | None  # from 0 to 1
    progress_message: str | None

    @classmethod
    def of(cls, response: pb.ExplainTaskResponse) -> Self:
        return cls(
            StoredTask(response.task),
            member_at(WaitReason, response.reason),
            response.message or None,
            list(response.blockers),
            response.progress if response.HasField("progress") else None,
            response.progress_message or None,
        )


@dataclass(frozen=True, slots=True)
class AttemptLog:
    """What a handler printed and logged during one attempt."""

    task_id: str
    attempt: Attempt
    text: str

    @classmethod
    def of(cls, log: pb.AttemptLog) -> Self:
        return cls(log.task_id, Attempt.of(log.attempt), log.text)


@dataclass(frozen=True, slots=True)
class ForecastStep:
    """One interval of a queue's forecast.

    `tasks` fall due in it, of which `recurring` come from schedules. It takes `slots`, or
    `workers`, to start them within the queue's lateness budget.
    """

    start_time: datetime
    tasks: int
    recurring: int
    slots: int
    workers: int

    @classmethod
    def of(cls, step: pb.ForecastStep) -> Self:
        return cls(
            instant_of(step.start_time), step.tasks, step.recurring, step.slots, step.workers
        )


@dataclass(frozen=True, slots=True)
class QueueForecast:
    """One queue's forecast. Intervals in which nothing falls due are left out of `steps`.

    If `run_time` is None, the forecast assumes that a task takes 1 s.
    """

    name: str
    run_time: timedelta | None
    lateness_budget: timedelta
    connected_workers: int
    slots_per_worker: int
    steps: list[ForecastStep]
    is_paused: bool = False
    max_running: int | None = None  # the lower of the queue's and the tenant's

    @classmethod
    def of(cls, queue: pb.QueueForecast) -> Self:
        return cls(
            queue.name,
            queue.run_time.ToTimedelta() if queue.HasField("run_time") else None,
            queue.lateness_budget.ToTimedelta(),
            queue.connected_workers,
            queue.slots_per_worker,
            [ForecastStep.of(step) for step in queue.steps],
            queue.is_paused,
            queue.max_running or None,
        )


@dataclass(frozen=True, slots=True)
class Forecast:
    """The load that is coming, busiest queue first.

    `partial` is true if there were too many queues or schedule rules to include them all.
    """

    start_time: datetime
    step: timedelta
    queues: list[QueueForecast]
    partial: bool

    @classmethod
    def of(cls, response: pb.GetForecastResponse) -> Self:
        queues = [QueueForecast.of(queue) for queue in response.queues]
        return cls(
            instant_of(response.start_time), response.step.ToTimedelta(), queues, response.partial
        )


@dataclass(frozen=True, slots=True)
class Alert:
    """A firing alert, about either a tenant's queue or a node."""

    kind: str
    tenant: str | None
    queue: str | None
    node_id: str | None
    summary: str
    start_time: datetime

    @classmethod
    def of(cls, alert: alert_api.Alert) -> Self:
        about = alert.tenant or None, alert.queue or None, alert.node_id or None
        return cls(alert.kind, *about, alert.summary, instant_of(alert.start_time))


@dataclass(frozen=True, slots=True)
class Webhook:
    """A receiver of alerts. Only the `origin` of its URL is shown.

    `error` says why the latest delivery failed.
    """

    name: str
    origin: str
    signed: bool
    undelivered: int
    error: str | None
    rejected: int = 0  # notices that were dropped because it would not take them
    format: WebhookFormat | None = WebhookFormat.RAFTSCHED  # None if it is from a later release
    source: str | None = None

    @classmethod
    def of(cls, hook: alert_api.Webhook) -> Self:
        return cls(
            hook.name,
            hook.origin,
            hook.signed,
            hook.undelivered,
            hook.error or None,
            hook.rejected,
            member_at(WebhookFormat, hook.format or alert_api.WEBHOOK_FORMAT_RAFTSCHED),
            hook.source or None,
        )
