"""A button acts only on what its page showed, and a page says only what is so."""

import pytest

import raftsched
from raftsched import State
from tests.web.rig import form_in


@pytest.fixture
def runs(client, endpoints):
    """The id of each attempt's task. A task fails if it is the first to run."""
    app, runs = raftsched.App(endpoints, tenant=client.settings.tenant), []

    @app.task
    def job():
        runs.append(raftsched.context().task_id)
        if len(runs) == 1:
            raise raftsched.PermanentError("declined")

    with raftsched.Worker(app):
        yield runs


def assert_refused(answer, target):
    assert answer.status == 409 and f"{target} has changed since" in answer.text


@pytest.mark.parametrize(("path", "action"), [("/task?id=t", "retry"), ("/dead-letters", "replay")])
def test_a_task_that_has_since_succeeded_is_not_run_again(visit, client, runs, path, action):
    client.wait(client.submit("job", id="t").id, timeout=60)
    form = form_in(visit(path), action)
    assert visit("/do", form).status == 303
    assert client.wait("t", timeout=60).state is State.SUCCEEDED
    assert_refused(visit("/do", form), "Task t")
    assert client.get("t").state is State.SUCCEEDED and runs == ["t", "t"]


def test_nor_is_a_new_task_with_the_same_id_and_version(visit, client, runs):
    failed = client.wait(client.submit("job", id="t").id, timeout=60)
    form = form_in(visit("/task?id=t"), "retry")
    client.purge_dead_letters(["t"])
    assert client.wait(client.submit("job", id="t").id, timeout=60).version == failed.version
    assert_refused(visit("/do", form), "Task t")


def test_a_form_without_a_version_is_refused(visit, client):
    client.submit("job", id="t")
    assert visit("/do", {"action": "cancel", "target": "t"}).status == 400
    assert client.get("t").state is State.QUEUED


def test_a_run_can_be_cancelled_although_its_steps_go_on_ending(visit, client):
    steps = [raftsched.Step(name, "job") for name in ("one", "two")]
    run = client.run_workflow("billing", steps=steps, id="run")
    form = form_in(visit("/task?id=run"), "cancel")
    client.cancel("run~one")
    assert client.get(run.id).version > int(form["version"])
    assert visit("/do", form).status == 303
    assert client.get(run.id).state is State.CANCELLED


def test_a_queue_that_was_paused_again_is_not_resumed(visit, client):
    client.set_queue("q", paused=True)
    form = form_in(visit("/queues"), "resume-queue")
    client.set_queue("q", paused=False)
    client.set_queue("q", paused=True)
    assert_refused(visit("/do", form), "Queue q")
    assert visit("/do", form_in(visit("/queues"), "resume-queue")).status == 303


@pytest.mark.parametrize("change", ["updated", "paused", "made again"])
def test_a_schedule_that_has_changed_is_not_triggered(visit, client, change):
    client.put_schedule("s", "job", cron="@yearly")
    form = form_in(visit("/schedules"), "trigger")
    if change == "made again":
        client.delete_schedule("s")
    if change == "paused":
        client.pause_schedule("s")
    else:
        client.put_schedule("s", "refund", cron="@yearly")
    assert_refused(visit("/do", form), "Schedule s")
    assert not list(client.schedule_runs("s"))


def test_a_search_or_a_later_page_does_not_deny_the_dead_letters(visit, client, runs):
    assert "No dead letters" in visit("/dead-letters").text
    client.wait(client.submit("job", id="t").id, timeout=60)
    for query, said in (
        ("queue=other", "Nothing matches"),
        ("sort=id&page=eg==", "No more dead letters"),
    ):
        text = visit(f"/dead-letters?{query}").text
        assert said in text and "No dead letters" not in text


def test_the_forecast_has_every_queue_and_a_paused_one_is_not_green(visit, client, runs):
    queues = ["default", *(f"queue{number}" for number in range(12))]
    client.submit_many(raftsched.NewTask("job", queue=queue, delay=600) for queue in queues)
    text = visit("/").text
    assert all(f'<tr data-key="{queue}">' in text for queue in queues) and ">enough<" in text
    client.set_queue("default", paused=True)
    text = visit("/").text
    assert ">paused<" in text and ">enough<" not in text


def test_a_task_that_is_overdue_and_has_not_started_is_not_denied(visit, client):
    client.set_queue("q", lateness_budget=0.001)
    client.submit("job", queue="q")
    text = visit("/").text
    assert "has not started" in text and "Nothing was late" not in text
