"""`raftctl cert`, and the refusal to serve beyond loopback without it."""

from datetime import UTC, datetime, timedelta

import pytest

from raftsched import server
from raftsched.certificates.bundle import Bundle
from raftsched.client.settings import Settings
from raftsched.client.transport.channels import require_no_exposure
from raftsched.errors import InvalidArgument


@pytest.fixture
def made(raftctl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raftctl("cert ca ca --lifetime 100d")
    raftctl("cert node n1 --ca ca --host 'Node1.Example., 10.0.0.1' --host [::1] --host *.svc")
    return tmp_path


@pytest.fixture
def served(monkeypatch):
    """The settings that `serve` would have run with. Nothing is bound or dialled."""
    configs = []
    monkeypatch.setattr(server, "run", configs.append)
    return configs


def test_a_nodes_directory_has_its_hosts_and_a_private_key(raftctl, made):
    shown = raftctl.json("cert show n1")
    assert shown["kind"] == "node"
    assert shown["hosts"] == ["node1.example", "10.0.0.1", "::1", "*.svc"]
    assert shown["expire_time"] == raftctl.json("cert show ca")["expire_time"]
    modes = {str(path.relative_to(made)): path.stat().st_mode & 0o777 for path in made.glob("*/*")}
    assert modes == {
        **dict.fromkeys(["ca/ca.key", "n1/tls.key"], 0o600),
        **dict.fromkeys(["ca/ca.crt", "n1/ca.crt", "n1/tls.crt"], 0o644),
    }


def test_renewing_keeps_the_hosts_and_changes_the_key(raftctl, made):
    before, old = raftctl.json("cert show n1"), Bundle.read(made / "n1")
    after = raftctl.json("cert renew n1 --ca ca --lifetime 2d")
    left = datetime.fromisoformat(after.pop("expire_time")) - datetime.now(UTC)
    assert timedelta(days=1) < left <= timedelta(days=2)
    assert after.items() <= before.items()
    assert Bundle.read(made / "n1").key.public_key() != old.key.public_key()


def test_renewing_neither_drops_an_authority_nor_brings_one_back(raftctl, made):
    raftctl("cert ca next")
    old, new = ((made / name / "ca.crt").read_text() for name in ("ca", "next"))
    assert "also trusts" in raftctl("cert renew n1 --ca next").stderr
    raftctl("cert renew n1 --ca next")
    assert (made / "n1/ca.crt").read_text() == old + new
    (made / "next/ca.crt").write_text(old + new)
    (made / "n1/ca.crt").write_text(new)
    raftctl("cert renew n1 --ca next")
    assert (made / "n1/ca.crt").read_text() == new


def test_a_new_authority_does_not_overwrite_a_clients_file(raftctl, made):
    (made / "ca/ca.key").unlink()
    assert "ca.crt exists" in raftctl("cert ca ca", code=1).stderr


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("cert ca ca", 1, "ca.key exists"),
        ("cert node ca --ca ca --host a", 1, "ca.key exists"),
        ("cert node n1 --ca ca --host a", 1, "cert renew"),
        ("cert node n2 --ca n1 --host a", 2, "cannot read n1/ca.key"),
        ("cert node n2 --ca ca --host a:7400", 2, "without a port"),
        ("cert node n2 --ca ca --host 10.0.0.256", 2, "IP address"),
        ("cert node n2 --ca ca --host a --lifetime 9999999d", 2, "100 years"),
        ("cert operator op --ca ca --name ''", 2, "name must be"),
        ("cert show n1/tls.key", 2, "PEM text"),
        ("cluster status --tls-ca missing.crt", 2, "cannot read"),
        ("cluster status --operator-cert ca", 2, "tls.crt"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(raftctl, made, line, code, cause):
    before = {path: path.read_bytes() for path in made.glob("*/*")}
    assert cause in raftctl(line, code=code).stderr
    assert {path: path.read_bytes() for path in made.glob("*/*")} == before


@pytest.mark.parametrize(
    "flags",
    [
        "--listen 0.0.0.0:7400",
        "--listen [::]:7400",
        "--listen node1.example:7400",
        "--listen 127.0.0.1:7400 --peer-listen 192.0.2.1:7401",
    ],
)
def test_beyond_loopback_a_node_needs_tls_or_insecure(raftctl, served, flags, tmp_path):
    serve = f"serve --data-dir {tmp_path} {flags}"
    assert "--tls-dir" in raftctl(serve, code=2).stderr
    (config := tmp_path / "node.yaml").write_text("insecure: false")
    raftctl(serve, "--config", config, code=2)
    raftctl(serve, "--insecure", "--tls-dir", "n1", code=2)
    assert served == []
    config.write_text("insecure: true")
    for more in (["--insecure"], ["--config", config], ["--tls-dir", "n1"]):
        raftctl(serve, *more)
    assert [each.insecure for each in served] == [True, True, False]


@pytest.mark.parametrize("host", ["", "localhost", "127.0.0.2", "[::1]"])
def test_on_loopback_a_node_needs_nothing(raftctl, served, host, tmp_path):
    raftctl(f"serve --data-dir {tmp_path} --listen {host}:7400")
    assert len(served) == 1


def test_a_token_never_leaves_the_machine_unencrypted():
    require_no_exposure("localhost:7400", Settings(token="secret"))
    require_no_exposure("node1.example:7400", Settings())
    with pytest.raises(InvalidArgument, match="unencrypted"):
        require_no_exposure("node1.example:7400", Settings(token="secret"))
