"""What a worker with batch handlers tells a scripted node, as items arrive, stop and wait."""

import threading
from urllib.request import urlopen

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import raftsched
from raftsched import Worker
from raftsched.local_cluster import free_port
from raftsched.v1 import task_pb2 as pb
from raftsched.v1.worker_service_pb2 import Lease, Revocation
from raftsched.worker.execution import executor
from tests.worker.scripted import leased, until


@pytest.fixture
def app(node, monkeypatch):
    monkeypatch.setattr("raftsched.worker.session._LONGEST_HEARTBEAT_INTERVAL_S", 0.02)
    return raftsched.App(node.endpoint)


class Gated:
    """Registers a batch handler that waits for `gate`, or until its whole batch is told to stop."""

    def __init__(self, app, *limits, **options):
        self.gate, self.calls, self.contexts = threading.Event(), [], []

        @app.batch(*limits, name="h", **options)
        def handle(items: list[str]) -> None:
            self.contexts.append(context := raftsched.context())
            self.calls.append("".join(items))
            until(lambda: self.gate.is_set() or context.cancelled)


def items(names, failures=0, **options):
    tasks = [leased("h", each, ord(each), b'"%b"' % each.encode(), **options) for each in names]
    for task in tasks:
        task.failures = failures
    return tasks


def revoke(stream, names):
    leases = [Revocation(task_id=n, fencing_token=ord(n)) for n in names]
    stream.send(revocations=leases)


def endings(stream, count):
    return {
        task_id: pb.Outcome.Name(outcome).removeprefix("OUTCOME_")
        for task_id, _, outcome in stream.outcomes(count)
    }


def capacity(stream):
    return [each.capacity for each in stream.requests if each.HasField("capacity")][-1]


def usage(stream):
    return [(each.tasks, each.slots, each.max_size) for each in capacity(stream).batch_usage]


def test_a_batch_that_does_not_fill_runs_after_its_wait_and_says_that_it_has_a_slot(app, node):
    handler = Gated(app, 10, 0.05)
    with Worker(app):
        (stream := node.stream()).send(tasks=items("abc"))
        until(lambda: usage(stream) == [(3, 1, 0)])
        handler.gate.set()
        until(lambda: not usage(stream))
    assert handler.calls == ["abc"]


def test_a_worker_asks_for_no_more_items_than_fit_in_max_bytes(app, node):
    handler = Gated(app, 10, 600, max_bytes=7)
    with Worker(app):
        (stream := node.stream()).send(tasks=items("abcd"))
        until(lambda: usage(stream) == [(4, 2, 2)])
        handler.gate.set()
        stream.outcomes(4)
    assert sorted(handler.calls) == ["ab", "cd"]


def test_a_cancelled_item_leaves_a_batch_that_is_gathering(app, node):
    handler = Gated(app, 3, 600)
    handler.gate.set()
    with Worker(app):
        (stream := node.stream()).send(tasks=items("ab"))
        revoke(stream, "a")
        assert endings(stream, 1) == {"a": "CANCELLED"}
        stream.send(tasks=items("cd"))
        stream.outcomes(4)
    assert handler.calls == ["bcd"]


def test_a_running_batch_is_told_to_stop_only_when_all_its_items_are_cancelled(app, node):
    handler = Gated(app, 2, 600)
    with Worker(app):
        (stream := node.stream()).send(tasks=items("ab"))
        [context] = until(lambda: handler.contexts)
        revoke(stream, "a")
        until(lambda: [u for each in stream.requests for u in each.updates if u.stopping])
        assert [each.cancelled for each in (context, *context.items)] == [False, True, False]
        assert not stream.reports  # A report would free the item's limits while it still runs.
        revoke(stream, "b")
        assert endings(stream, 2) == {"a": "CANCELLED", "b": "CANCELLED"}


def test_an_item_times_out_alone_and_its_timeout_starts_with_the_handler(app, node):
    handler, short = Gated(app, 2, 600), {"nanos": 50_000_000}
    with Worker(app):
        (stream := node.stream()).send(tasks=items("a", timeout=short))
        until(lambda: [u for each in stream.requests for u in each.updates if u.deferred])
        stream.send(tasks=items("b"))
        until(lambda: handler.contexts and handler.contexts[0].items[0].cancelled)
        handler.gate.set()
        assert endings(stream, 2) == {"a": "TIMED_OUT", "b": "SUCCEEDED"}
    assert handler.calls == ["ab"]


def test_a_batch_that_outruns_its_items_timeouts_is_stopped(app, node):
    Gated(app, 2, 600)
    with Worker(app):
        (stream := node.stream()).send(tasks=items("ab", timeout={"nanos": 10_000_000}))
        assert endings(stream, 2) == {"a": "TIMED_OUT", "b": "TIMED_OUT"}


def test_an_item_past_its_start_deadline_is_left_out(app, node):
    handler, tasks = Gated(app, 2, 600), items("ab")
    handler.gate.set()
    tasks[1].expire_time.FromSeconds(1)
    with Worker(app):
        (stream := node.stream()).send(tasks=tasks)
        assert endings(stream, 2) == {"a": "SUCCEEDED", "b": "RELEASED"}
    assert handler.calls == ["a"]


@pytest.mark.parametrize(("drain_timeout", "ending"), [(60, "SUCCEEDED"), (0, "SNOOZED")])
def test_a_drain_hands_back_what_has_not_started(app, node, drain_timeout, ending):
    handler = Gated(app, 2, 600)
    with Worker(app, concurrency=1, drain_timeout=drain_timeout) as worker:
        (stream := node.stream()).send(tasks=items("abcde"))
        [context] = until(lambda: handler.contexts)
        worker.stop()
        stream.outcomes(3 if drain_timeout else 5)
        assert all(each.draining for each in (context, *context.items))
        handler.gate.set()
    assert endings(stream, 5) == dict.fromkeys("ab", ending) | dict.fromkeys("cde", "RELEASED")


def test_retries_that_find_no_slot_go_back_and_then_come_in_their_own_size(app, node, monkeypatch):
    monkeypatch.setattr(executor, "MAX_WAIT_S", 0.05)
    handler = Gated(app, 16, 600)
    with Worker(app, concurrency=1):
        (stream := node.stream()).send(tasks=items("abcdef", failures=1, max_attempts=4))
        assert endings(stream, 4) == dict.fromkeys("cdef", "RELEASED")
        until(lambda: usage(stream) == [(2, 1, 2)])
        assert not capacity(stream).batch_types[0].gathers_without_slot
        handler.gate.set()
        until(lambda: usage(stream) == [(0, 0, 2)])
        stream.send(tasks=items("g"))
        until(lambda: not usage(stream))
    assert handler.calls == ["ab"]


def test_an_exclusive_batch_runs_only_while_all_its_leases_are_renewed(app, node):
    handler = Gated(app, 2, 600)
    leases = [Lease(task_id=n, fencing_token=ord(n)) for n in "ab"]
    node.exclusive = leases[:1]
    with Worker(app, lease=2):
        (stream := node.stream()).send(tasks=items("ab", exclusive=True))
        stream.round_trip()
        assert not handler.calls
        node.exclusive = leases
        until(lambda: handler.calls)
        node.exclusive = leases[1:]
        assert endings(stream, 2) == {"a": "LEASE_LOST", "b": "LEASE_LOST"}


def test_a_new_stream_lists_the_items_that_are_gathering(app, node):
    handler = Gated(app, 5, 600)
    with Worker(app):
        node.stream().send(tasks=items("abc"))
        node.stream().round_trip()
        node.stream().end()
        [held] = (stream := node.stream(2)).hello.held_items
        assert (held.queue, held.type, len(held.leases)) == ("default", "h", 3)
        assert not stream.hello.held
        handler.gate.set()
        stream.send(tasks=items("de"))
        assert endings(stream, 5) == dict.fromkeys("abcde", "SUCCEEDED")


def test_a_batch_has_one_span_and_its_items_are_counted(app, node, monkeypatch):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr("opentelemetry.trace.get_tracer", provider.get_tracer)
    Gated(app, 2, 600).gate.set()
    tasks, address = items("ab"), f"127.0.0.1:{free_port()}"
    for number, task in enumerate(tasks, start=1):
        task.trace.traceparent = f"00-{number:032x}-{number:016x}-01"

    def metrics():
        with urlopen(f"http://{address}/metrics") as answer:
            return answer.read().decode()

    with Worker(app, metrics_listen=address):
        node.stream().send(tasks=tasks)
        until(lambda: 'raftsched_worker_batch_size_sum{type="h"} 2.0' in metrics())
        assert 'raftsched_worker_attempts_total{outcome="succeeded",type="h"} 2.0' in metrics()
    [span] = spans.get_finished_spans()
    assert [link.context.trace_id for link in span.links] == [1, 2]


def test_a_worker_without_batch_handlers_sends_and_starts_nothing_for_them(app, node, monkeypatch):
    monkeypatch.delattr("raftsched.worker.session.checking_limits")
    monkeypatch.delattr("raftsched.worker.batching.batcher.Batcher.add")
    app.task(name="h")(lambda: None)
    with Worker(app):
        (stream := node.stream()).send(tasks=[leased("h")])
        stream.outcomes(1)
    sent = {field.name for each in stream.requests for field, _ in each.capacity.ListFields()}
    assert sent <= {"slots", "prefetch"}
