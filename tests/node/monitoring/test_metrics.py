import asyncio
import json
import re
import shutil
import subprocess
from random import Random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from raftsched import limits
from raftsched.buckets import BOUNDS_S
from raftsched.core.monitoring.activity import Histogram
from raftsched.node.monitoring.metrics import Metrics
from raftsched.worker.metrics import WorkerMetrics
from tests.gateway.rig import HOUR_S, Worker, on_cluster, seconds
from tests.node.leader.limits.rig import names, set_queue
from tests.node.monitoring.test_alerts import make_dead_letters
from tests.processes.rig import ROOT

MONITORING = ROOT / "cluster" / "monitoring"
needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is not installed"
)


class Scrape:
    """Of every running node."""

    @classmethod
    async def of(cls, rig):
        scrape = cls()
        scrape.texts = [(await Metrics(each.node).exposition()).decode() for each in rig.running]
        scrape.families = [f for t in scrape.texts for f in text_string_to_metric_families(t)]
        return scrape

    def samples(self, name, **labels):
        every = (sample for family in self.families for sample in family.samples)
        return [
            each
            for each in every
            if each.name == f"raftsched_{name}" and labels.items() <= each.labels.items()
        ]

    def sum(self, name, **labels):
        return sum(each.value for each in self.samples(name, **labels))


@on_cluster()
async def test_summed_over_the_nodes_each_event_counts_once(rig):
    worker = Worker(rig, slots=100, queues=["default"])
    await rig.submit_all(names(30), options={"max_attempts": 1})
    await rig.submit_all(names(7, "later"), delay=seconds(600))
    await rig.submit_all(names(4, "stuck"), options={"queue": "unserved"})
    for place, task in enumerate((await worker.gets(30))[:25]):
        worker.report(task, "FAILED" if place < 3 else "SUCCEEDED")
    await asyncio.sleep(20)
    scrape = await Scrape.of(rig)
    assert scrape.sum("tasks_submitted_total") == 41
    assert scrape.sum("attempts_total", outcome="succeeded") == 22
    assert scrape.sum("attempts_total", outcome="failed") == scrape.sum("dead_letters_total") == 3
    assert scrape.sum("lateness_seconds_bucket", le="1.0") == 30
    depths = {s: scrape.sum("tasks", state=s) for s in ("scheduled", "queued", "running", "failed")}
    assert depths == {"scheduled": 7, "queued": 4, "running": 5, "failed": 3}
    ages = [each.value for each in scrape.samples("oldest_age_seconds", queue="unserved")]
    assert max(ages) == pytest.approx(20, abs=1)
    forecasts = [scrape.sum("forecast_tasks", queue="default", horizon=h) for h in ("5m", "15m")]
    assert forecasts == [0, 7]
    assert scrape.sum("leader") == 4 and scrape.sum("ready") == 3

    worker.kill()
    await asyncio.sleep(15)
    assert (await Scrape.of(rig)).sum("lost_leases_total") == 5


@on_cluster()
async def test_a_lost_node_shows_as_elections_and_lag(rig):
    before = (await Scrape.of(rig)).sum("elections_won_total")
    lost = rig.leader_of(1)
    won = (await Scrape.of(rig)).samples("elections_won_total")[rig.running.index(lost)].value
    lost.kill()
    await asyncio.sleep(5)
    await rig.submit_all(names(10), delay=seconds(HOUR_S))
    scrape = await Scrape.of(rig)
    assert scrape.sum("elections_won_total") > before - won
    assert scrape.sum("unreachable_nodes") == 2 and scrape.sum("replication_lag_entries") > 0


@on_cluster(1)
async def test_the_time_of_a_dead_letter_outlives_a_restart(rig):
    await make_dead_letters(rig, ["t"])
    failed_s = (await rig.call("GetTask", id="t")).task.finish_time.seconds
    rig.machines[0].kill()
    rig.machines[0].start()
    await asyncio.sleep(5)
    [last] = (await Scrape.of(rig)).samples("last_dead_letter_timestamp_seconds", queue="default")
    assert int(last.value) == failed_s


@on_cluster(1)
async def test_a_paused_queue_says_so_and_asks_for_no_slots(rig):
    await set_queue(rig, "paused", paused=True)
    for queue in "paused", "default":
        await rig.submit(queue, options={"queue": queue})
    scrape = await Scrape.of(rig)
    for queue, is_paused in ("paused", True), ("default", False):
        assert scrape.sum("queue_paused", queue=queue) == is_paused
        assert scrape.sum("forecast_slots", queue=queue, horizon="5m") == (not is_paused)


@on_cluster(1)
async def test_a_lateness_of_63_seconds_is_told_as_that(rig):
    await rig.submit_all(names(10))
    await asyncio.sleep(63)
    await rig.lease(10, wait_s=1)
    [queue] = (await rig.call("GetActivity")).queues
    assert queue.recent.lateness_p50.seconds == queue.recent.lateness_p99.seconds == 63
    scrape = await Scrape.of(rig)
    assert [scrape.sum("lateness_seconds_bucket", le=le) for le in ("60.0", "90.0")] == [0, 10]


@pytest.mark.parametrize("share", [0.5, 0.99])
def test_a_quantile_is_never_low_and_at_most_a_tenth_high(share):
    random = Random(0)
    for power in range(2, 11):
        durations_us = sorted(round(random.lognormvariate(0, 2) * 10**power) for _ in range(1000))
        total, other = Histogram(), Histogram()
        for duration_us in durations_us:
            random.choice([total, other]).observe(duration_us)
        total.add(other)
        true_us = durations_us[round(share * 1000) - 1]
        assert true_us <= total.quantile_us(share) <= max(1.1 * true_us, true_us + 1000)


def test_a_duration_on_a_bound_is_counted_below_it():
    for bound_s in BOUNDS_S:
        (histogram := Histogram()).observe(round(bound_s * 10**6))
        assert [duration_ms / 1000 for duration_ms in histogram.counts] == [bound_s]


@on_cluster(1)
async def test_queues_past_the_limit_share_one_label(rig):
    count = limits.MAX_LABELLED_QUEUES + 50
    tasks = [{"id": name, "type": "job", "options": {"queue": name}} for name in names(count)]
    await rig.call("SubmitTasks", tasks=tasks)
    scrape = await Scrape.of(rig)
    queues = {each.labels.get("queue") for family in scrape.families for each in family.samples}
    assert len(queues - {None}) == limits.MAX_LABELLED_QUEUES + 1
    assert scrape.sum("tasks_submitted_total") == scrape.sum("tasks", state="queued") == count


@on_cluster()
async def test_the_rules_the_dashboard_and_the_manual_name_the_real_metrics(rig):
    texts = [*(await Scrape.of(rig)).texts, WorkerMetrics(dict)._answer_to("/metrics")[1].decode()]
    kinds = dict(re.findall(r"^# TYPE (raftsched_\w+) (\w+)", "".join(texts), re.MULTILINE))
    real = {name for name in kinds if not name.endswith("_created")}
    series = {name for name in real if kinds[name] != "histogram"} | {
        f"{name}_{part}"
        for name in real
        for part in ("bucket", "sum", "count")
        if kinds[name] == "histogram"
    }
    for path in MONITORING.iterdir():
        named = set(re.findall(r"\braftsched_\w+", path.read_text()))
        assert named and named <= series, path.name
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert {name for name in real if f"`{name.removeprefix('raftsched_')}`" not in manual} == set()


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_promtool
@on_cluster(1)
async def test_promtool_finds_no_fault_in_a_scrape(rig):
    await rig.submit("t")
    promtool("check", "metrics", text=(await Scrape.of(rig)).texts[0])


@needs_promtool
def test_the_rules_fire_when_they_should():
    promtool("check", "rules", MONITORING / "prometheus-rules.yaml")
    promtool("test", "rules", ROOT / "tests" / "node" / "monitoring" / "rule_cases.yaml")


@needs_promtool
def test_every_query_of_the_dashboard_and_the_autoscaler_parses(tmp_path):
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries += re.findall(r"query: (.+)", (MONITORING / "autoscaler.yaml").read_text())
    rules = [{"record": "q", "expr": each.replace("$__rate_interval", "1m")} for each in queries]
    (path := tmp_path / "rules.json").write_text(
        json.dumps({"groups": [{"name": "queries", "rules": rules}]})
    )
    promtool("check", "rules", "--lint=none", path)
