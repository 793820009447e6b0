"""Carries W3C trace contexts from submitter to handler.

A built-in submit hook and a built-in middleware use this, if the program has imported
OpenTelemetry.
"""

import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from raftsched import limits
from raftsched.v1.task_pb2 import TraceContext
from raftsched.v1.worker_service_pb2 import LeasedTask

# A later version of the standard may add fields after the flags. They are dropped.
_TRACEPARENT = re.compile(
    r"((?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?"
)
_TRACESTATE = re.compile(rf"[\t -~]{{0,{limits.MAX_TRACESTATE_BYTES}}}")


def parse(traceparent: object, tracestate: object) -> TraceContext | None:
    """Return the trace context in these headers. As the standard asks, bad input is ignored."""
    parent = (
        _TRACEPARENT.fullmatch(traceparent.strip(" \t")) if isinstance(traceparent, str) else None
    )
    if parent is None or (parent[2] and parent[1].startswith("00")):
        return None
    if not (isinstance(tracestate, str) and _TRACESTATE.fullmatch(tracestate)):
        tracestate = ""
    return TraceContext(traceparent=parent[1], tracestate=tracestate)


def is_on() -> bool:
    return "opentelemetry.trace" in sys.modules


def current() -> TraceContext | None:
    """The trace context of OpenTelemetry's current span, if there is one."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    if len(headers.get("tracestate", "")) > limits.MAX_TRACESTATE_BYTES:
        del headers["tracestate"]
    return TraceContext(**headers) if headers else None


def span_of(task: LeasedTask, items: Sequence[LeasedTask] = ()) -> AbstractContextManager[object]:
    """Open a span for one attempt, as a child of the span that submitted the task.

    A batch has many submitters, so its span has a link for each of its `items` instead.
    """
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    def submitter_of(each: LeasedTask) -> Any:
        headers = {"traceparent": each.trace.traceparent, "tracestate": each.trace.tracestate}
        return TraceContextTextMapPropagator().extract(headers)

    traced = {each.trace.traceparent: each for each in items if each.trace.traceparent}
    submitters = [trace.get_current_span(submitter_of(each)) for each in traced.values()]
    named: dict[str, str | int] = {"messaging.message.id": task.id}
    if items:
        named = {"messaging.batch.message_count": len(items)}
    return trace.get_tracer("raftsched").start_as_current_span(
        f"process {task.type}",
        submitter_of(task),
        trace.SpanKind.CONSUMER,
        {
            "messaging.system": "raftsched",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": task.options.queue,
            "raftsched.attempt": task.attempt,
            **named,
        },
        [trace.Link(each.get_span_context()) for each in submitters],
    )


def span_of_step(name: str, try_number: int) -> AbstractContextManager[object]:
    """Open a span for one try of a durable function's step, inside its attempt's."""
    from opentelemetry import trace

    attributes = {"raftsched.try": try_number}
    return trace.get_tracer("raftsched").start_as_current_span(
        f"step {name}", attributes=attributes
    )
