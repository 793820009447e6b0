"""Converts the node's forecast, which is by the minute, to the steps that the caller asked for."""

from collections.abc import Sequence
from itertools import groupby
from math import ceil

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.services.tasks import views
from raftsched.gateway.services.tasks.specs import duration
from raftsched.limits import MINUTE_US
from raftsched.node.monitoring.forecast import QueueForecast
from raftsched.v1 import monitor_service_pb2 as pb
from raftsched.v1.worker_service_pb2 import ConnectedWorker

_ROUND_STEPS = 1, 2, 5, 10, 15, 30, 60
_USUAL_STEPS = 60


def minutes_of(request: pb.GetForecastRequest) -> tuple[int, int]:
    """Validates the request's horizon and step, and returns both in minutes."""
    horizon = 60
    if request.HasField("horizon"):
        most_us = limits.MAX_FORECAST_HORIZON_US
        horizon = ceil(
            fields.duration_us(request.horizon, "horizon", MINUTE_US, most_us) / MINUTE_US
        )
    if not request.HasField("step"):
        return horizon, next(step for step in _ROUND_STEPS if step * _USUAL_STEPS >= horizon)
    step_us = fields.duration_us(request.step, "step", MINUTE_US, limits.MAX_FORECAST_HORIZON_US)
    if step_us % MINUTE_US or horizon * MINUTE_US > step_us * limits.MAX_FORECAST_STEPS:
        raise InvalidArgument(
            f"step must be whole minutes, with at most {limits.MAX_FORECAST_STEPS} in the horizon"
        )
    return horizon, step_us // MINUTE_US


def view(
    queue: str,
    predicted: QueueForecast,
    first_minute: int,
    step: int,
    workers: Sequence[ConnectedWorker],
) -> pb.QueueForecast:
    """One queue's forecast. Steps begin at multiples of their length, counted from the epoch."""
    slots = [each.capacity.slots for each in workers if queue in each.worker.queues]
    per_worker = max(sum(slots) // len(slots), 1) if slots else limits.DEFAULT_CONCURRENCY
    forecast = pb.QueueForecast(
        name=queue,
        run_time=None if predicted.run_us is None else duration(predicted.run_us),
        connected_workers=len(slots),
        slots_per_worker=per_worker,
    )
    for number, offsets in groupby(sorted(predicted.minutes), lambda m: (first_minute + m) // step):
        minutes = [predicted.minutes[offset] for offset in offsets]
        most_slots = max(each.slots for each in minutes)
        forecast.steps.add(
            start_time=views.timestamp(number * step * MINUTE_US),
            tasks=round(sum(each.tasks for each in minutes)),
            recurring=round(sum(each.recurring for each in minutes)),
            slots=most_slots,
            workers=ceil(most_slots / per_worker),
        )
    return forecast
