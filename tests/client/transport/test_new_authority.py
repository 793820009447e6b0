"""Clients and workers that keep running while the cluster's authority is replaced."""

from datetime import UTC, datetime, timedelta

import pytest

import raftsched
from raftsched.certificates import files
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Holder
from raftsched.errors import Unavailable
from raftsched.local_cluster import LocalNode, free_port
from tests.processes.rig import until

DAY = timedelta(days=1)


def certify(directory):
    """Gives the node and the operator certificates of a new authority, and returns that."""
    now = datetime.now(UTC)
    authority = Authority.create(now, DAY)
    authority.issue(Holder.NODE, "node", ["127.0.0.1"], now, DAY).write(directory / "tls")
    authority.issue(Holder.OPERATOR, "ada", [], now, DAY).write(directory / "operator")
    return files.encode_certificates(authority.trusted)


def test_they_say_what_is_wrong_and_go_on_once_their_file_has_the_new_authority(tmp_path, caplog):
    (trusted := tmp_path / "ca.crt").write_bytes(certify(tmp_path))
    node = LocalNode(tmp_path / "node", free_port(), [])
    node.command += ["--tls-dir", str(tmp_path / "tls")]
    node.start()
    try:
        node.wait_until_serving()
        with raftsched.Client(
            node.address, operator_cert=tmp_path / "operator", timeout=30
        ) as operator:
            operator.init_cluster(partitions=1, replicas=1)
            token = operator.create_token("app", "admin", tenants=None).secret
            given = {"tenant": "default", "token": token, "tls_ca": trusted}
            app = raftsched.App(node.address, **given)
            double = app.task(name="double")(lambda n: 2 * n)
            with (
                raftsched.Client(node.address, timeout=30, **given) as client,
                raftsched.Client(node.address, timeout=0.5, **given) as hasty,
                raftsched.Worker(app),
            ):
                assert client.wait(double.submit(1).id, timeout=30).result == 2
                node.stop()
                new_authority = certify(tmp_path)
                node.start()
                until(lambda: "is of another authority" in caplog.text)
                trusted.write_bytes(b"half written")
                with pytest.raises(Unavailable):
                    hasty.get("t")
                trusted.write_bytes(new_authority)
                assert client.wait(double.submit(2).id, timeout=30).result == 4
            assert operator.cluster_status().nodes
    finally:
        node.stop()
