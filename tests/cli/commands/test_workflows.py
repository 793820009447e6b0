import pytest

import raftsched
from raftsched.cli.commands.workflow.drawing import draw

MANIFEST = """\
workflows:
  - name: billing
    steps:
      - {name: extract, type: job}
      - {name: charge, type: job, depends_on: [extract], shards: 3, max_attempts: 1}
      - {name: refund, type: job, depends_on: charge, rule: any_failed}
schedules:
  - {name: monthly, cron: "@monthly", workflow: billing, params: {decline: "no"}}
"""


@pytest.fixture
def worker(client):
    app = raftsched.App()

    @app.task
    def job(decline):
        context = raftsched.context()
        if decline == "yes" and (context.shard_index, context.attempt) == (1, 1):
            raise raftsched.PermanentError("declined")

    with raftsched.Worker(app):
        yield


def test_a_file_registers_a_workflow_and_its_schedule_once(raftctl, client):
    def effects(text, *flags):
        changes = raftctl.json("apply -f - --set own", *flags, stdin=text)
        return [(change["kind"], change["effect"]) for change in changes]

    assert effects(MANIFEST) == [("workflow", "created"), ("schedule", "created")]
    assert effects(MANIFEST) == [("workflow", "unchanged"), ("schedule", "unchanged")]
    edited = MANIFEST.replace("shards: 3", "shards: 4")
    diff = raftctl("apply -f - --set own --dry-run", stdin=edited).stdout
    assert diff.splitlines()[1:3] == ["    - charge.shards: 3", "    + charge.shards: 4"]
    assert "workflow billing" in raftctl("schedule list").stdout
    assert "3 shards" in raftctl("workflow describe billing").stdout
    assert effects("workflows: []", "--prune") == [("workflow", "deleted")]
    assert raftctl.json("workflow list") == []


def test_a_cycle_in_a_file_is_refused_with_its_line_and_path(raftctl, client):
    cycle = MANIFEST.replace("extract, type: job", "extract, depends_on: [refund]")
    refused = raftctl("apply -f -", stdin=cycle, code=2).stderr
    assert "line 4: step 'extract' is in a cycle: extract -> charge -> refund -> extract" in refused
    assert raftctl.json("schedule list") == []


def test_a_failed_run_is_drawn_and_retried(raftctl, client, worker):
    run = "workflow run billing -f - --id r --param decline=yes --wait"
    drawn = raftctl(run, stdin=MANIFEST, code=1).stdout.splitlines()[-3:]
    assert [line.split()[:2] for line in drawn] == [
        ["○", "extract"],
        ["●", "charge"],
        ["●", "refund"],
    ]
    assert "FAILED" in drawn[1]
    assert "force" in raftctl("workflow retry r", code=1).stderr
    raftctl("workflow retry r --force")
    raftctl("task wait r")
    steps = raftctl.json("workflow describe r")["steps"]
    assert [step["state"] for step in steps] == ["SUCCEEDED"] * 3


def test_tasks_take_dependencies_and_modes_from_flags_and_files(raftctl, client, worker):
    job = """task submit job --payload '{"decline": "no"}'"""
    raftctl(f"{job} --id a --shards 2")
    raftctl(f"{job} -f -", stdin="id,depends_on,broadcast\nb,a,yes\nc,a b,\n")
    assert raftctl.json(f"{job} --depends-on c --wait")["depends_on"] == ["c"]
    assert [task["id"] for task in raftctl.json("task list --parent a")] == ["a~0000", "a~0001"]
    assert "1 of 1 succeeded" in raftctl("task describe b").stdout


def test_lines_run_from_each_step_to_those_that_depend_on_it():
    graph = {"a": [], "b": ["a"], "c": ["a"], "d": ["b", "c"]}
    assert draw(graph) == ["○", "├─●", "● │", "●─╯"]
