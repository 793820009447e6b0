import os
import re
import signal

import pytest

from raftsched.ids import new_id
from tests.processes.rig import contents, descendants, is_gone, python, until


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("reminders", "reminded room 7\nCANCELLED\n"),
        ("payments", "20 attempts\n10 charges of 5000 cents\n"),
        ("outbox", "2 tasks, 0 of them made twice\nconfirmed lamp\nconfirmed desk\n"),
    ],
)
def test_an_example_does_what_it_says_each_time(endpoints, name, printed):
    settings = {"RAFTSCHED_ENDPOINTS": endpoints, "RAFTSCHED_TENANT": new_id()}
    for _ in range(2):
        with python(f"examples/{name}.py", **settings) as process:
            output, errors = process.communicate(timeout=60)
        assert output == printed, errors


def run_demo(tmp_path, *flags, ctrl_c=False):
    """Return its exit code and last output, having checked that it left nothing behind."""
    with python("-m", "examples.demo", *flags, TMPDIR=str(tmp_path)) as demo:
        assert any(line.startswith("Scheduling") for line in demo.stdout), demo.stderr.read()
        started = descendants(demo)
        assert len(started) >= 4
        assert contents(tmp_path)
        if ctrl_c:
            os.killpg(demo.pid, signal.SIGINT)
        output = demo.stdout.read() + demo.stderr.read()
        demo.wait(60)
    until(lambda: all(map(is_gone, started)))
    assert not contents(tmp_path)
    return demo.returncode, output


def test_the_demo_keeps_its_promises_and_cleans_up(tmp_path):
    code, output = run_demo(tmp_path, "--tasks", 300, "--seconds", 2)
    assert code == 0, output
    assert re.search(r"completed +300\n +lost +0\n +early +0\n", output)
    assert re.search(r"failover gap +[\d,.]+ ms", output)


def test_the_demo_cleans_up_on_ctrl_c(tmp_path):
    code, output = run_demo(tmp_path, ctrl_c=True)
    assert (code, output.strip()) == (1, "Aborted!")


def test_the_billing_run_goes_on_from_its_failed_shard_and_charges_everyone_once(endpoints):
    settings = {"RAFTSCHED_ENDPOINTS": endpoints, "RAFTSCHED_TENANT": new_id()}
    with python("examples/billing.py", **settings) as process:
        state, declined, *rest = process.communicate(timeout=60)[0].splitlines()
    assert state == "FAILED"
    assert declined.endswith("the card of customer 42 was declined")
    assert rest == ["2030-01: 505000 cents in 16 shards", "100 charges of 505000 cents"]
