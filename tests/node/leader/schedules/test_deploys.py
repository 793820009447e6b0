"""What becomes of declared schedules and workflows as the releases of an app come and go."""

import importlib
import sys
import threading

import pytest

import raftsched
from raftsched import limits
from raftsched.core.catalog import apps
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.testing import virtual_cluster
from raftsched.v1 import app_service_pb2 as pb
from raftsched.worker import declarations
from raftsched.worker.builtin import builtin_handlers
from raftsched.worker.declarations import REPORT_EVERY_S, Release
from tests.gateway.rig import on_cluster

# Long enough for a release that is alone to be found so.
A_WHILE_S = apps.ALONE_US // limits.SECOND_US + 3 * REPORT_EVERY_S


def make_app(hours, *, flows=None, handlers=("report", "mail"), module="shop", name=None):
    """Each of `hours` is a daily schedule, and each of `flows` a workflow with that many steps."""
    app = raftsched.App(name=name)
    app.module = module
    first, *_ = [app.task(name=handler)(lambda: None) for handler in handlers]
    for schedule, hour in hours.items():
        app.schedule(schedule, cron=f"0 {hour} * * *")(first)
    for flow, count in (flows or {}).items():
        app.workflow(flow, [first.step(f"step{number}") for number in range(count)])
    return app


V1 = make_app({"daily": 1, "old": 1}, flows={"flow": 1, "old-flow": 1})
V2 = make_app({"daily": 2, "new": 2}, flows={"flow": 2})
AS_V1 = {"daily": 1, "old": 1, "flow": 1, "old-flow": 1}
AS_V2 = {"daily": 2, "new": 2, "flow": 2}
AS_BOTH = AS_V1 | AS_V2


class Fleet:
    """Workers, as far as their declarations go."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._workers = []

    def start(self, app):
        self._workers.append((app, release := Release(self._cluster.client, app)))
        release.start()

    def stop(self, app):
        self._workers = [pair for pair in self._workers if pair[0] is not app]

    def replace(self, old, new):
        self.start(new)
        self.stop(old)
        self.run()

    def run(self, seconds=A_WHILE_S):
        for _ in range(seconds // REPORT_EVERY_S):
            self._cluster.advance(REPORT_EVERY_S)
            for _, release in self._workers:
                release.report()

    def in_force(self):
        """The hour of each schedule that ticks, and the number of steps of each workflow."""
        client = self._cluster.client
        active = [each for each in client.schedules() if each.state == "ACTIVE"]
        hours = {each.name: each.next_tick_time.hour for each in active}
        return hours | {each.name: each.step_count for each in client.workflows()}


@pytest.fixture
def fleet(cluster):
    fleet = Fleet(cluster)
    fleet.start(V1)
    fleet.run()
    return fleet


def test_an_old_worker_that_restarts_does_not_put_its_definitions_back(fleet, caplog):
    fleet.start(V2)
    fleet.stop(V1)
    fleet.start(V1)
    assert fleet.in_force() == AS_BOTH
    assert "stay as a later release put them" in caplog.text
    fleet.run()
    assert fleet.in_force() == AS_BOTH


def test_a_removed_declaration_is_retired_once_only_the_new_workers_remain(fleet, client):
    fleet.start(V2)
    fleet.run()
    assert fleet.in_force() == AS_BOTH
    fleet.stop(V1)
    fleet.run(20)
    assert fleet.in_force() == AS_BOTH
    fleet.run()
    assert fleet.in_force() == AS_V2
    assert client.get_schedule("old").pause_reason.startswith("retired: the workers of app shop-")
    [deletion] = [each for each in client.audit_entries() if each.call.endswith("DeleteWorkflow")]
    assert "no longer declare it" in str(deletion.request)

    fleet.start(V1)  # on a host that was down during the deploy
    fleet.run()
    assert fleet.in_force() == AS_V2


def test_an_app_can_lose_its_last_declaration(fleet):
    fleet.replace(V1, make_app({}))
    assert fleet.in_force() == {}


def test_a_rollback_brings_the_old_definitions_back_and_can_be_undone(fleet):
    fleet.replace(V1, V2)
    fleet.replace(V2, V1)
    assert fleet.in_force() == AS_V1
    fleet.start(V2)
    assert fleet.in_force() == AS_V1
    fleet.stop(V1)
    fleet.run()
    assert fleet.in_force() == AS_V2


def test_nothing_changes_because_the_new_workers_are_down(fleet, caplog):
    fleet.start(V2)
    fleet.stop(V2)
    fleet.run(3 * A_WHILE_S)
    assert fleet.in_force() == AS_BOTH
    assert caplog.text.count("restart one worker of this release") == 1
    fleet.start(V1)
    fleet.run(REPORT_EVERY_S)
    assert fleet.in_force() == AS_V1


ABANDONED_S = apps.ABANDONED_US // limits.SECOND_US + A_WHILE_S


def test_what_a_laptop_put_in_passing_is_undone(fleet):
    for hour in 8, 9:
        fleet.start(laptop := make_app({"daily": hour, "debug": hour}))
        fleet.run(REPORT_EVERY_S)
        fleet.stop(laptop)
    fleet.run(ABANDONED_S)
    assert fleet.in_force() == AS_V1


def test_a_restart_long_ago_does_not_turn_an_outage_into_a_rollback(fleet, cluster):
    fleet.start(V2)
    fleet.start(V1)
    cluster.advance(apps.ROLLBACK_WITHIN_US // limits.SECOND_US)
    fleet.run()
    fleet.stop(V2)
    fleet.run(ABANDONED_S)
    assert fleet.in_force() == AS_BOTH


@pytest.mark.parametrize("was_only_cut_off", [False, True])
def test_a_deploy_that_stalled_goes_on_when_its_workers_return(fleet, client, was_only_cut_off):
    (cut_off := Release(client, V2)).start()
    fleet.start(V1)
    fleet.run()
    assert fleet.in_force() == AS_V1
    cut_off.report() if was_only_cut_off else fleet.start(V2)
    assert fleet.in_force() == AS_BOTH


def test_a_workflow_that_the_last_release_retired_too_late_is_put_back(fleet, client):
    fleet.start(V2)
    client.delete_workflow("flow")
    fleet.stop(V1)
    fleet.run()
    assert fleet.in_force() == AS_V2


def test_what_another_entry_module_declares_is_retired_only_with_it(fleet, tmp_path, monkeypatch):
    (entry := tmp_path / "shop_entries" / "nightly.py").parent.mkdir()
    entry.write_text(
        "def declare(app, handler):\n"
        "    app.schedule('nightly', cron='0 4 * * *')(handler)\n"
        "    app.workflow('nightly-flow', [handler.step()])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    nightly = make_app({"daily": 2})
    importlib.import_module("shop_entries.nightly").declare(nightly, nightly.task_types["mail"])
    del sys.modules["shop_entries.nightly"], sys.modules["shop_entries"]
    fleet.replace(V1, nightly)
    fleet.replace(nightly, V2)
    assert fleet.in_force() == AS_V2 | {"nightly": 4, "nightly-flow": 1}
    entry.unlink()
    importlib.invalidate_caches()
    fleet.replace(V2, make_app({"daily": 3}))
    assert fleet.in_force() == {"daily": 3}


def test_a_worker_with_only_built_in_handlers_is_no_release_of_another_app(fleet):
    flows, bare = raftsched.App(), raftsched.App()
    flows.workflow("sweep", [raftsched.Step("rm", "shell", {"command": "true"})])
    bare.module = "raftsched.cli.commands.worker"
    for app in flows, bare:
        app.handlers |= {each.name: each for each in builtin_handlers(allow_shell=True)}
    fleet.start(flows)
    fleet.replace(flows, bare)
    assert fleet.in_force() == AS_V1 | {"sweep": 1}


def test_a_worker_that_may_not_retire_something_goes_on_reporting(client, monkeypatch):
    (release := Release(client, V1)).start()
    ended, reports = threading.Event(), []

    def report():
        reports.append(None)
        if len(reports) == 2:
            ended.set()
        raise raftsched.PermissionDenied("not in that queue")

    monkeypatch.setattr(release, "report", report)
    monkeypatch.setattr(declarations, "REPORT_EVERY_S", 0)
    declarations._keep_reporting(release, ended)
    assert len(reports) == 2


def test_time_in_which_nobody_could_report_does_not_count(fleet, cluster):
    fleet.start(V2)
    fleet.start(V1)
    fleet.run()
    cluster.advance(3600)
    fleet.run()
    assert fleet.in_force() == AS_BOTH


def test_a_release_that_is_refused_supersedes_nothing(fleet, client):
    with pytest.raises(raftsched.InvalidArgument, match="schedule 'old'"):
        fleet.start(make_app({"daily": 2, "old": 25}))
    assert fleet.in_force() == AS_V1
    client.delete_schedule("daily")
    fleet.start(V1)
    assert fleet.in_force() == AS_V1


@pytest.mark.parametrize(
    "traits",
    [
        {"handlers": ["bill"]},
        {"handlers": ["mail"]},
        {"handlers": ["bill", "refund", "mail"]},
        {"handlers": ["bill", "report", "mail"], "module": "billing"},
        {"name": "billing"},
    ],
    ids=["same module", "one handler", "a shared handler", "a library", "only its name differs"],
)
def test_two_apps_do_not_retire_each_other_s(fleet, traits):
    fleet.replace(V1, make_app({"bills": 3}, **traits))
    assert fleet.in_force() == AS_V1 | {"bills": 3}


@pytest.mark.parametrize(
    "traits", [{"handlers": ["report", "sms"]}, {"handlers": ["report"]}, {"module": "renamed"}]
)
def test_an_app_is_recognised_after_a_change(fleet, traits):
    fleet.replace(V1, make_app({"daily": 2}, **traits))
    assert fleet.in_force() == {"daily": 2}


def test_an_app_with_a_name_is_recognised_after_any_change(fleet):
    named = make_app({"a": 3}, name="billing")
    fleet.start(named)
    fleet.replace(named, make_app({"b": 4}, handlers=["other"], module="moved", name="billing"))
    assert fleet.in_force() == AS_V1 | {"b": 4}


def test_what_a_person_has_taken_over_or_paused_is_left_alone(fleet, client):
    client.pause_schedule("daily", reason="audit week")
    fleet.start(V2)
    client.put_schedule("old", "report", cron="0 5 * * *")
    client.put_schedule("new", "report", cron="0 6 * * *")
    fleet.stop(V1)
    fleet.run()
    assert fleet.in_force() == {"old": 5, "new": 6, "flow": 2}
    assert client.get_schedule("daily").pause_reason == "audit week"


def test_a_retired_schedule_that_is_declared_again_ticks_at_once(fleet):
    fleet.replace(V1, V2)
    fleet.start(make_app({"daily": 2, "old": 3}))
    assert fleet.in_force()["old"] == 3


def test_what_a_worker_of_0_1_0_put_during_the_rollout_is_undone_at_its_end(fleet, client):
    fleet.start(V2)
    client.put_schedules([V1.schedules["daily"]])
    fleet.stop(V1)
    fleet.run()
    assert fleet.in_force() == AS_V2


def test_reports_between_deploys_write_nothing(fleet, cluster):
    before = cluster._machine.node.settings.version
    fleet.run()
    assert cluster._machine.node.settings.version == before


def test_a_worker_announces_an_app_that_the_cluster_has_forgotten(fleet, monkeypatch):
    monkeypatch.setattr(apps, "_MAX_APPS", 1)
    fleet.start(other := make_app({}, name="other"))
    fleet.stop(other)
    fleet.run()
    fleet.replace(V1, V2)
    assert fleet.in_force() == AS_V2


def test_until_an_upgrade_is_complete_the_last_worker_to_start_wins(monkeypatch):
    monkeypatch.setattr(virtual_cluster, "KNOWN_FORMATS", range(1, 2))
    with raftsched.testing.cluster() as cluster:
        fleet = Fleet(cluster)
        fleet.start(V1)
        fleet.start(V2)
        assert fleet.in_force() == AS_BOTH


TRAITS = {"module": "shop", "handlers_digest": "h", "name_hashes": [1]}


@on_cluster()
async def test_a_new_leader_of_the_catalog_knows_what_was_superseded(rig):
    for release in "v1", "v2":
        await rig.call("ReportRelease", release=release, start=TRAITS)
    (leader := rig.leader_of(CATALOG)).kill()
    await rig.until(rig.is_available)
    answer = await rig.call("ReportRelease", release="v1", start=TRAITS)
    assert (answer.app, answer.state) == ("shop-h", pb.RELEASE_STATE_SUPERSEDED)
    leader.start()
    await rig.skip(5)
    assert await rig.replicas_agree()


@on_cluster(nodes=1, partitions=1)
async def test_a_bad_report_is_refused(rig):
    for report, field in [
        ({"release": "v1"}, "app"),
        ({"app": "a"}, "release"),
        ({"app": "a", "release": "v" * 65}, "release"),
        ({"release": "v1", "start": TRAITS | {"module": "m" * 101}}, "module"),
        ({"release": "v1", "start": TRAITS | {"name_hashes": range(257)}}, "name_hashes"),
    ]:
        with pytest.raises(raftsched.InvalidArgument, match=field):
            await rig.call("ReportRelease", **report)
