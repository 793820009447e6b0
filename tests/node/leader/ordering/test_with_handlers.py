"""Order by key as a user meets it: the SDK, raftctl and real handlers on the test cluster."""

import pytest

import raftsched
from raftsched import FailedPrecondition, InvalidArgument, OnDeadLetter, State, Step, testing


@pytest.fixture
def ledger():
    """An app with a test cluster whose queue `ledger` is ordered."""
    app = raftsched.App()
    with testing.cluster(app) as running:
        running.client.set_queue("ledger", ordered=True)
        yield app, running


@pytest.mark.parametrize("error", [ValueError("once"), raftsched.Snooze(30)], ids=repr)
def test_an_entry_that_goes_again_is_still_posted_in_its_turn(ledger, error):
    (app, running), posted, errors = ledger, [], {1: error}

    @app.task(queue="ledger")
    def post(number: int):
        if number in errors:
            raise errors.pop(number)
        posted.append(number)

    running.client.submit_many(post.options(key="a").new_task(number) for number in range(5))
    post.options(key="b").submit(9)
    running.advance(0)
    assert sorted(posted) == [0, 9]
    running.advance(600)
    assert posted[2:] == [1, 2, 3, 4]


def test_a_suspended_function_keeps_its_key_and_cannot_start_a_child_behind_itself(ledger):
    (app, running), seen = ledger, []

    @app.task(queue="ledger")
    def note(what: str):
        seen.append(what)

    @app.task(queue="ledger")
    def transfer():
        ctx = raftsched.context()
        ctx.sleep(60)
        ctx.join([ctx.start(note.new_task("no key")), ctx.start(on_b.new_task("other key"))])
        try:
            ctx.start(on_a.new_task("own key"))
        except raftsched.RaftschedError as error:
            return error.message

    on_a, on_b = note.options(key="a"), note.options(key="b")
    first = transfer.options(key="a").submit()
    second = on_a.submit("later")
    running.advance(30)
    assert running.client.explain(second.id).blockers == [first.id]
    running.advance(60)
    assert (sorted(seen[:2]), seen[2:]) == (["no key", "other key"], ["later"])
    assert "could not start until its parent had finished" in running.client.get(first.id).result


def test_a_batch_holds_one_task_of_each_key(ledger):
    (app, running), batches = ledger, []

    @app.batch(queue="ledger", max_size=10, max_wait=1)
    def post(entries: list[str]):
        batches.append(sorted(entries))

    entries = ["a3", "a2", "b2", "a1", "b1"]
    running.client.submit_many(post.options(key=each[0]).new_task(each) for each in entries)
    running.advance(10)
    assert batches == [["a3", "b2"], ["a2", "b1"], ["a1"]]


def test_runs_of_workflows_take_turns_with_the_other_tasks_of_their_key(ledger):
    (app, running), seen = ledger, []

    @app.task(queue="ledger")
    def note(what: str):
        if what == "slow" and raftsched.context().attempt == 1:
            raise ValueError(what)
        seen.append(what)

    for names in ["slow", "quick"], ["second run"]:
        steps = [Step(f"s{n}", note, {"what": what}) for n, what in enumerate(names)]
        running.client.run_workflow("w", steps=steps, key="a", queue="ledger")
    note.options(key="a").submit("task")
    running.advance(600)
    assert seen == ["quick", "slow", "second run", "task"]


@pytest.mark.parametrize(("overlap", "ticks"), [("queue", [0, 1, 2]), ("allow", [1, 2, 0])])
def test_a_schedules_runs_are_ordered_by_its_overlap_rule_alone(ledger, overlap, ticks):
    (app, running), numbers, seen = ledger, {}, []

    @app.task(queue="ledger")
    def tick():
        task_id = raftsched.context().task_id
        if task_id not in numbers and numbers.setdefault(task_id, len(numbers)) == 0:
            raise raftsched.Snooze(150)
        seen.append(numbers[task_id])

    running.client.put_schedule("s", tick, every=60, overlap=overlap)
    running.advance(300)
    assert seen[:3] == ticks


def test_a_dead_letter_holds_its_key_until_it_is_replaced(ledger):
    (app, running), posted = ledger, []

    @app.task(queue="ledger", max_attempts=1)
    def post(amount: int):
        posted.append(100 // amount)

    post.options(key="a", id="1").submit(0)
    later = post.options(key="a", id="2").submit(2)
    running.advance(3600)
    assert running.client.get(later.id).state is State.QUEUED
    assert running.client.explain(later.id).reason is raftsched.WaitReason.KEY_HELD
    post.options(key="a", id="1", replace=True).submit(1)
    running.advance(0)
    assert posted == [100, 50]


def test_the_settings_are_refused_until_the_cluster_can_store_them(monkeypatch):
    with testing.cluster() as running, monkeypatch.context() as patch:
        formats = type(running._machine.node.peers.formats)
        patch.setattr(formats, "in_use", property(lambda _: 1, lambda *_: None), raising=False)
        for settings in {"ordered": True}, {"on_dead_letter": "continue"}:
            with pytest.raises(FailedPrecondition, match="needs format 2"):
                running.client.set_queue("q", **settings)
        # `raftctl apply` and `queue reset` clear every setting that they were not given.
        assert (
            running.client.set_queue("q", weight=2, ordered=None, on_dead_letter=None).weight == 2
        )


@pytest.mark.parametrize("settings", [{"ordered": "no"}, {"on_dead_letter": "skip"}], ids=str)
def test_a_wrong_value_is_refused_by_its_name(client, settings):
    with pytest.raises(InvalidArgument, match=next(iter(settings))):
        client.set_queue("q", **settings)


def test_raftctl_sets_and_clears_them(raftctl, client):
    def after(line):
        shown = raftctl.json(line)
        return shown["ordered"], shown["on_dead_letter"]

    assert after("queue set ledger --ordered") == (True, "hold")
    assert after("queue set ledger --on-dead-letter continue") == (True, "continue")
    assert "continue" in raftctl("queue describe ledger").stdout
    assert after("queue set ledger --no-ordered") == (False, "continue")
    assert after("queue reset ledger") == (False, "hold")


def test_raftctl_gives_a_run_its_key_and_queue(raftctl, client):
    client.put_workflow("w", [Step("job")])
    raftctl("workflow run w --id 1 --key a --queue ledger")
    assert client.get("a~~1").queue == "ledger"


def test_a_file_sets_and_clears_them(raftctl, client):
    def apply(settings):
        printed = raftctl("apply -f -", stdin=f"queues: [{{name: ledger, {settings}}}]").stdout
        queue = client.get_queue("ledger")
        return "unchanged" in printed, queue.ordered, queue.on_dead_letter

    both = "ordered: true, on_dead_letter: continue"
    assert apply(both) == (False, True, OnDeadLetter.CONTINUE)
    assert apply(both) == (True, True, OnDeadLetter.CONTINUE)
    assert apply("weight: 2") == (False, False, OnDeadLetter.HOLD)
    assert apply("weight: 2, ordered: false, on_dead_letter: hold")[0]
