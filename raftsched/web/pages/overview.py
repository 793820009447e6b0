"""The dashboard's first page: alerts, recent throughput and lateness, and the forecast."""

import asyncio
from collections import Counter
from typing import Any

from raftsched.v1.monitor_service_pb2 import GetActivityResponse, GetForecastResponse
from raftsched.web.charts import Chart
from raftsched.web.pages.status import firing
from raftsched.web.rendering import format_count, format_seconds, seconds_of
from raftsched.web.visit import Visit, has_failed, or_error

HORIZONS_S = {"1h": 3600, "6h": 6 * 3600, "24h": 24 * 3600}
# A forecast is cached, since it costs more than the rest of the page and changes more slowly.
FORECAST_LIFE_S = 15
_MOST_FORECASTS = 32
_RATE_STEPS = 6
_COUNTED = "pending", "queued", "running", "paused", "failed"


class Overview:
    def __init__(self) -> None:
        self._forecasts: dict[tuple[str, str, str, frozenset[str]], tuple[float, Any]] = {}

    async def show(self, visit: Visit) -> dict[str, Any]:
        horizon = visit.given("horizon") if visit.given("horizon") in HORIZONS_S else "1h"
        queues, has_more_queues = await visit.all_of("ClusterService/ListQueues", "queues")
        paused = frozenset(queue.name for queue in queues if queue.is_paused)
        activity, alerts, forecast = await asyncio.gather(
            or_error(visit.call("MonitorService/GetActivity")),
            or_error(firing(visit)),
            self._forecast(visit, horizon, paused),
        )
        counts: Counter[str] = Counter()
        for queue in queues:
            counts.update({name: getattr(queue, name) for name in _COUNTED})
        page = {
            "counts": counts,
            "is_new": not queues,
            "has_more_queues": has_more_queues,
            "activity": activity,
            "alerts": alerts,
        }
        page |= {"forecast": forecast, "horizon": horizon, "horizons": HORIZONS_S}
        if not has_failed(activity):
            page |= _of_activity(activity, paused)
        if not has_failed(forecast):
            page["coming"] = _of_forecast(forecast, HORIZONS_S[horizon])
        return page

    async def _forecast(self, visit: Visit, horizon: str, paused: frozenset[str]) -> Any:
        """The forecast, from the cache unless it is old or a queue has been paused or resumed."""
        key, now_s = (visit.token, visit.tenant, horizon, paused), asyncio.get_running_loop().time()
        until_s, forecast = self._forecasts.get(key, (0, None))
        if now_s >= until_s:
            span = {"seconds": HORIZONS_S[horizon]}
            forecast = await or_error(visit.call("MonitorService/GetForecast", horizon=span))
            if len(self._forecasts) >= _MOST_FORECASTS:
                self._forecasts.clear()
            self._forecasts[key] = now_s + FORECAST_LIFE_S, forecast
        return forecast


def _of_activity(activity: GetActivityResponse, paused: frozenset[str]) -> dict[str, Any]:
    history, step_s = activity.history, seconds_of(activity.step)
    start_s = history[0].start_time.seconds
    rates = {
        name: [getattr(each, name) / step_s for each in history]
        for name in ("succeeded", "submitted", "failed")
    }
    lateness = {
        name: [
            seconds_of(getattr(each, f"lateness_{name}")) if each.started else None
            for each in history
        ]
        for name in ("p50", "p99")
    }
    # The chart covers only tasks that have started, so look for overdue ones that have not.
    overdue = (
        queue
        for queue in activity.queues
        if seconds_of(queue.oldest_age) > seconds_of(queue.lateness_budget)
        and queue.name not in paused
    )
    return {
        "most_overdue": max(overdue, key=lambda queue: seconds_of(queue.oldest_age), default=None),
        "throughput": Chart(rates, start_s, step_s, format_count),
        "lateness": Chart(
            lateness,
            start_s,
            step_s,
            format_seconds,
            least_top=0.004,
            units=(1, 60, 3600, 86_400),
            shows_zeros=True,
        ),
        "rate": sum(rates["succeeded"][-_RATE_STEPS:]) / _RATE_STEPS,
        "p99": max(
            (each for each in lateness["p99"][-_RATE_STEPS:] if each is not None), default=None
        ),
    }


def _of_forecast(forecast: GetForecastResponse, horizon_s: int) -> Chart:
    start_s, step_s = forecast.start_time.seconds, forecast.step.seconds
    one_off, recurring = ([0] * (horizon_s // step_s + 1) for _ in range(2))
    for step in (step for queue in forecast.queues for step in queue.steps):
        position = (step.start_time.seconds - start_s) // step_s
        one_off[position] += step.tasks - step.recurring
        recurring[position] += step.recurring
    series = {"recurring": recurring, "one-off": one_off}
    return Chart(series, start_s, step_s, format_count, most_labels=12, is_stacked=True)
