"""Logs, progress, metrics and traces of a real worker."""

import asyncio
import json
import logging
import threading
from urllib.request import urlopen

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import raftsched
from raftsched.local_cluster import free_port
from tests.processes.rig import RAFTCTL, python
from tests.worker import handlers
from tests.worker.scripted import until

TRACEPARENT = f"00-{'ab' * 16}-{'cd' * 8}-01"


def run(app, type, payload=None, **options):
    return app.client.wait(app.client.submit(type, payload, **options).id, timeout=60)


def log_of(app, task):
    return "".join(log.text for log in app.client.logs(task.id))


@pytest.mark.parametrize("kind", ["thread", "coroutine"])
def test_handlers_that_run_side_by_side_keep_their_output_apart(app, kind):
    threads, coroutines = threading.Barrier(3), asyncio.Barrier(3)

    @app.task
    def thread(n):
        print("before", n)
        threads.wait(60)
        logging.getLogger("shop").warning("after %d", n)

    @app.task
    async def coroutine(n):
        print("before", n)
        await coroutines.wait()
        logging.getLogger("shop").warning("after %d", n)

    with raftsched.Worker(app):
        tasks = [app.client.submit(kind, {"n": n}) for n in range(3)]
        logs = [log_of(app, app.client.wait(task.id, timeout=60)) for task in tasks]
    assert logs == [f"before {n}\nWARNING shop: after {n}\n" for n in range(3)]


@pytest.mark.parametrize("type", ["narrate", "isolated_narrate"])
def test_output_and_progress_show_while_the_handler_runs(app, type, tmp_path):
    app.handlers.update(handlers.app.handlers)
    with raftsched.Worker(app):
        task = app.client.submit(type, {"gate": str(tmp_path / "gate")})
        until(lambda: app.client.explain(task.id).progress == 0.5)
        assert app.client.explain(task.id).progress_message == "half way"
        until(lambda: log_of(app, task) == "begun\n")
        (tmp_path / "gate").touch()
        app.client.wait(task.id, timeout=60)
    assert log_of(app, task) == "begun\nended\n"
    assert app.client.explain(task.id).progress is None


def test_an_attempt_that_times_out_keeps_what_it_wrote(app):
    @app.task
    def slow():
        print("calling the bank")
        raftsched.context().wait_cancelled(60)

    with raftsched.Worker(app):
        task = run(app, "slow", timeout=0.5, max_attempts=1)
    assert task.attempts[0].outcome is raftsched.Outcome.TIMED_OUT
    assert log_of(app, task).startswith("calling the bank\n")


def test_a_worker_serves_metrics_and_probes_and_tells_what_it_uses(app):
    app.task(name="divide")(lambda by: 1 / by)
    address = f"127.0.0.1:{free_port()}"

    def get(path):
        with urlopen(f"http://{address}{path}") as answer:
            return answer.read().decode()

    with raftsched.Worker(app, concurrency=3, metrics_listen=address):
        for by in 1, 2, 0:
            run(app, "divide", {"by": by}, max_attempts=1)
        assert (get("/healthz"), get("/readyz")) == ("ok\n", "ready\n")
        assert {
            'raftsched_worker_attempts_total{outcome="succeeded",type="divide"} 2.0',
            'raftsched_worker_attempts_total{outcome="failed",type="divide"} 1.0',
            'raftsched_worker_lateness_seconds_count{queue="default"} 3.0',
            "raftsched_worker_slots 3.0",
        } <= set(get("/metrics").splitlines())
        until(lambda: app.client.workers()[0].memory_bytes)


def test_json_logs_name_the_task_whose_handler_wrote_them(app, endpoints):
    command = "worker", "run", "tests.worker.handlers:app", "--log-format", "json"
    settings = {"RAFTSCHED_ENDPOINTS": endpoints, "RAFTSCHED_TENANT": app.settings.tenant}
    with python(*RAFTCTL, *command, **settings) as worker:
        task = run(app, "warn")
        worker.terminate()
        lines = [json.loads(line) for line in worker.communicate(timeout=60)[1].splitlines()]
    [line] = [each for each in lines if each["logger"] == "shop"]
    assert (line["event"], line["level"], line["task_id"]) == ("two\nlines", "warning", task.id)


def test_a_trace_context_reaches_the_handler_and_is_no_part_of_the_content(app):
    app.task(name="trace")(lambda: [(c := raftsched.context()).traceparent, c.tracestate])
    with raftsched.Worker(app):
        task = run(app, "trace", id="t", traceparent=TRACEPARENT, tracestate="a=1")
    assert task.result == [TRACEPARENT, "a=1"]
    assert not app.client.submit("trace", id="t", traceparent=TRACEPARENT[:-1] + "0").created
    with raftsched.Worker(app):
        assert run(app, "trace", traceparent=TRACEPARENT + "\r\nInjected: 1").result == [None, None]


def test_with_opentelemetry_an_attempt_is_a_child_of_the_submitters_span(app, monkeypatch):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr("opentelemetry.trace.get_tracer", provider.get_tracer)
    app.task(name="job")(lambda: None)
    with raftsched.Worker(app), provider.get_tracer("shop").start_as_current_span("checkout"):
        run(app, "job")
    attempt, checkout = spans.get_finished_spans()
    assert attempt.name == "process job" and attempt.parent.span_id == checkout.context.span_id
