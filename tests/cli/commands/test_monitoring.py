import raftsched
from tests.node.monitoring.receiver import receiver
from tests.processes.rig import until


def test_describe_says_why_a_task_waits(raftctl, client):
    client.submit("job", id="first", delay=3600)
    client.submit("job", id="second", depends_on=["first"])
    assert "it is not due until" in raftctl("task describe first").stdout
    assert "1 of its dependencies has not ended: first" in raftctl("task describe second").stdout
    assert raftctl.json("task describe second")["blockers"] == ["first"]


def test_logs_are_shown_as_text_and_can_be_searched(raftctl, client):
    app = raftsched.App()

    @app.task
    def job():
        print("\x1b[2Jcleared [bold]\nsecond line")
        raise ValueError("declined")

    with raftsched.Worker(app):
        client.wait(client.submit("job", id="t", max_attempts=1).id, timeout=60)
    shown = raftctl("task logs t").stdout
    assert "cleared [bold]\n" in shown and "ValueError: declined" in shown and "\x1b" not in shown
    assert [log["text"] for log in raftctl.json("task logs t --search SECOND")] == ["second line\n"]
    assert "No line has that text" in raftctl("task logs t --search nothing").stderr
    raftctl("task logs unknown", code=1)


def test_the_forecast_compares_the_workers_needed_with_those_connected(raftctl, client):
    assert "Nothing falls due" in raftctl("forecast").stderr
    due = client.submit("job", queue="billing", delay=600).scheduled_time
    client.submit_many(raftsched.NewTask("job", queue="billing", at=due) for _ in range(319))
    shown = raftctl("forecast").stdout
    assert "Queue billing needs 10 workers of 16 slots" in shown and "and has 0" in shown
    [queue] = raftctl.json("forecast --horizon 2h")["queues"]
    assert (queue["run_time_s"], queue["steps"][0]["tasks"]) == (None, 320)


def test_a_webhook_is_set_tried_and_deleted(raftctl, client):
    with receiver() as hook:
        raftctl("alert webhook set pager", hook.url, "--secret", "sesame")
        raftctl("alert webhook test")
        until(lambda: any("[firing] test" in body["text"] for body in hook.bodies))
        [listed] = raftctl.json("alert webhook list")
        raftctl("alert webhook delete pager")
    assert (listed["origin"], listed["signed"]) == (hook.url.removesuffix("/hook"), True)
    assert raftctl.json("alert webhook list") == []
    raftctl("alert webhook delete pager", code=1)
