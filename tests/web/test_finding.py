"""Finding tasks, and changing all that were found."""

import html
import re
import shlex
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import pytest
from click.testing import CliRunner

from raftsched import NewTask, State
from raftsched.cli.root import main
from raftsched.errors import Unavailable
from raftsched.v1.task_service_pb2 import SORT_ID
from tests.web.rig import fetch, form_in, links_in, rows_in, text_of


def fail(client, texts, **options):
    """Makes a dead letter for each id and error, and pauses the queue so that replays stay."""
    client.set_queue("default", paused=False)
    tasks = [
        NewTask("job", {"fails": True, "text": t}, id=id, **options) for id, t in texts.items()
    ]
    for submitted in client.submit_many(tasks):
        client.wait(submitted.id, timeout=60)
    client.set_queue("default", paused=True)


def confirm(visit, address):
    """Counts, confirms and follows a bulk change as a browser without scripts would."""
    page = visit(address)
    while stage := re.search('data-stage="(.*?)"', page.text):
        page = visit(address, form_in(page, stage[1]))
    return page


def test_the_newest_come_first_on_every_page(visit, client):
    ids = [client.submit("job", id=f"t{n * 7 % 55}").id for n in range(55)]
    page = visit("/tasks")
    following = visit(
        next(link for link in links_in(page) if "page=" in link and "back=" not in link)
    )
    assert rows_in(page, "tasks") + rows_in(following, "tasks") == ids[::-1]
    assert rows_in(visit("/tasks?sort=oldest"), "tasks") == ids[:50]


def test_a_customers_failures_are_found_by_an_age_or_a_time_in_any_zone(visit, client, worker):
    fail(client, {"early": "no"}, key="ada")
    between = datetime.now(UTC)
    fail(client, {"late": "no"}, key="ada")
    fail(client, {"late": "no"}, key="bob")

    def found(**query):
        return rows_in(visit(f"/tasks?state=failed&key=ada&{urlencode(query)}"), "tasks")

    in_tokyo = between.astimezone(ZoneInfo("Asia/Tokyo")).replace(tzinfo=None)
    assert (
        found(finished_since="1h") == found(created_since="1H ago") == ["ada~~late", "ada~~early"]
    )
    assert found(finished_until="1h") == []
    assert found(finished_since=in_tokyo, zone="Asia/Tokyo") == ["ada~~late"]
    assert found(created_until=between.isoformat(), zone="Asia/Tokyo") == ["ada~~early"]
    assert found(finished_since=in_tokyo - timedelta(hours=9)) == ["ada~~late"]


def test_an_id_finds_a_keyed_task_or_else_the_ids_that_begin_with_it(visit, client):
    client.submit("job", id="order-7", key="ada")
    client.submit("job", id="order-77")
    assert rows_in(visit("/tasks?id=order-7"), "tasks") == ["ada~~order-7"]
    guessed = visit("/tasks?id=order")
    assert rows_in(guessed, "tasks") == ["order-77"] and "These begin with it" in guessed.text
    assert all("id_prefix=order" in link for link in links_in(guessed) if link.startswith("/bulk"))
    missing = visit("/task?id=order-7")
    search = next(link for link in links_in(missing) if link.startswith("/tasks") and "id=" in link)
    assert rows_in(visit(search), "tasks") == ["ada~~order-7"]


def test_without_the_index_by_time_the_list_goes_by_id_and_says_so(relay, client):
    def list_tasks(request, send):
        if request.sort != SORT_ID or request.HasField("finished_since"):
            raise Unavailable("the index is 40% built", "INDEX_BUILDING")
        return send()

    relay.hooks["ListTasks"], address = list_tasks, f"/tasks?tenant={client.settings.tenant}"
    client.submit_many(NewTask("job", id=id) for id in "ba")
    page = fetch(relay.site, address)
    assert rows_in(page, "tasks") == ["a", "b"] and "in the order of their ids" in page.text
    assert "40% built" in fetch(relay.site, f"{address}&finished_since=1h").text


def test_paused_tasks_are_counted(visit, client):
    client.pause(client.submit("job", id="t").id)
    assert "Paused 1 " in text_of(visit("/"))
    link = next(link for link in links_in(visit("/queues")) if "state=paused" in link)
    assert rows_in(visit(link), "tasks") == ["t"]


@pytest.mark.parametrize(("operation", "done"), [("replay", "Replayed"), ("purge", "Purged")])
def test_a_group_is_changed_and_the_others_stay(visit, client, worker, operation, done):
    fail(client, {f"t{n}": f"order {n} timed out" for n in range(60)} | {"other": "declined"})
    page = visit("/dead-letters")
    assert re.search(
        r"61 in 2 groups .* PermanentError: order \* timed out job in queue default 60 ",
        text_of(page),
    )
    link = next(link for link in links_in(page) if f"operation={operation}" in link)
    assert f"{operation.capitalize()} 60 dead letters?" in visit(link).text
    assert len(list(client.dead_letters())) == 61
    assert f"{done} 60 dead letters" in confirm(visit, link).text
    assert [task.id for task in client.dead_letters()] == ["other"]
    assert len(list(client.list(state=State.QUEUED))) == (60 if operation == "replay" else 0)


def test_only_what_was_counted_is_changed_and_only_once(visit, client):
    client.submit_many(NewTask("job", id=id) for id in "abc")
    address = "/bulk?operation=cancel&type=job"
    form = form_in(visit(address), "asking")
    client.submit("job", id="later")
    client.cancel("c")
    said = text_of(visit(address, form))
    assert "Cancelled 2 tasks" in said and "The other 1 had changed" in said
    client.retry("a")
    assert text_of(visit(address, form)) == said
    assert [task.id for task in client.list(state=State.QUEUED)] == ["a", "later"]


def test_an_address_alone_changes_nothing(visit, client):
    client.submit("job", id="t")
    address = "/bulk?operation=cancel&type=job"
    assert (
        "Cancel 1 task?" in visit(f"{address}&{urlencode(form_in(visit(address), 'asking'))}").text
    )
    assert client.get("t").state is State.QUEUED


def test_the_command_beside_a_change_has_all_of_its_filters(visit, client, worker, endpoints):
    def run_the_command(query):
        command = re.search("<pre>(.*?)</pre>", visit(f"/bulk?{query}").text)[1]
        _, *words = shlex.split(html.unescape(command))
        ran = CliRunner().invoke(main, [*words, "--endpoints", endpoints, "--yes"])
        assert ran.exit_code == 0, ran.output
        return words

    label = {"note": "it's $HOME; done"}
    fail(client, {"wanted": "no"}, labels=label)
    fail(client, {"unlabelled": "no"})
    query = {"type": "job", "label": f"note={label['note']}", "finished_since": "1h"}
    query |= {"created_since": "2020-01-01 09:00", "zone": "Asia/Tokyo"}
    words = run_the_command(f"operation=replay&state=failed&{urlencode(query)}")
    assert {"--type", "--finished-since", "2020-01-01T00:00:00+00:00"} < set(words)
    assert [task.id for task in client.dead_letters()] == ["unlabelled"]
    run_the_command("operation=cancel&state=queued&id=wanted")
    assert client.get("wanted").state is State.CANCELLED
    run_the_command("operation=retry&state=cancelled")
    run_the_command("operation=purge&state=failed")
    assert [(task.id, task.state) for task in client.list()] == [("wanted", State.QUEUED)]
