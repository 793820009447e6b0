import asyncio
from dataclasses import replace

import pytest

import raftsched
from benchmarks.trials.batching import batching
from benchmarks.trials.capacity import idle, idle_partitions, scaling
from benchmarks.trials.distant import DistantCluster, distant
from benchmarks.trials.failover import failover
from benchmarks.trials.finding import finding
from benchmarks.trials.growth import growth
from benchmarks.trials.holder import Holder
from benchmarks.trials.holding import holding
from benchmarks.trials.maintenance import catch_up, rolling_restart
from benchmarks.trials.nodes import nodes
from benchmarks.trials.ordering import ordered, ordered_memory
from benchmarks.trials.recurring import recurring
from benchmarks.trials.soak import soak
from benchmarks.trials.splitting import splitting
from benchmarks.trials.trial import Trial, wait_until
from raftsched.ids import new_id
from raftsched.local_cluster import LocalCluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("trials"), partitions=3) as cluster:
        yield cluster


@pytest.fixture
def trial(cluster):
    cluster.start()  # A test may leave a node dead.
    return Trial(cluster, scale=0.0001, lead=0.2)


def figures_of(rows):
    figures = {}
    for name, measured in rows:
        assert measured.void is None or "overran" in measured.void  # That is a matter of speed.
        assert measured.figures.get("missing", 0) == measured.figures.get("early", 0) == 0
        figures[name] = measured.figures
    return figures


def test_idle_nodes_are_measured(trial):
    assert figures_of(idle(trial))["idle"].keys() == {"cpu_percent", "rss_mb", "peak_rss_mb"}


def test_each_number_of_workers_gets_its_herd(trial):
    rows = figures_of(scaling(trial, worker_counts=[2]))
    assert {name: row["tasks"] for name, row in rows.items()} == {"workers-2": 8}


def test_a_backlog_is_cleared_singly_and_in_batches(trial):
    sizes = {name: round(row["mean_size"]) for name, row in figures_of(batching(trial)).items()}
    assert (sizes["batching-single"], sizes["batching-single-20ms"]) == (1, 1)
    assert min(sizes["batching-batch"], sizes["batching-batch-20ms"]) > 1


def test_no_step_of_a_chain_between_distant_nodes_takes_less_than_a_round_trip(tmp_path):
    with DistantCluster(tmp_path) as cluster:
        rows = figures_of(distant(Trial(cluster, scale=0.0001, lead=0.5)))
    assert rows["distant-lateness"]["tasks"] == 5
    assert rows["distant-chain"]["step_ms"] >= rows["distant-chain"]["round_trip_ms"] == 80


def test_an_ordered_queue_is_measured_beside_one_that_is_not(trial):
    rows = figures_of(ordered(trial)) | figures_of(ordered_memory(trial))
    keys = {name: row["keys"] for name, row in rows.items()}
    assert keys == {"unordered": 2, "ordered": 2, "ordered-one-key": 1, "ordered-memory": 100}
    assert rows["ordered-one-key"]["commits_a_task"] >= 1


def test_a_soak_runs_all_that_it_submits(trial):
    row = figures_of(soak(trial))["soak"]
    assert row["tasks"] == round(row["full_per_s"] / 2) > 0


def test_a_growing_cluster_is_surveyed_at_each_size(trial):
    rows = figures_of(growth(replace(trial, rounds=0)))
    assert rows.pop("dashboard-10m")["slowest_page_ms"] > 0
    pending = {name: row["pending"] for name, row in rows.items()}
    assert pending == {"pending-1m": 100, "backlog-5m": 600, "pending-10m": 1000}


def test_a_history_that_was_built_offline_is_searched(tmp_path):
    with LocalCluster(tmp_path, nodes=1, partitions=1) as cluster:
        row = figures_of(finding(Trial(cluster, scale=0.0001)))["finding"]
    assert (row["tasks"], row["dead_letters"]) == (1000, 65)
    assert (row["found_a_customer"], row["wrong_answers"]) == (5, 0)


def test_schedules_are_measured_as_a_herd_and_at_rest(trial):
    rows = figures_of(recurring(trial))
    assert rows["schedule-herd"].get("tasks", 10) == rows["one-off-herd"]["tasks"] == 10
    assert rows["schedules-5m"]["schedules"] == 500


def test_both_faults_cause_an_election_and_lose_no_task(trial):
    terms = [trial.terms()]
    for name, measured in failover(trial):
        assert figures_of([(name, measured)])[name]["tasks"] == 300
        terms.append(trial.terms())
    assert terms[0] < terms[1] < terms[2]


def test_a_wiped_node_is_sent_the_ballast_under_load(trial):
    row = figures_of(catch_up(trial))["catch-up"]
    assert row["tasks"] == 300 and row["state_mb"] > 0.25


def test_a_rolling_restart_repeats_no_task(trial):
    row = figures_of(rolling_restart(trial))["rolling-restart"]
    assert (row["tasks"], row["repeated"]) == (300, 0)


def test_a_split_under_load_keeps_every_task(trial):
    name, measured = next(splitting(trial))
    row = figures_of([(name, measured)])[name]
    assert (row["tasks"], row["repeated"], row["pending_changed"]) == (300, 0, 0)
    assert row["pending"]


def test_held_tasks_keep_their_leases_through_a_kill(trial):
    row = figures_of(holding(trial, lease_s=2))["holding"]
    assert (row["tasks"], row["not_leased"], row["lost_leases"]) == (1500, 0, 0)
    assert row["moved_streams"] == 1


async def cancel_a_held_task(holder, client, task, endpoints):
    running = asyncio.create_task(holder.run([endpoints]))
    await asyncio.to_thread(wait_until, lambda: holder.held, "the lease")
    client.cancel(task.id)
    await asyncio.to_thread(wait_until, lambda: holder.lost, "the revocation")
    running.cancel()


def test_a_holder_notices_a_lease_that_ends(endpoints):
    queue = new_id()
    holder = Holder(queue, slots=1, lease_s=10)
    with raftsched.Client(endpoints) as client:
        task = client.submit("anything", queue=queue)
        asyncio.run(cancel_a_held_task(holder, client, task, endpoints))
    assert holder.lost == {task.id}


def test_many_idle_partitions_are_measured_with_and_without_workers(trial):
    row = figures_of(idle_partitions(trial))["idle-256"]
    assert row["open_files"] > 0 and "with_workers_cpu_percent" in row


def test_every_task_runs_whether_or_not_the_nodes_are_throttled(trial):
    rows = figures_of(nodes(replace(trial, scale=0.01)))
    assert {name: row["tasks"] for name, row in rows.items()} == {
        "nodes-3": 1200,
        "nodes-3-throttled": 480,
    }
