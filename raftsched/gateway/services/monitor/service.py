"""MonitorService's calls. They gather from all partitions and nodes, and change nothing."""

import asyncio
from weakref import WeakValueDictionary

from raftsched import ids, limits
from raftsched.core.api import (
    ACTIVITY_COUNTERS,
    Activity,
    Backlog,
    GetSnapshots,
    OrderSummary,
    ReadLogs,
    State,
    TaskSnapshot,
    matching_lines,
)
from raftsched.errors import NotFound, ResourceExhausted
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.services.monitor import forecasts
from raftsched.gateway.services.monitor.explain import Explainer, ListWorkers
from raftsched.gateway.services.tasks import views
from raftsched.gateway.services.tasks.specs import duration
from raftsched.limits import MINUTE_US, SECOND_US
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.messages import GetLive
from raftsched.node.monitoring.cluster_reader import ClusterReader
from raftsched.node.monitoring.forecast import Forecast
from raftsched.node.monitoring.live_attempts import Lease, LiveAttempt
from raftsched.node.monitoring.meters import HISTORY_STEP_S, HISTORY_STEPS
from raftsched.node.node import Node
from raftsched.v1 import monitor_service_pb2 as pb

FORECAST_TIMEOUT_S = 60
FORECASTS_AT_ONCE = 2  # This bounds the memory that forecasts take.


class MonitorService:
    def __init__(self, node: Node, list_workers: ListWorkers) -> None:
        self._node = node
        self._list_workers = list_workers
        self._cluster_reader = ClusterReader(node.host)
        self._policy = DispatchPolicy(node.settings)
        self._forecasting = asyncio.Semaphore(FORECASTS_AT_ONCE)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by tenant

    async def explain_task(
        self, request: pb.ExplainTaskRequest, call: Call
    ) -> pb.ExplainTaskResponse:
        tenant, router = fields.tenant(request.tenant), self._node.router
        ids.check_id(request.id)
        partition = router.partition_of(tenant, request.id)
        [snapshot] = await router.ask(
            partition, GetSnapshots(tenant, [request.id]), call.deadline()
        )
        if snapshot is None or snapshot.record.is_outside(call.access.queues):
            raise NotFound(f"there is no task {request.id!r}")
        await self._node.settings_loaded(call.deadline())
        live = await self._live_attempt(tenant, snapshot)
        reason = await Explainer(self._node, self._list_workers, snapshot, call).reason(live)
        is_running = snapshot.record.state is State.RUNNING
        return pb.ExplainTaskResponse(
            task=views.task(snapshot),
            reason=reason.kind,
            message=reason.message,
            blockers=reason.blockers,
            progress=live.progress if live and is_running else None,
            progress_message=live.message if live and is_running else "",
        )

    async def _live_attempt(self, tenant: str, snapshot: TaskSnapshot) -> LiveAttempt | None:
        """The latest progress update from the task's handler, if one may be running."""
        record = snapshot.record
        if record.stopping:
            session, token = record.stopping.session, record.stopping.token
        elif record.state is State.RUNNING:
            session, token = record.session, record.attempts[-1].token
        else:
            return None
        return (await self._live([(tenant, session, snapshot.id, token)])).get(0)

    async def list_logs(self, request: pb.ListLogsRequest, call: Call) -> pb.ListLogsResponse:
        tenant, router = fields.tenant(request.tenant), self._node.router
        ids.check_id(request.id)
        search = fields.text(request.search, "search", limits.MAX_ID_BYTES)
        query = ReadLogs(
            tenant, request.id, search, fields.page_start(request.page_token), call.access.queues
        )
        page = await router.ask(router.partition_of(tenant, request.id), query, call.deadline())
        if not page.is_known and page.examined_through is None:
            raise NotFound(f"there is no task or schedule {request.id!r}")
        running = [log for log in page.logs if log.session]
        leases = [(tenant, log.session, log.task_id, log.attempt.token) for log in running]
        for position, live in (await self._live(leases)).items():
            running[position].text = matching_lines(live.log, search) if search else live.log
        logs = (
            pb.AttemptLog(task_id=log.task_id, attempt=views.attempt(log.attempt), text=log.text)
            for log in page.logs
            if log.text or log.attempt.error
        )
        return pb.ListLogsResponse(
            logs=logs, next_page_token=fields.page_token(page.examined_through)
        )

    async def get_activity(
        self, request: pb.GetActivityRequest, call: Call
    ) -> pb.GetActivityResponse:
        tenant, step_us = fields.tenant(request.tenant), HISTORY_STEP_S * SECOND_US
        await self._node.settings_loaded(call.deadline())
        reader = self._cluster_reader
        activity, backlogs, orders = await asyncio.gather(
            reader.total_activity(tenant), reader.backlogs(tenant), reader.order_summaries(tenant)
        )
        response, now = (
            pb.GetActivityResponse(step=duration(step_us)),
            self._node.env.clock.wall_us() // step_us,
        )
        for step in range(now - HISTORY_STEPS, now):
            response.history.append(_view(activity.history.get(step, Activity()), step * step_us))
        for name in sorted({*activity.recent, *backlogs, *orders}):
            order = orders.get(name, OrderSummary())
            response.queues.add(
                name=name[1],
                recent=_view(activity.recent.get(name, Activity())),
                oldest_age=duration(backlogs.get(name, Backlog()).oldest_age_us),
                lateness_budget=duration(self._policy.lateness_budget_us(*name)),
                held_keys=order.held_keys,
                held_by=order.dead_letters,
            )
        return response

    async def get_forecast(
        self, request: pb.GetForecastRequest, call: Call
    ) -> pb.GetForecastResponse:
        tenant, (horizon, step) = fields.tenant(request.tenant), forecasts.minutes_of(request)
        queue = request.queue and fields.name(request.queue, "queue")
        await self._node.settings_loaded(call.deadline())
        forecast = await self._forecast(tenant, horizon, queue, call.deadline(FORECAST_TIMEOUT_S))
        workers, first = await self._list_workers(tenant, call), forecast.first_minute
        totals = {
            name: sum(m.tasks for m in each.minutes.values())
            for name, each in forecast.queues.items()
        }
        names = sorted(
            filter(call.access.has_queue, totals), key=lambda name: (-totals[name], name)
        )
        response = pb.GetForecastResponse(
            start_time=views.timestamp((first - first % step) * MINUTE_US),
            step=duration(step * MINUTE_US),
            partial=forecast.is_partial or len(names) > limits.MAX_LABELLED_QUEUES,
        )
        for name in names[: limits.MAX_LABELLED_QUEUES]:
            view = forecasts.view(name, forecast.queues[name], first, step, workers)
            view.lateness_budget.FromMicroseconds(self._policy.lateness_budget_us(tenant, name))
            view.is_paused = self._policy.queue(tenant, name).paused
            caps = (self._policy.limits_on(tenant, (q, "")).max_running for q in ("", name))
            view.max_running = min(filter(None, caps), default=0)
            response.queues.append(view)
            await asyncio.sleep(0)
        return response

    async def _forecast(self, tenant: str, minutes: int, queue: str, deadline: float) -> Forecast:
        """Makes a tenant's forecasts one at a time, so that other tenants' still get a turn."""
        turn = self._turns.setdefault(tenant, asyncio.Lock())
        try:
            async with asyncio.timeout_at(deadline), turn, self._forecasting:
                # One more minute, since the present one is partly over.
                forecast = Forecast(self._node.host, tenant, minutes + 1, deadline, queue)
                await forecast.make()
        except TimeoutError:
            raise ResourceExhausted("the forecast was not ready by the call's deadline") from None
        return forecast

    async def _live(self, leases: list[Lease]) -> dict[int, LiveAttempt]:
        """Asks every node for these leases' latest updates, and returns them by position.

        A worker that has reconnected leaves an older update at its previous node, so the newest
        wins.
        """
        answers = await self._cluster_reader.from_nodes(GetLive(leases)) if leases else []
        found = (pair for answer in answers for pair in answer.items())
        return dict(sorted(found, key=lambda pair: pair[1].time_us))


def _view(activity: Activity, start_us: int = 0) -> pb.Activity:
    view = pb.Activity(
        start_time=views.timestamp(start_us), **{n: getattr(activity, n) for n in ACTIVITY_COUNTERS}
    )
    if activity.lateness is not None:
        view.lateness_p50.FromMicroseconds(activity.lateness.quantile_us(0.5) or 0)
        view.lateness_p99.FromMicroseconds(activity.lateness.quantile_us(0.99) or 0)
    return view
