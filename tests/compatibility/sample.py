"""A small cluster with every kind of record. `python -m tests.compatibility.sample` stores one.

Run that once for each new format. What the tenant `shop` holds never changes by itself; the tenant
`busy` is caught in the middle of its work.
"""

import json
import os
import shlex
import sqlite3
import tarfile
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import grpc
from click.testing import CliRunner

import raftsched
from raftsched import Step, outbox
from raftsched.cli import main
from raftsched.local_cluster import LocalNode, free_port
from raftsched.storage.interface import FORMAT_VERSION
from raftsched.v1.worker_service_pb2 import LeaseTasksRequest
from raftsched.v1.worker_service_pb2_grpc import WorkerServiceStub
from tests.compatibility.surface import RELEASED
from tests.processes.rig import until

WRITTEN = datetime(2025, 1, 1, 12, tzinfo=UTC)
FAR = datetime(2200, 1, 1, tzinfo=UTC)
CENTURY = timedelta(days=36_500)
QUESTIONS = [
    "task list --with-payloads",
    "task list --label team=ops",
    "task get keyed~~running",
    "task logs done",
    "task journal suspended",
    "dlq list",
    "dlq summary",
    "schedule list",
    "schedule describe yearly",
    "schedule describe payroll",
    "schedule runs finished",
    "workflow list",
    "workflow describe billing",
    "workflow describe run",
    "workflow describe tolerant",
    "queue list",
    "queue describe limited",
    "type describe job",
    "tenant describe shop",
    "tenant usage --from 2025-01-01 --to 2025-01-01",
    "token list",
    "alert webhook list",
]


def ask(address, question):
    line = f"{question} --endpoints {address} --tenant shop --config {os.devnull} -o json"
    result = CliRunner().invoke(main, [*shlex.split(line), "--call-timeout", "1m"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def worker_of(address, tenant):
    app = raftsched.App(address, tenant=tenant)

    @app.task
    def job(fails=False):
        print("working")
        if fails:
            raise raftsched.PermanentError("declined")
        return raftsched.context().shard_index

    return raftsched.Worker(app, name="worker")


@contextmanager
def node_on(directory, module="raftsched"):
    node = LocalNode(directory, port := free_port(), [f"127.0.0.1:{port + 1}"])
    node.command[2] = module
    node.command += ["--zone", "zone"]
    node.start()
    try:
        node.wait_until_serving()
        yield node
    finally:
        node.stop()


def fill_settings(client):
    client.set_tenant("shop", weight=2, max_pending=1000, submit_rate="1000/s")
    client.set_type("job", weight=3)
    client.set_queue("default", retention=CENTURY, timeout=0, ordered=True)
    client.set_queue("limited", max_running=5, key_max_running=1, timeout=0, retention=CENTURY)
    client.create_token("reader", "viewer", tenants="shop")
    client.put_webhook("pager", "http://127.0.0.1:1/hook", secret="sesame")
    client.put_webhook("duty", "http://127.0.0.1:1/hook", format="pagerduty", routing_key="k" * 32)


def fill_tasks(client, address):
    client.submit("job", b"\xff", id="later", at=FAR, expires=FAR.replace(year=2201))
    client.submit("job", id="paused", at=FAR, labels={"team": "ops"}, priority="low")
    client.pause("paused")
    client.submit("job", {"text": "x" * 5000}, id="large", at=FAR, headers={"request-id": "r7"})
    client.submit("job", id="debounced", replace=True, at=FAR, max_delay=CENTURY)
    client.submit("job", id="waiting", depends_on=["later", "paused"])
    client.submit("job", id="cancelled", at=FAR)
    client.cancel("cancelled")
    client.submit("unserved", id="queued", traceparent=f"00-{'a' * 32}-{'b' * 16}-01")
    for id in "running", "next":
        client.submit("job", id=id, key="keyed", queue="limited")
    holder = {"tenant": "shop", "queues": ["limited"], "lease_duration": {"seconds": 86_400}}
    with grpc.insecure_channel(address) as channel:
        WorkerServiceStub(channel).LeaseTasks(LeaseTasksRequest(worker=holder | {"name": "holder"}))
    steps = [Step("charge", "job", shards=2), Step("report", "job", depends_on="charge")]
    client.put_workflow("billing", steps)
    optional = [Step("extra", "job", {"fails": True}, failure="allowed")]
    with worker_of(address, "shop"):
        client.wait(client.submit("job", id="done").id)
        client.wait(client.submit("job", {"fails": True}, id="dead").id)
        client.wait(client.submit("job", {"fails": True}, id="head", key="held").id)
        client.submit("job", id="behind", key="held")
        client.wait(client.run_workflow("billing", id="run", retention=CENTURY).id)
        client.wait(client.run_workflow("try", steps=optional, id="tolerant", retention=CENTURY).id)


def fill_from_an_app(client, address, database):
    app = raftsched.App(address, tenant="shop", name="store")

    @app.schedule("declared", cron="H H * * *", start=FAR)
    @app.task
    def decline() -> None:
        raise raftsched.PermanentError("declined")

    @app.task
    def fulfil() -> None:
        ctx = raftsched.context()
        ctx.step("charge", str, 7)
        ctx.sleep(0.01)
        ctx.receive("first", int)
        with suppress(raftsched.TaskError):
            ctx.join([ctx.start(decline.options(id="child").new_task())])
        ctx.receive("never", int, timeout=CENTURY)

    with closing(sqlite3.connect(database)) as connection, connection:
        outbox.create_table(connection)
        fulfil.options(id="suspended").submit_in(connection)
    outbox.Relay(f"sqlite:///{database}", client).run_once()
    client.signal("suspended", "first", 1)
    client.signal("suspended", "unread", 2)
    with raftsched.Worker(app, name="worker"):
        until(lambda: "never" in [entry.name for entry in client.journal("suspended")])
        until(lambda: client.get("suspended").state is not raftsched.State.RUNNING)
        until(lambda: "declared" in [each.name for each in client.schedules()])


def fill_schedules(client):
    client.put_schedule("yearly", "job", cron="0 9 1 1 *", tz="Europe/Paris", start=FAR)
    client.put_schedule(
        "payroll", "job", rrule="FREQ=MONTHLY;BYMONTHDAY=-1", roll="back", start=FAR
    )
    end = client.get_schedule("yearly").create_time + timedelta(seconds=4)
    client.put_schedule("finished", "unserved", every=1, end=end, jitter=0, retention=CENTURY)
    until(lambda: client.get_schedule("finished").state is raftsched.ScheduleState.FINISHED)


def leave_half_done(client):
    client.submit("job", id="wide", shards=300)
    client.submit("job", id="everywhere", broadcast=True)
    for number in range(4):
        client.submit("job", id=f"after{number}", depends_on=["wide"])
    until(lambda: client.get("wide").state is raftsched.State.RUNNING)


def write(directory):
    os.environ["CLOCK_BEHIND_US"] = str(round((time.time() - WRITTEN.timestamp()) * 1e6))
    module = "tests.compatibility.sample_node"
    with node_on(directory / "empty", module) as node, raftsched.Client(node.address) as client:
        client.init_cluster(partitions=2)
        client.back_up(directory / "empty-backup")
    with node_on(directory / "data", module) as node:
        with raftsched.Client(node.address, tenant="shop") as client:
            client.restore(directory / "empty-backup")  # which leaves records of its own
            fill_settings(client)
            fill_tasks(client, node.address)
            fill_schedules(client)
            fill_from_an_app(client, node.address, directory / "shop.db")
            client.split_partition(1)
            until(lambda: len(client.cluster_status().partitions) == 3)
            until(lambda: {"dead_letters", "late"} <= {alert.kind for alert in client.alerts()})
        answers = {question: ask(node.address, question) for question in QUESTIONS}
    for hook in answers["alert webhook list"]:
        del hook["undelivered"], hook["error"]
    (directory / "answers.json").write_text(json.dumps(answers, indent=1))
    os.environ["LEAVE_PENDING_WORK"] = "1"
    with node_on(directory / "data", module) as node:
        with raftsched.Client(node.address, tenant="busy") as client:
            leave_half_done(client)
            client.back_up(directory / "backup")
        node.kill()  # so that the next start has log entries to apply


def anonymous(member):
    """RocksDB's own logs are left out: they name this machine's paths."""
    is_log = Path(member.name).name.startswith("LOG")
    return None if is_log else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("socket.gethostname", return_value="host"),
        mock.patch("getpass.getuser", return_value="user"),
        mock.patch("traceback.TracebackException.format", return_value=[]),
    ):
        write(Path(scratch))
        with tarfile.open(RELEASED / f"format-{FORMAT_VERSION}.tar.xz", "x:xz") as archive:
            for name in "data", "backup", "answers.json":
                archive.add(Path(scratch, name), name, filter=anonymous)
