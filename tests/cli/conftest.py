import json
import shlex

import pytest
from click.testing import CliRunner

import raftsched
from raftsched.cli import main
from raftsched.ids import new_id
from tests.client.scripted import dead_endpoint


@pytest.fixture
def raftctl(monkeypatch, tmp_path):
    """Runs a command line and checks its exit code. It reaches no cluster unless told of one."""

    def run(line, *more, code=0, stdin=None):
        arguments = [*shlex.split(line), *map(str, more)]
        result = CliRunner().invoke(main, arguments, stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    run.json = lambda *line, **traits: json.loads(run(*line, "-o", "json", **traits).stdout)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for name in ("TENANT", "TOKEN", "CONFIG"):
        monkeypatch.delenv(f"RAFTSCHED_{name}", raising=False)
    with dead_endpoint() as nowhere:
        monkeypatch.setenv("RAFTSCHED_ENDPOINTS", nowhere)
        yield run


@pytest.fixture
def client(raftctl, endpoints, monkeypatch):
    """Points raftctl at a new tenant of the real cluster, and is a client of the same."""
    monkeypatch.setenv("RAFTSCHED_ENDPOINTS", endpoints)
    monkeypatch.setenv("RAFTSCHED_TENANT", new_id())
    with raftsched.Client() as client:
        yield client
