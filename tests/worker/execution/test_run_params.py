import json

import pytest

import raftsched
from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_SUCCEEDED
from raftsched.worker.builtin import builtin_handlers
from raftsched.worker.execution.invoke import run_sync
from tests.worker.scripted import leased

app = raftsched.App()


@app.task
def purge(dry_run: bool = False, count: int = 1, min_size: int = 0):
    return [dry_run, count]


@app.task
def tally(counts: str = ""):
    return counts


def run_step(handler, params, **payload):
    task = leased(handler.name, payload=json.dumps(payload).encode())
    task.run.params = json.dumps(params).encode()
    return run_sync(handler, task)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("dryrun", "dry_run"), ("dry-run", "dry_run"), ("DRY_RUN", "dry_run"), ("cuont", "count")],
)
def test_a_misspelt_parameter_fails_the_step_that_would_have_used_its_default(typed, meant):
    report = run_step(purge.handler, {typed: "1"})
    assert report.outcome == OUTCOME_FAILED
    assert f"parameter {typed!r}" in report.error and f"did you mean {meant!r}" in report.error


@pytest.mark.parametrize(
    ("params", "payload", "result"),
    [
        ({"region": "north", "max_size": "9"}, {}, [False, 1]),
        ({"counts": "for tally"}, {}, [False, 1]),
        ({"dryrun": "x", "dry_run": "true"}, {}, [True, 1]),
        ({"cuont": "x"}, {"count": 2}, [False, 2]),
    ],
)
def test_a_parameter_that_may_be_meant_for_others_is_left_alone(params, payload, result):
    assert json.loads(run_step(purge.handler, params, **payload).result) == result


def test_a_built_in_step_takes_only_the_parameters_that_are_its_fields():
    shell, http = builtin_handlers(allow_shell=True, http_hosts=["127.0.0.1"])
    report = run_step(shell, {"month": "May", "stdin": "text"}, command="cat")
    assert report.outcome == OUTCOME_SUCCEEDED, report.error
    assert json.loads(report.result)["stdout"] == "text"
    assert (http.takes("url"), http.takes("month")) == (True, False)
