"""`make demo`: kill a cluster's busiest leader while tasks fire, and count what happened."""

import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from examples.journal import Run, now_us, read_runs, record
from examples.tally import Tally, longest_silence_us
from raftsched import Client, RaftschedError
from raftsched.client.cluster.status import GroupStatus
from raftsched.ids import slot_of
from raftsched.limits import DEFAULT_TENANT, SECOND_US
from raftsched.local_cluster import LocalCluster

ROOT = Path(__file__).parents[1]
EPOCH = datetime.fromtimestamp(0, UTC)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
FIRST_DUE_S = 2
PATIENCE_S = 30


@dataclass(frozen=True)
class Kill:
    at_us: int
    # The ids of the tasks in each partition that the node led, and in each of the others.
    led: list[set[str]]
    others: list[set[str]]


@click.command()
@click.option("--tasks", type=click.IntRange(100, 10_000), default=4000, show_default=True)
@click.option("--seconds", type=click.IntRange(2, 600), default=12, show_default=True)
def main(tasks: int, seconds: int) -> None:
    """Fire tasks over some seconds, and kill a node halfway. Exits with 1 if a promise breaks."""
    on_stop_signals(interrupt)
    with ExitStack() as cleanup:
        try:
            directory = Path(cleanup.enter_context(TemporaryDirectory(prefix="raftsched-demo-")))
            journal = directory / "journal"
            journal.touch()
            step("Starting three nodes and a worker")
            cluster = cleanup.enter_context(LocalCluster(directory, nodes=3))
            client = cleanup.enter_context(Client(cluster.endpoints, tenant=DEFAULT_TENANT))
            cleanup.enter_context(worker(cluster, client, directory / "worker.log"))
            show_nodes(client)

            step(f"Scheduling {tasks:,} tasks, due evenly over {seconds} s")
            due_us = schedule(client, journal, tasks, seconds)
            middle_us = min(due_us.values()) + seconds * SECOND_US // 2
            watch(journal, tasks, until_us=middle_us)

            kill = kill_busiest_leader(cluster, client, due_us)
            watch(journal, tasks, until_us=max(due_us.values()) + PATIENCE_S * SECOND_US)
            show_nodes(client)
            # Once every result is accepted, no repeat can come and go uncounted.
            is_settled = wait_for(lambda: sum(q.succeeded for q in client.queues()) == tasks)
            runs = read_runs(journal)
        except RaftschedError as error:
            raise click.ClickException(error.message) from None
        finally:
            on_stop_signals(signal.SIG_IGN)  # Nothing may cut the clean-up short.
    report(due_us, runs, kill, is_settled)


@contextmanager
def worker(cluster: LocalCluster, client: Client, log: Path) -> Iterator[None]:
    command = [sys.executable, "-m", "raftsched", "worker", "run", "examples.journal:app"]
    command += ["--endpoints", cluster.endpoints, "--tenant", DEFAULT_TENANT]
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=ROOT, stderr=output, start_new_session=True) as process,
    ):
        try:
            wait_for(lambda: client.workers() or process.poll() is not None)
            if not client.workers():
                raise click.ClickException(f"the worker did not start:\n{log.read_text()}")
            yield
        finally:
            process.kill()


def schedule(client: Client, journal: Path, tasks: int, seconds: int) -> dict[str, int]:
    """Return when each task is due. Partitions take turns, so a pause in any one of them shows."""
    partitions = client.cluster_status().partitions
    names = (f"task-{n}" for n in count())
    first_us, due_us = now_us() + FIRST_DUE_S * SECOND_US, {}
    for n in range(tasks):
        id = next(name for name in names if holds(partitions[n % len(partitions)], name))
        due_us[id] = first_us + n * seconds * SECOND_US // tasks
    client.submit_many(
        record.options(id=id, at=EPOCH + timedelta(microseconds=at_us)).new_task(str(journal))
        for id, at_us in due_us.items()
    )
    return due_us


def holds(partition: GroupStatus, task_id: str) -> bool:
    return partition.first_slot <= slot_of(DEFAULT_TENANT, task_id) <= partition.last_slot


def kill_busiest_leader(cluster: LocalCluster, client: Client, due_us: Mapping[str, int]) -> Kill:
    victim, status = cluster.busiest_leader(), client.cluster_status()
    at_us = now_us()
    victim.kill()
    [victim_id] = [node.id for node in status.nodes if node.address == victim.address]
    kill = Kill(at_us, [], [])
    for partition in status.partitions:
        ids = {id for id in due_us if holds(partition, id)}
        (kill.led if partition.leader_node_id == victim_id else kill.others).append(ids)
    step(f"kill -9 {victim.address}, which leads {len(kill.led)} of the partitions")
    return kill


def watch(journal: Path, tasks: int, until_us: int) -> None:
    """Show progress until then, or until every task has run."""
    done = 0
    while done < tasks and (left_us := until_us - now_us()) > 0:
        time.sleep(min(left_us / SECOND_US, 2))
        done = len({run.task_id for run in read_runs(journal)})
        click.echo(f"  {'#' * (40 * done // tasks):.<40} {done:>6,} have run")


def show_nodes(client: Client) -> None:
    status = client.cluster_status()
    for node in sorted(status.nodes, key=lambda node: node.address):
        state = f"leads {node.leaders} of {len(status.partitions)} partitions"
        click.echo(f"  {node.address}  {state if node.reachable else 'is down'}")


def report(due_us: Mapping[str, int], runs: Sequence[Run], kill: Kill, is_settled: bool) -> None:
    def longest_silence(partitions: list[set[str]]) -> str:
        silences_us = [longest_silence_us(runs, ids, kill.at_us) for ids in partitions]
        ended_us = [each for each in silences_us if each is not None]
        return milliseconds(max(ended_us)) if ended_us and ended_us == silences_us else "unknown"

    tally = Tally.of(due_us, runs)
    step("From the handlers' own records")
    for name in ("submitted", "completed", "lost", "early", "repeated"):
        click.echo(f"  {name:<13}{getattr(tally, name):>9,}")
    if tally.completed:
        median, p99, worst = (milliseconds(tally.lateness_at_us(f)) for f in (0.5, 0.99, 1))
        click.echo(f"  {'lateness':<13}{median:>9}  median; p99 {p99}, worst {worst}")
    click.echo(
        f"  {'failover gap':<13}{longest_silence(kill.led):>9}  the longest pause in a partition"
        f" that it led; in the others, {longest_silence(kill.others)}\n\n"
        "  A killed node's sockets close at once. One that goes silent takes 1-2 s more to notice."
    )
    broken = tally.broken_promises()
    if not is_settled:
        broken.append("the cluster did not accept a result for every task")
    if broken:
        raise click.ClickException("a promise broke:\n  " + "\n  ".join(broken))
    step("Every promise held: nothing was lost, and nothing ran early.")


def milliseconds(duration_us: int) -> str:
    return f"{duration_us / 1000:,.1f} ms"


def step(text: str) -> None:
    click.echo(f"\n{text}")


def wait_for(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + PATIENCE_S
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_met


def on_stop_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, handler)


def interrupt(*_: object) -> None:
    on_stop_signals(signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    main()
