import grpc
import pytest

from tests.worker.processes import raftctl


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no_such.module:app"], "there is no module 'no_such.module'"),
        (["tests/worker/handlers.py:pid"], "has no raftsched.App named 'pid'"),
        ([], "Give MODULE:APP, --allow-shell or --allow-http"),
        (["--allow-http", "http://localhost/hook"], "must be a host name or address"),
        (["--allow-shell", "--pass-env", "A=1"], "without a value"),
        (["tests.worker.handlers", "--pass-env", "A"], "needs --allow-shell"),
        ([":app"], "must name a module and its App"),
        (["tests.worker.handlers", "--lease", "10ms"], "lease must be from 1 to"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(arguments, message):
    done = raftctl("worker", "run", *arguments, "--endpoints", "127.0.0.1:1")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("flags", [[], ["--processes", "2"]], ids=["alone", "supervised"])
def test_a_worker_that_the_cluster_refuses_exits_and_is_not_restarted(node, flags):
    node.refusal = grpc.StatusCode.INVALID_ARGUMENT, "not like that"
    done = raftctl("worker", "run", "tests.worker.handlers", "--endpoints", node.endpoint, *flags)
    assert (done.returncode, done.stderr.count("not like that")) == (2, 1), done.stderr
