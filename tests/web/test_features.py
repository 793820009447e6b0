"""What the pages show of workflows, durable functions, ordered keys, batches and the cluster."""

import asyncio
import re
from itertools import combinations

import pytest

import raftsched
from raftsched import NewTask, State, Step
from raftsched.v1 import workflow_service_pb2
from raftsched.v1.membership_service_pb2 import SplitPartitionResponse
from raftsched.web import graph
from tests.web.rig import HOSTILE, fetch, fields_of, form_in, links_in, rows_in, text_of


def until(visit, path, words):
    """The page, once it says this. The test's time limit ends the wait."""
    while words not in text_of(page := visit(path)):
        pass
    return page


@pytest.mark.parametrize("id", ["run", "run~charge"])
def test_a_retry_after_a_compensating_step_can_be_forced(visit, client, worker, id):
    charge = Step("charge", "job", {"fails": True})
    steps = [charge, Step("refund", "job", depends_on="charge", rule="any_failed")]
    client.wait(client.run_workflow("billing", steps=steps, id="run").id, timeout=60)
    client.set_queue("default", paused=True)
    page = visit(f"/task?id={id}")
    form = form_in(page, "retry")
    if id != "run":  # A step's page learns of the compensation from the refusal.
        page = visit("/do", form)
        assert page.status == 409 and client.get(id).state is State.FAILED
        form = fields_of(page.text.partition("<main")[2])
    assert "Retry anyway" in page.text
    assert visit("/do", form).status == 303
    assert client.get(id).state is not State.FAILED


def test_a_failure_that_a_workflow_allows_is_not_shown_as_a_skip(visit, client, worker):
    steps = [Step("score", "job", {"fails": True}, failure="allowed")]
    client.wait(client.run_workflow("billing", steps=steps, id="run").id, timeout=60)
    assert "failed · allowed" in text_of(visit("/task?id=run"))
    assert "failed, tolerated" in text_of(visit("/task?id=run~score"))


def test_a_graph_of_any_size_is_drawn_around_its_focus_without_overlaps(monkeypatch):
    monkeypatch.setattr(graph, "MOST_STEPS", 40)
    steps = [
        workflow_service_pb2.Step(name=f"s{n}", depends_on={f"s{n // 2}", f"s{n // 3}"} - {f"s{n}"})
        for n in range(500)
    ]
    drawn = asyncio.run(graph.lay_out(steps, "s400"))
    assert len(drawn.boxes) == 40 and not drawn.is_whole
    assert {"s400", "s200", "s133"} < {box.step.name for box in drawn.boxes}
    assert all((a.x, a.y) != (b.x, b.y) for a, b in combinations(drawn.boxes, 2))
    assert all(0 < box.y < drawn.height - graph.BOX_HEIGHT for box in drawn.boxes)
    assert asyncio.run(graph.lay_out(steps[:40])).is_whole


@pytest.fixture
def effects(client, app):
    """What the steps of the durable function `t` have done. It waits for a signal."""
    effects = []

    @app.task
    def order():
        context = raftsched.context()
        for name in "reserve", "charge", "charge":
            context.step(name, lambda name=name: effects.append(name) or HOSTILE)
        context.join([context.start(NewTask("job", id="child"))])
        return context.receive("approval")

    with raftsched.Worker(app):
        client.submit("order", id="t")
        yield effects


def test_a_durable_function_shows_its_steps_and_takes_a_signal_once(visit, client, effects):
    page = until(visit, "/task?id=t", "waits for the signal 'approval'")
    assert "charge#2" in text_of(page) and "onerror" in text_of(page) and "<img/" not in page.text
    assert any(link.endswith("id=child") for link in links_in(page))
    assert "suspended" in text_of(visit("/tasks?type=order"))
    form = form_in(page, "signal")
    for _ in range(2):
        assert visit("/do", form | {"name": "other"}).status == 303
    assert [signal.name for signal in client.waiting_signals("t")] == ["other"]

    refused = visit("/do", form | {"payload": "{yes"})
    typed = fields_of(refused.text.partition("<main")[2])
    assert refused.status == 400 and (typed["name"], typed["payload"]) == ("approval", "{yes")
    assert visit("/do", typed | {"payload": "[1, 2]"}).status == 303
    assert client.wait("t", timeout=60).result == [1, 2]


def test_a_durable_function_is_retried_from_a_step(visit, client, effects):
    client.signal("t", "approval")
    client.wait("t", timeout=60)
    forms = map(fields_of, visit("/task?id=t").text.split("<form"))
    assert visit("/do", next(f for f in forms if f.get("from_step") == "charge#2")).status == 303
    until(visit, "/task?id=t", "waits for the signal")
    assert effects == ["reserve", "charge", "charge", "charge"]


def test_a_held_key_names_its_dead_letter_and_is_freed_from_the_page(visit, client, worker):
    client.set_queue("default", ordered=True)
    client.submit_many(NewTask("job", {"fails": id == "a"}, id=id, key="k") for id in "ab")
    client.wait("k~~a", timeout=60)
    until(visit, "/queues", "default ordered 1 held key")
    assert rows_in(visit("/dead-letters"), "held-keys") == ["k~~a"]
    assert "It holds key k, with 1 task behind it" in text_of(visit("/task?id=k~~a"))
    form = form_in(until(visit, "/task?id=k~~b", "held by the dead letter"), "purge")
    assert form["target"] == "k~~a" and visit("/do", form).status == 303
    assert client.wait("k~~b", timeout=60).state is State.SUCCEEDED


def test_a_batch_that_is_filling_is_shown_on_its_worker_and_its_tasks(visit, client, app):
    @app.batch(max_size=50, max_wait=50)
    def index(docs: list[int]): ...

    with raftsched.Worker(app, drain_timeout=0):
        client.submit_many(index.options(id=f"t{n}").new_task(n) for n in range(20))
        page = until(visit, "/workers", "20 tasks")
        assert re.search("index in batches of up to 50 [01] of ", text_of(page))
        until(visit, "/task?id=t0", "its batch")


def test_the_schedule_list_has_each_last_run_and_its_outcome(visit, client, worker):
    client.put_schedule("s", "job", {"fails": True, "text": "no data"}, cron="@yearly")
    assert "none yet" in text_of(visit("/schedules"))
    run = client.wait(client.trigger_schedule("s"), timeout=60)
    page = visit("/schedules")
    assert re.search("failed .* PermanentError: no data", text_of(page))
    assert any(link.endswith(run.id) for link in links_in(page))


def test_a_partition_is_split_only_as_the_page_showed_it(relay):
    def plan_only(request, send):  # Other tests share the node, and count on its partitions.
        request.dry_run = True
        planned.extend(send().plan.splits)
        return SplitPartitionResponse()

    def with_the_plan(request, send):
        (answer := send()).status.splits.extend(planned)
        return answer

    planned, relay.hooks["SplitPartition"], relay.hooks["GetClusterStatus"] = (
        [],
        plan_only,
        with_the_plan,
    )
    page = fetch(relay.site, "/cluster")
    assert "No split can part a key" not in page.text
    form = form_in(page, "split")
    assert fetch(relay.site, "/do", form | {"version": int(form["version"]) * 2}).status == 409
    assert fetch(relay.site, "/do", form).status == 303 and len(planned) == 1
    page = fetch(relay.site, "/cluster")
    assert "Partition 1 is splitting" in text_of(page) and form_in(page, "split")["target"] == "2"


def test_among_many_partitions_one_without_a_leader_comes_first(relay):
    def grown(request, send):
        status = (answer := send()).status
        for id in range(len(status.partitions) + 1, 201):
            status.partitions.add(id=id, leader_node_id="" if id == 180 else status.node_id)
        return answer

    relay.hooks["GetClusterStatus"] = grown
    page = fetch(relay.site, "/cluster")
    following = fetch(relay.site, next(link for link in links_in(page) if "page=" in link))
    first, rest = (re.findall(r"Partition (\d+)", text_of(each)) for each in (page, following))
    assert first[0] == "180" and rest and sorted(map(int, first + rest)) == list(range(1, 201))


def test_the_nodes_alerts_come_before_any_number_of_others(relay):
    def alerts(request, send):
        answer = type(send())()
        for number in range(5):
            answer.alerts.add(kind="dead_letters", queue=f"q{number}")
        for kind in "clock_skew", "low_disk":
            answer.alerts.add(kind=kind, node_id="n1")
        return answer

    relay.hooks["ListAlerts"] = alerts
    said = text_of(fetch(relay.site, "/"))
    assert "Node n1: clock skew" in said and "Node n1: low disk" in said and "All 7 alerts" in said
    assert "Dead letters in queue q4" in text_of(fetch(relay.site, "/alerts"))
