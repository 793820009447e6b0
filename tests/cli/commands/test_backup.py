import hashlib
import json
import shutil
from pathlib import Path

import pytest

import raftsched
from raftsched.client.backup import files
from raftsched.local_cluster import LocalCluster


@pytest.fixture(scope="module")
def taken(endpoints, tmp_path_factory):
    directory = tmp_path_factory.mktemp("taken")
    with raftsched.Client(endpoints, tenant="backed-up") as client:
        client.submit_many(raftsched.NewTask("job", id=f"t{n}", delay=3600) for n in range(20))
        client.back_up(directory)
    return directory


@pytest.fixture
def backup(taken, tmp_path):
    return Path(shutil.copytree(taken, tmp_path / "a backup"))


def rewrite(backup, name, content):
    """Change a file, and its checksum with it."""
    sums, path = backup / "SHA256SUMS", backup / name
    old, new = (hashlib.sha256(each).hexdigest() for each in (path.read_bytes(), content))
    sums.write_text(sums.read_text().replace(f"{old}  {name}", f"{new}  {name}"))
    path.write_bytes(content)


def test_a_backup_is_private_and_verifies_with_no_cluster(raftctl, taken):
    assert raftctl.json("cluster verify-backup", taken)["partitions"] == 6
    assert {path.stat().st_mode & 0o777 for path in taken.iterdir()} == {0o600}


@pytest.mark.parametrize("name", ["manifest.json", "SHA256SUMS", "group-0.gz", "group-6.gz"])
@pytest.mark.parametrize("harm", ["flipped", "cut", "gone"])
def test_any_damage_is_named_before_a_cluster_is_touched(raftctl, backup, name, harm):
    content = bytearray((backup / name).read_bytes())
    content[10] ^= 1
    (backup / name).write_bytes(content if harm == "flipped" else content[:10])
    if harm == "gone":
        (backup / name).unlink()
    for command in ("verify-backup", "restore"):
        assert name in raftctl(f"cluster {command}", backup, code=1).stderr


def test_a_file_that_was_already_wrong_when_it_was_summed_is_found(raftctl, backup):
    rewrite(backup, "group-1.gz", b"")
    assert "must have 1 blocks" in raftctl("cluster verify-backup", backup, code=1).stderr
    rewrite(backup, "group-1.gz", (backup / "group-2.gz").read_bytes()[:-9])
    assert "group-1.gz is damaged" in raftctl("cluster verify-backup", backup, code=1).stderr


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (b'Z"', b'"'),
        (b'"take_time": "2', b'"take_time": "9'),
        (b'"first_slot": 0', b'"first_slot": 4294967296'),
        (b'"state_format": ', b'"state_format": -'),
        (b'"groups"', b'"more": ' + b"[" * 100_000),
    ],
    ids=["no zone", "year", "slot", "format", "nesting"],
)
def test_a_manifest_that_could_not_be_restored_is_refused_first(raftctl, backup, right, wrong):
    rewrite(backup, "manifest.json", (backup / "manifest.json").read_bytes().replace(right, wrong))
    assert "manifest.json is damaged" in raftctl("cluster verify-backup", backup, code=1).stderr


def test_checksums_that_an_editor_saved_and_stray_files_do_no_harm(raftctl, backup):
    sums = backup / "SHA256SUMS"
    sums.write_bytes(b"\xef\xbb\xbf" + sums.read_bytes().replace(b"\n", b"\r\n").rstrip())
    (backup / ".DS_Store").touch()
    raftctl("cluster verify-backup", backup)


def test_a_newer_format_is_refused_by_name(raftctl, backup):
    rewrite(backup, "manifest.json", json.dumps({"format": files.FORMAT + 1}).encode())
    assert "run a newer release" in raftctl("cluster verify-backup", backup, code=1).stderr


def test_a_directory_with_other_files_is_no_backup_and_gets_none(raftctl, client, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "holds no backup" in raftctl("cluster restore", tmp_path, code=2).stderr
    assert "is not empty" in raftctl("cluster backup", tmp_path, code=1).stderr
    assert "cannot use" in raftctl("cluster backup", tmp_path / "notes" / "x", code=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_an_interrupted_backup_leaves_no_files(client, tmp_path):
    def interrupt(blocks):
        if blocks == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.back_up(tmp_path, on_progress=interrupt)
    assert list(tmp_path.iterdir()) == []


def test_a_cluster_in_use_is_neither_restored_nor_recovered(raftctl, client, taken):
    assert "holds tasks, schedules" in raftctl("cluster restore", taken, code=1).stderr
    assert "nothing to recover" in raftctl("cluster recover --yes", code=1).stderr
    client.submit("job")


def test_a_backup_is_restored_once(raftctl, taken, tmp_path):
    with (
        LocalCluster(tmp_path, nodes=1) as cluster,
        raftsched.Client(cluster.endpoints, tenant="backed-up") as client,
    ):
        restore = "cluster restore", taken, "--endpoints", cluster.endpoints
        assert [raftctl.json(*restore)["restored"] for _ in range(2)] == [True, False]
        assert len(list(client.list(state="scheduled"))) == 20
