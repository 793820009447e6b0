"""The Django example and the probes beside this file, each through a real `manage.py`."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

import raftsched
from raftsched.ids import new_id
from tests.outbox.conftest import postgres  # noqa: F401
from tests.processes.rig import ROOT, until

MANAGE = [sys.executable, str(ROOT / "examples/django_shop/manage.py")]
ENQUEUE_ORDERS = """
import json
from django.db import transaction
from probes.tasks import add_order, add_order_async
with transaction.atomic():
    results = [each.enqueue("a@example.com") for each in [add_order, add_order_async] * 10]
print(json.dumps([each.id for each in results]))
"""


class Project:
    def __init__(self, directory, endpoints):
        self.directory, tenant = directory, f"django-{new_id()}"
        self.client = raftsched.Client(endpoints, tenant=tenant)
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(Path(__file__).parent)]),
            "RAFTSCHED_ENDPOINTS": endpoints,
            "RAFTSCHED_TENANT": tenant,
        }

    def use_probes(self, server=None):
        self.variables["DJANGO_SETTINGS_MODULE"] = "probe_settings"
        if server:
            self.url = server.new_database()
            self.variables["POSTGRES_PORT"] = str(server.port)
            self.variables["SHOP_DATABASE"] = self.url.rpartition("/")[2]

    def manage(self, *arguments, code=0):
        done = subprocess.run(
            [*MANAGE, *arguments],
            cwd=self.directory,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    def shell(self, program):
        return json.loads(self.manage("shell", "--no-imports", "--command", program))

    @contextmanager
    def worker(self, *arguments):
        command = [*MANAGE, "raftsched_worker", *arguments]
        with subprocess.Popen(command, cwd=self.directory, env=self.variables) as process:
            try:
                yield
            finally:
                process.terminate()
        assert process.returncode == 0

    def finished(self, task_ids):
        until(lambda: len(self.client.states(task_ids)) == len(task_ids))
        return [self.client.wait(each, timeout=60) for each in task_ids]


@pytest.fixture
def project(tmp_path, endpoints):
    project = Project(tmp_path, endpoints)
    with project.client:
        yield project


@pytest.fixture
def server(postgres):  # noqa: F811
    return postgres


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_djangos_runner_passes_the_cases(project, database, request):
    project.use_probes(request.getfixturevalue("server") if database == "postgres" else None)
    assert "Ran 27 tests" in project.manage("test", "shop", "probes.cases")


def test_the_example_runs_as_its_guide_says(project):
    project.manage("migrate")
    with project.worker():
        assert project.manage("order", "ada@example.com") == "receipt sent to ada@example.com\n"
        assert until(lambda: [each.name for each in project.client.schedules()]) == ["count_orders"]


def test_a_bad_flag_is_named(project):
    assert "--drain-timeout" in project.manage("raftsched_worker", "--drain-timeout=soon", code=2)


def test_a_restart_of_the_database_costs_no_attempt_of_a_later_task(project, server):
    project.use_probes(server)
    project.manage("migrate")
    with project.worker():
        before = project.finished(project.shell(ENQUEUE_ORDERS))
        server.crash()
        server.start()
        after = project.finished(project.shell(ENQUEUE_ORDERS))
    assert {(task.state, len(task.attempts)) for task in before + after} == {("SUCCEEDED", 1)}
    with psycopg.connect(project.url) as connection:
        assert connection.execute("SELECT count(*) FROM shop_order").fetchone() == (40,)


def test_child_processes_set_django_up_and_a_drain_hands_tasks_back(project):
    project.use_probes()
    project.manage("migrate")
    started = project.directory / "started"
    with project.worker("--processes=1", "--drain-timeout=0s"):
        isolated = project.client.submit("count_in_isolation")
        assert project.client.wait(isolated.id, timeout=60).result == 0
        payload = {"args": [str(started)]}
        long = project.client.submit("probes.tasks.outlast_a_drain", payload, queue="mail")
        until(started.exists)
    assert project.client.get(long.id).state == "QUEUED"
