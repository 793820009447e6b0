"""docs/security.md, from top to bottom."""

import re
import socket
import ssl
from datetime import UTC, datetime, timedelta

import pytest

import raftsched
from raftsched.certificates.authority import Authority
from tests.docs.runbook import Runbook
from tests.processes.rig import until


@pytest.mark.timeout(300)
def test_three_machines_become_a_secured_cluster(tmp_path):
    with Runbook(tmp_path, "security.md") as book:

        def refusal(endpoint="localhost:7400", **credentials):
            client = raftsched.Client(book.localized(endpoint), timeout=1, **credentials)
            with client, pytest.raises(raftsched.RaftschedError) as refused:
                client.queues()
            return refused.value.message

        book.run("Make the certificates")
        book.run("Start the nodes")
        assert "token admin" in book.run("Form the cluster")
        assert "SUCCEEDED" in book.run("Give a team its tokens")
        secrets = book.type("echo $RAFTSCHED_TOKEN $PRODUCER $WORKER").split()
        ca = tmp_path / "ca" / "ca.crt"
        Authority.create(datetime.now(UTC), timedelta(days=1)).write(tmp_path / "other")

        assert "without a token" in refusal(tls_ca=ca)
        assert "is for tenant billing" in refusal(tls_ca=ca, token=secrets[1])
        assert "cannot connect" in refusal(token=secrets[0])
        assert "another authority" in refusal(tls_ca=tmp_path / "other" / "ca.crt")
        assert "for other hosts" in refusal("127.0.0.1:7400", tls_ca=ca)
        refusal("localhost:7401", operator_cert=tmp_path / "operator")

        book.run("Renew a certificate")
        renewed = (tmp_path / "tls1" / "tls.crt").read_text()
        address = "localhost", int(book.localized(":7400")[1:])
        until(lambda: served_certificate(address, ca) == renewed)

        assert re.findall(r"\w+Token", book.run("Get back in")) == [
            "CreateToken",
            *["RevokeToken"] * 2,
        ]
        assert "revoked" in refusal(tls_ca=ca, token=secrets[0])
        until(lambda: "been revoked" in (tmp_path / "worker.log").read_text())
        assert "RAFTSCHED_TOKEN" not in book.type("raftctl cluster init --operator-cert operator")

    logs = "".join(
        log.read_text() for log in [*tmp_path.glob("node*.log"), tmp_path / "worker.log"]
    )
    assert "link lost" not in logs and "Traceback" not in logs
    assert len(secrets) == 3 and not any(secret in logs for secret in secrets)


def served_certificate(address, ca):
    context = ssl.create_default_context(cafile=ca)
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection(address), server_hostname=address[0]) as tls:
        return ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))
