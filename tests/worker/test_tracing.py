import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from raftsched.worker import Handler, Snooze
from raftsched.worker.execution.invoke import run_sync
from tests.gateway.rig import on_cluster
from tests.worker.scripted import leased

IDS = f"{'ab' * 16}-{'cd' * 8}-01"


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "status", "events"),
    [(Snooze(1), StatusCode.UNSET, []), (ValueError(), StatusCode.ERROR, ["exception"])],
)
def test_a_failure_marks_its_span_and_a_snooze_does_not(
    monkeypatch, is_async, error, status, events
):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr("opentelemetry.trace.get_tracer", provider.get_tracer)

    def plain():
        raise error

    async def coroutine():
        raise error

    run_sync(Handler("h", coroutine if is_async else plain), leased("h"))
    [span] = spans.get_finished_spans()
    assert (span.status.status_code, [event.name for event in span.events]) == (status, events)
    assert span.attributes["messaging.operation.name"] == "process"


@on_cluster(nodes=1, partitions=1)
async def test_the_cluster_ignores_what_is_malformed_in_a_trace_context(rig):
    cases = [
        (("nonsense", "a=1"), ("", "")),
        (("", "a=1"), ("", "")),
        ((f"00-{'0' * 32}-{'cd' * 8}-01", ""), ("", "")),
        ((f"00-{IDS}-more", ""), ("", "")),
        ((f"01-{IDS}-more", "a=1"), (f"01-{IDS}", "a=1")),
        ((f"00-{IDS}", "a=\n"), (f"00-{IDS}", "")),
    ]
    for number, ((parent, state), kept) in enumerate(cases):
        await rig.submit(f"t{number}", trace={"traceparent": parent, "tracestate": state})
        [task] = await rig.lease(1)
        assert (task.trace.traceparent, task.trace.tracestate) == kept
