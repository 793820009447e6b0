import json

from tests.docs.runbook import Runbook
from tests.processes.rig import until


def test_the_page_can_be_followed_from_top_to_bottom(tmp_path):
    def ask(command):
        book.type(f"raftctl {command} -o json >answer.json")
        return json.loads((tmp_path / "answer.json").read_text())

    def states():
        return {task["id"]: task["state"] for task in ask("task list")}

    def is_whole():
        status = ask("cluster status")
        groups = [status["catalog"], *status["partitions"]]
        roles = [sorted(replica["role"] for replica in group["replicas"]) for group in groups]
        # The third node has the two partitions split into three, so that it can lead one.
        return not status["alarms"] and roles == [["follower", "follower", "leader"]] * 4

    with Runbook(tmp_path, "recovery.md") as book:
        book.run("Backup and recovery")
        assert "Verified monday" in book.run("Back up")
        book.type("(cd monday && sha256sum -c SHA256SUMS)")
        printed = book.run("Change many tasks")
        for line in ("Would cancel 1 task.\n  mistake", "Cancelled 1 task.", "Retried 1 task."):
            assert line in printed
        printed = book.run("Recover from a lost majority")
        assert "partition 2: 1 of 3 replicas left" in printed and "may be lost" in printed
        until(is_whole)
        assert states()["reminder"] == "SCHEDULED"
        book.run("Restore")
        assert states() == {"mistake": "SCHEDULED", "reminder": "SCHEDULED"}
