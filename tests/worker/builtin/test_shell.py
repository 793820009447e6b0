import json
import os
import pwd

import pytest

from raftsched import Outcome, State, limits
from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_FAILED_PERMANENTLY, OUTCOME_SUCCEEDED
from raftsched.worker.builtin import builtin_handlers
from raftsched.worker.execution.invoke import run_sync
from tests.worker.processes import is_gone, pid_in, worker_process
from tests.worker.scripted import leased, until

# Starts a child that ignores SIGTERM, and writes its pid to the file `child`.
STUBBORN = """sh -c 'trap "" TERM; echo $$ > pid; mv pid child; exec sleep 60' """


def run(**payload):
    [handler] = builtin_handlers(allow_shell=True)
    return run_sync(handler, leased("shell", "t-1", 77, json.dumps(payload).encode()))


def result_of(**payload):
    report = run(**payload)
    assert report.outcome == OUTCOME_SUCCEEDED, report.error
    return json.loads(report.result)


def test_parameters_reach_the_command_as_text(tmp_path):
    text = "$(touch made); `touch made` é"
    result = result_of(
        command='echo "$TEXT" $N; cat; pwd >&2',
        env={"TEXT": text, "N": 5},
        stdin=text,
        cwd=str(tmp_path),
        user=pwd.getpwuid(os.geteuid()).pw_name,
    )
    assert (result["stdout"], result["stderr"]) == (f"{text} 5\n{text}", f"{tmp_path}\n")
    assert not list(tmp_path.iterdir())


def test_the_environment_names_the_attempt_and_lacks_the_workers_token(monkeypatch):
    monkeypatch.setenv("RAFTSCHED_TOKEN", "secret")
    lines = result_of(command="env", env={"RAFTSCHED_TASK_ID": "other"})["stdout"].splitlines()
    assert {"RAFTSCHED_TASK_ID=t-1", "RAFTSCHED_FENCING_TOKEN=77"} <= set(lines)
    names = {line.partition("=")[0].removeprefix("RAFTSCHED_") for line in lines}
    assert {"ATTEMPT", "IDEMPOTENCY_KEY", "SCHEDULED_TIME"} <= names and "TOKEN" not in names


def test_a_command_gets_what_cron_gives_and_none_of_the_workers_secrets(monkeypatch):
    kept = {"PATH": os.environ["PATH"], "HOME": "/srv", "TZ": "Asia/Tokyo", "LC_TIME": "C"}
    monkeypatch.setattr(os, "environ", kept | {"DATABASE_URL": "secret", "LC_KEY": "secret"})
    lines = result_of(command="env")["stdout"].splitlines()
    given = dict(each.split("=", 1) for each in lines if not each.startswith("RAFTSCHED_"))
    account = pwd.getpwuid(os.geteuid()).pw_name
    for set_by_the_shell in "PWD", "OLDPWD", "SHLVL", "_":
        given.pop(set_by_the_shell, None)
    assert given == kept | {"LOGNAME": account, "USER": account, "SHELL": "/bin/sh"}


def test_pass_env_gives_a_command_the_variables_that_it_names(app, monkeypatch):
    monkeypatch.setenv("REGION", "north")
    monkeypatch.setenv("PASSWORD", "secret")
    with worker_process(app.settings, "--allow-shell", "--pass-env", "REGION", app=()):
        task = app.client.submit("shell", {"command": 'echo "$REGION,$PASSWORD"'})
        assert app.client.wait(task.id, timeout=60).result["stdout"] == "north,\n"


def test_only_a_schedules_run_has_a_tick():
    [handler] = builtin_handlers(allow_shell=True)
    task = leased("shell", payload=b'{"command": "echo ${RAFTSCHED_TICK-none}"}')
    assert json.loads(run_sync(handler, task).result)["stdout"] == "none\n"
    task.tick.FromSeconds(86_400)
    assert json.loads(run_sync(handler, task).result)["stdout"] == "1970-01-02T00:00:00Z\n"


def test_a_command_that_alone_is_terminated_has_failed():
    report = run(command="kill $$")
    assert report.outcome == OUTCOME_FAILED and "killed by signal 15" in report.error


def test_long_output_loses_its_middle_and_unread_input_blocks_nothing():
    flood = "head -c 3000000 /dev/zero"
    result = result_of(command=f"echo first; {flood}; {flood} >&2; echo last", stdin="x" * 200_000)
    assert result["truncated"] and len(result["stdout"]) < limits.MAX_CAPTURED_BYTES + 50
    assert result["stdout"].startswith("first") and result["stdout"].endswith("last\n")


def test_a_failed_command_is_retried_and_shows_its_output():
    report = run(command="echo full >&2; exit 3")
    assert report.outcome == OUTCOME_FAILED
    assert report.error == "the command failed: exit code 3\n\nstderr:\nfull"
    assert "could not start" in run(command="true", cwd="/no/such/directory").error


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"user": "no-such-account"}, "not this worker's account"),
        ({"user": "daemon"}, "not this worker's account"),
        ({"directory": "/"}, "unknown field `directory`"),
        ({"env": {"A=B": "1"}}, "a name in `env`"),
        ({"env": {"A": "\0"}}, "NUL"),
    ],
)
def test_a_refused_command_never_starts(tmp_path, fields, reason):
    report = run(command="touch ran", cwd=str(tmp_path), **fields)
    assert report.outcome == OUTCOME_FAILED_PERMANENTLY and reason in report.error
    assert not (tmp_path / "ran").exists()


def test_a_timeout_kills_the_whole_group(app, tmp_path):
    with worker_process(app.settings, "--allow-shell", app=()):
        payload = {"command": f"{STUBBORN} & wait", "cwd": str(tmp_path)}
        task = app.client.submit("shell", payload, timeout=2, cancel_grace=0.1, max_attempts=1)
        child = pid_in(tmp_path / "child")
        assert app.client.wait(task.id, timeout=30).state is State.FAILED
        until(lambda: is_gone(child))
    assert [each.outcome for each in app.client.get(task.id).attempts] == [Outcome.TIMED_OUT]


def test_a_cancel_warns_the_command_and_kills_what_it_leaves(app, tmp_path):
    command = f"trap 'touch warned; exit' TERM; {STUBBORN} >/dev/null 2>&1 & wait"
    with worker_process(app.settings, "--allow-shell", app=()):
        task = app.client.submit("shell", {"command": command, "cwd": str(tmp_path)})
        child = pid_in(tmp_path / "child")
        app.client.cancel(task.id)
        until(lambda: is_gone(child))
    assert (tmp_path / "warned").exists()


@pytest.mark.parametrize("flags", [[], ["--processes", "1"]], ids=["alone", "supervised"])
def test_the_group_dies_with_the_worker(app, tmp_path, flags):
    with worker_process(app.settings, "--allow-shell", *flags, app=()) as process:
        app.client.submit("shell", {"command": f"{STUBBORN} & wait", "cwd": str(tmp_path)})
        child = pid_in(tmp_path / "child")
        process.kill()
        until(lambda: is_gone(child))


@pytest.mark.parametrize(
    ("flags", "served"),
    [([], set()), (["--allow-shell"], {"shell"}), (["--allow-http", "127.0.0.1"], {"http"})],
)
def test_a_built_in_type_is_served_only_with_its_flag(app, flags, served):
    with worker_process(app.settings, *flags):
        until(app.client.workers)
        assert {"shell", "http", "pid"} & set(app.client.workers()[0].types) == served | {"pid"}
