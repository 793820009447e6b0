"""The `http` handler over TLS, against loopback servers that the test has started."""

import contextlib
import json
import ssl

import pytest
import trustme

from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_FAILED_PERMANENTLY
from tests.worker.builtin.test_http import run, serving


@pytest.fixture
def trusted(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(path := tmp_path / "ca.crt")
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    return authority


@contextlib.contextmanager
def serving_tls(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    with serving() as server:
        accept = server.get_request

        def accept_with_tls():
            connection, address = accept()
            return context.wrap_socket(connection, server_side=True), address

        server.get_request, server.url = accept_with_tls, f"https://{server.host}"
        yield server


def test_a_server_with_a_trusted_certificate_gets_the_request(trusted):
    with serving_tls(trusted.issue_cert("127.0.0.1")) as server:
        report = run(server, json={"n": 1})
    assert json.loads(report.result)["body"] == "fine"
    assert [request.body for request in server.requests] == [b'{"n":1}']


@pytest.mark.parametrize(
    "issue",
    [lambda trusted: trustme.CA().issue_cert("127.0.0.1"), lambda ca: ca.issue_cert("127.0.0.2")],
    ids=["of an unknown authority", "for another host"],
)
def test_a_server_with_another_certificate_gets_nothing_and_is_tried_again(trusted, issue):
    with serving_tls(issue(trusted)) as server:
        report = run(server, json={"n": 1})
    assert (report.outcome, server.requests) == (OUTCOME_FAILED, [])
    assert "certificate verify failed" in report.error


def test_a_redirect_may_not_leave_https(trusted):
    with serving_tls(trusted.issue_cert("127.0.0.1")) as server, serving() as plain:
        server.answers.append((307, {"Location": plain.url}, b""))
        report = run(server, plain)
    assert (report.outcome, plain.requests) == (OUTCOME_FAILED_PERMANENTLY, [])
    assert "it leaves https" in report.error
