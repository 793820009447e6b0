"""Setting up tenants, queues and types, through the SDK, raftctl and a file."""

from datetime import timedelta

import pytest

import raftsched
from raftsched.errors import InvalidArgument
from raftsched.ids import new_id
from tests.gateway.rig import on_cluster

FILE = """\
tenants:
  - {name: acme, weight: 3, submit_rate: 500/s, max_stored_bytes: 1.5GiB}
queues:
  - name: email
    max_running: 50
    rate: 100/s
    timeout: 5m
  - {name: 007}
types:
  - {name: report, rate: 30/m, burst: 5}
schedules:
  - {name: email, every: 30s, task: {type: job}}
"""


def effects(changes):
    return [(each["kind"], each["name"], each["effect"]) for each in changes]


def test_a_change_keeps_what_it_does_not_name_and_none_clears(client):
    first = client.set_queue("email", max_running=5, rate="100/s", timeout=0, retry_jitter=0)
    assert (first.burst, first.timeout, first.retry_jitter) == (100, timedelta(0), 0)
    second = client.set_queue("email", rate=None, key_rate="1/10s", expected_version=first.version)
    assert (second.max_running, second.rate, second.key_rate) == (5, None, "1/10s")
    with pytest.raises(raftsched.VersionConflict):
        client.set_queue("email", weight=2, expected_version=first.version)
    assert client.set_queue("email", weight=2, dry_run=True).weight == 2
    assert client.set_queue("email", max_running=5) == client.get_queue("email") == second
    assert (list(client.queue_settings()), list(client.type_settings())) == ([second], [])


@pytest.mark.parametrize(
    ("typed", "rate", "burst"),
    [
        ("600/min", "600/m", 10),
        ("0.5/s", "1/2s", 1),
        ("5 per hour", "5/h", 1),
        ("2 / 100ms", "2/100ms", 20),
        ("7/24hours", "7/d", 1),
    ],
)
def test_a_rate_is_read_as_people_write_it(client, typed, rate, burst):
    settings = client.set_type("report", rate=typed)
    assert (settings.rate, settings.burst) == (rate, burst)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 100}, "rate must be written like"),
        ({"rate": "1,000/s"}, "rate must be written like"),
        ({"rate": "0/s"}, "rate must be 1 to"),
        ({"burst": 5}, "only together with rate"),
        ({"max_running": 0}, "max_running must be"),
        ({"weight": 1001}, "weight must be"),
        ({"max_pending": 5}, "no setting 'max_pending'"),
        ({"retry_delay": 9, "max_retry_delay": 1}, "max_retry_delay must not be less"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(client, options, message):
    with pytest.raises(InvalidArgument, match=message):
        client.set_queue("email", paused=True, **options)
    assert list(client.queue_settings()) == []


@on_cluster()
async def test_a_bare_stub_sets_what_it_gives_or_what_its_mask_names(rig):
    async def update(*mask, **settings):
        fields = {"name": "q", "settings": settings, "update_mask": {"paths": mask}}
        answer = (await rig.call("UpdateQueueSettings", **fields)).settings
        return answer.max_running, answer.weight, answer.paused

    assert await update(max_running=5, paused=True) == (5, 1, True)
    assert await update("paused", "weight", weight=2, max_running=9) == (5, 2, False)
    assert await update("*", paused=True) == (0, 1, True)
    for mask, settings in ((["name"], {}), ([], {"weight": -1}), ([], {"rate": {}})):
        with pytest.raises(InvalidArgument):
            await update(*mask, **settings)
    for tenant, name in (("default", "a"), ("default", "z"), ("other", "b")):
        await rig.call("UpdateQueueSettings", tenant=tenant, name=name, settings={"weight": 2})
    first = await rig.call("ListQueueSettings", rig.machines[1], page_size=2)
    rest = await rig.call("ListQueueSettings", page_token=first.next_page_token)
    assert [[each.name for each in page.settings] for page in (first, rest)] == [["a", "q"], ["z"]]


def test_raftctl_sets_clears_pauses_and_describes(raftctl, client):
    raftctl("queue set email --max-running 5 --rate 10/s --burst 20 --retention 2d")
    raftctl("queue pause email")
    shown = raftctl.json("queue set email --max-running none")
    assert (shown["max_running"], shown["burst"], shown["retention_s"]) == (None, 20, 172_800)
    assert "10/s" in raftctl("queue describe email").stdout
    assert [(q["name"], q["is_paused"]) for q in raftctl.json("queue list")] == [("email", True)]
    assert raftctl.json("queue reset email")["paused"]
    raftctl("queue resume email")
    assert raftctl.json("queue list") == []
    raftctl("queue set email", code=2)
    raftctl("type set report --weight 4")
    assert [each["weight"] for each in raftctl.json("type list")] == [4]
    raftctl("tenant set default --max-pending 1 --max-stored-bytes 2MB")
    assert "2000000" in raftctl("tenant list").stdout
    client.submit("job")
    assert raftctl.json("tenant describe")["holdings"]["pending"] == 1
    assert "quota max_pending of 1" in raftctl("task submit job", code=1).stderr


def test_applying_twice_changes_nothing_and_a_dry_run_shows_the_difference(raftctl, client):
    assert "+ queue email: would be created\n    + max_running: 50\n" in (
        raftctl("apply -f - --dry-run", stdin=FILE).stdout
    )
    assert list(client.queue_settings()) == []
    for effect in ("created", "unchanged"):
        assert {e for _, _, e in effects(raftctl.json("apply -f -", stdin=FILE))} == {effect}
    assert client.get_tenant("acme").max_stored_bytes == 3 * 2**29
    changed = FILE.replace("    max_running: 50\n", "").replace("5m", "1h")
    assert (
        "~ queue email: would be updated\n    - max_running: 50\n    - timeout: 5m\n"
        "    + timeout: 1h\n= queue 007: unchanged\n"
    ) in raftctl("apply -f - --dry-run", stdin=changed).stdout
    raftctl("apply -f -", stdin=changed)
    assert client.get_queue("email").max_running is None


def test_a_deploy_does_not_resume_a_queue_unless_the_file_says_so(raftctl, client):
    client.pause_queue("email")
    raftctl("apply -f -", stdin=FILE)
    assert client.get_queue("email").paused
    raftctl("apply -f -", stdin=FILE.replace("timeout: 5m", "paused: false"))
    assert not client.get_queue("email").paused


def test_pruning_keeps_to_the_set_and_to_the_lists_in_the_file(raftctl, client):
    client.set_queue("by-hand", weight=2)
    raftctl("apply -f - --set other", stdin="queues: [{name: other}]")
    raftctl("apply -f - --set own", stdin=FILE)
    shorter = "queues: [{name: 007}]\ntypes: []"
    assert "such as queue email" in raftctl("apply -f - --set own", stdin=shorter).stderr
    assert effects(raftctl.json("apply -f - --set own --prune", stdin=shorter)) == [
        ("queue", "007", "unchanged"),
        ("queue", "email", "deleted"),
        ("type", "report", "deleted"),
    ]
    assert [each.name for each in client.queue_settings()] == ["007", "by-hand", "other"]
    assert (client.get_tenant("acme").weight, len(list(client.schedules()))) == (3, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5GiB", "lots", "line 2: max_stored_bytes"),
        ("max_running: 50", "max_runing: 50", "line 5: a queue has no key 'max_runing'; did you"),
        ("max_running: 50", "max_running: 0", "line 5: max_running"),
        ("100/s", "100", "line 6: rate"),
        ("rate: 100/s", "burst: 9", "line 6: burst"),
        ("timeout: 5m", "retry_delay: 5m\n    max_retry_delay: 1s", "line 8: max_retry_delay"),
        ("name: 007", "name: email", "line 8: the name 'email' is also on line 4"),
        ("name: 007", "name: a b", "line 8: name"),
        ("name: report, ", "", "line 10: no name"),
        ("every: 30s", "cron: never", "line 12: cron"),
    ],
)
def test_an_error_gives_its_line_and_nothing_is_applied(raftctl, client, old, new, message):
    assert message in raftctl("apply -f -", stdin=FILE.replace(old, new), code=2).stderr
    assert [*client.tenant_settings(), *client.queue_settings(), *client.schedules()] == []


def test_a_refusal_brings_its_quota_and_its_wait_over_grpc(endpoints):
    with raftsched.Client(endpoints, tenant=(tenant := new_id())) as client:
        client.set_tenant(tenant, submit_rate="1/h")
        client.put_schedule("s", "job", every=3600)
        client.submit("job")
        # An item of a batch has its wait in the answer, and a whole call in a RetryInfo.
        for refused in (lambda: client.submit("job"), lambda: client.trigger_schedule("s")):
            with pytest.raises(raftsched.ResourceExhausted) as caught:
                refused()
            assert caught.value.quota == "submit_rate"
            assert timedelta(minutes=50) < caught.value.retry_after <= timedelta(hours=1)
