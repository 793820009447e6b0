"""What each released format stored still opens, whole."""

import json
import re
import tarfile

import msgspec
import pytest

import raftsched
from jepsen.simulator.audit import audit
from raftsched.client.backup.files import read_blocks
from raftsched.storage import keys
from raftsched.storage.interface import FORMAT_VERSION, KNOWN_FORMATS
from tests.compatibility import log_sample
from tests.compatibility.sample import ask, node_on, worker_of
from tests.compatibility.surface import RELEASED
from tests.processes.rig import until


def unpacked(version, directory):
    with tarfile.open(RELEASED / f"format-{version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def stored_in(backup, group):
    blocks = (msgspec.msgpack.decode(block.data) for block in read_blocks(backup, group))
    return dict(pair for block in blocks for pair in block)


def answers_in(sample, version):
    answers = json.loads((sample / "answers.json").read_text())
    if version == 1:
        # Release 0.1.0 showed a shard's parent's idempotency key in place of its payload.
        for task in answers["task list --with-payloads"]:
            if task["id"].startswith("run~charge~"):
                del task["payload_base64"]
                task["payload"] = {}
    return answers


def cut_to(answer, old):
    """Without the keys that later releases have added."""
    if isinstance(answer, dict) and isinstance(old, dict):
        return {key: cut_to(answer[key], old[key]) for key in old if key in answer}
    if isinstance(answer, list) and isinstance(old, list) and len(answer) == len(old):
        return list(map(cut_to, answer, old))
    return answer


@pytest.mark.parametrize("source", ["data", "backup"])
@pytest.mark.parametrize("version", KNOWN_FORMATS)
def test_it_gives_the_same_answers_and_finishes_its_work(version, source, tmp_path):
    sample = unpacked(version, tmp_path)
    with (
        node_on(sample / ("data" if source == "data" else "new")) as node,
        raftsched.Client(node.address, tenant="busy", timeout=60) as client,
    ):
        if source == "backup":
            client.restore(sample / "backup", keep_tokens=True)
        for question, old in answers_in(sample, version).items():
            assert cut_to(ask(node.address, question), old) == old, question
        until(lambda: client.cluster_status().format_version == FORMAT_VERSION)
        stored_ids = {task.id for task in client.list()}
        assert stored_ids and stored_ids <= {task.id for task in client.list(sort="newest")}
        grouped = sum(group.count for group in client.dead_letter_summary())
        assert grouped == len(list(client.dead_letters()))
        with worker_of(node.address, "busy"):
            assert client.wait("wide", timeout=60).result == list(range(300))
            assert client.wait("everywhere", timeout=60).result == [0]
            assert [client.wait(f"after{n}", timeout=60).result for n in range(4)] == [0] * 4
        assert "PutWebhook" in " ".join(entry.call for entry in client.audit_entries())
        assert client.cluster_status().alarms == []
        again = client.back_up(sample / "again")
    for group in range(1, again.partitions + 1):
        assert list(audit(stored_in(sample / "again", group))) == []


def test_the_sample_of_this_format_has_every_kind_of_key(tmp_path):
    backup = unpacked(FORMAT_VERSION, tmp_path) / "backup"
    of_partitions, of_catalog = keys.__doc__.split("The catalog's store")
    # The last are about a replica or its cluster, so they are in the data directory alone.
    for groups, layout, not_backed_up in ([1, 2, 3], of_partitions, "m!"), ([0], of_catalog, "go"):
        held = {chr(key[0]) for group in groups for key in stored_in(backup, group)}
        assert (
            set(re.findall(r"^    (\S)[ ,]", layout, re.MULTILINE)) - set(not_backed_up) - held
            == set()
        )


@pytest.mark.parametrize("version", KNOWN_FORMATS)
def test_its_entries_lead_to_the_same_bytes_as_in_its_release(version):
    logs = log_sample.read(version)
    assert logs
    for log in logs:
        for (entry, _, checksum), released in zip(
            log_sample.replay(log), log.checksums, strict=True
        ):
            assert checksum == released, log_sample.commands_in(entry)
