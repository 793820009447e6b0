import os
import re
import signal

from raftsched.ids import new_id
from tests.processes.rig import contents, descendants, is_gone, python, until


def test_the_reminder_is_sent(endpoints):
    settings = {"RAFTSCHED_ENDPOINTS": endpoints, "RAFTSCHED_TENANT": new_id()}
    with python("examples/reminders.py", **settings) as process:
        assert process.communicate(timeout=60) == ("reminded user 7\n", "")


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
