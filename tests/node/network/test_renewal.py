"""A node follows its certificate's directory, and says when it needs attention."""

import asyncio
import codecs
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives import serialization

from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Holder, instant
from raftsched.errors import InvalidArgument
from raftsched.node.network.certificate import NodeCertificate
from tests.gateway.rig import DAY_S, on_cluster

DAY = timedelta(days=1)


def issue(rig, directory, days=365, authority=None, holder=Holder.NODE):
    now = instant(rig.now_us())
    authority = authority or Authority.create(now, 3650 * DAY)
    bundle = authority.issue(holder, "node", ["localhost"], now, days * DAY)
    bundle.write(directory)
    return bundle


async def ignore(replaced):
    pass


@on_cluster(init=False)
async def test_expiry_is_an_alarm_everywhere_and_in_the_log_until_it_is_renewed(
    rig, tmp_path, caplog
):
    issue(rig, tmp_path)
    holder = rig.machines[2]
    holder.certificate = NodeCertificate(tmp_path, holder)
    await rig.start(partitions=1)
    holder.node.tasks.spawn(holder.certificate.follow(ignore))

    async def alarms():
        return [alarm for alarm in (await rig.status()).alarms if "certificate" in alarm]

    await rig.skip(334 * DAY_S)
    assert await alarms() == []
    await rig.skip(2 * DAY_S)
    await rig.until(alarms)
    [alarm] = await alarms()
    assert alarm.endswith("'s certificate expires at 2028-01-15T08:00:00Z; renew it")
    await asyncio.sleep(5)
    assert caplog.text.count("expires at 2028-01-15") == 1

    renewed = issue(rig, tmp_path)
    await asyncio.sleep(2)
    assert await alarms() == []
    shown = [node.certificate_expire_time.seconds for node in (await rig.status()).nodes]
    assert sorted(shown) == [0, 0, renewed.chain[0].not_valid_after_utc.timestamp()]


@on_cluster(init=False)
async def test_a_short_lived_certificate_warns_in_its_last_quarter(rig, tmp_path):
    issue(rig, tmp_path, days=4)
    certificate = NodeCertificate(tmp_path, rig.machines[0])
    await rig.skip(2.9 * DAY_S)
    assert certificate.alarm == ""
    await rig.skip(0.2 * DAY_S)
    assert "expires at" in certificate.alarm
    await rig.skip(DAY_S)
    assert "expired at" in certificate.alarm
    with pytest.raises(InvalidArgument, match=r"tls\.crt: the certificate expired"):
        NodeCertificate(tmp_path, rig.machines[0])


def rewrite(name, change):
    return lambda rig, path: (path / name).write_bytes(change((path / name).read_bytes()))


def borrow(name):
    def spoil(rig, path):
        issue(rig, path / "other")
        (path / "other" / name).replace(path / name)

    return spoil


def encrypted(pem):
    return serialization.load_pem_private_key(pem, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"word"),
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda rig, path: (path / "tls.key").unlink(), "cannot read"),
        (rewrite("tls.crt", lambda pem: pem[:300]), "PEM text"),
        (rewrite("ca.crt", lambda pem: pem.decode().encode("utf-16")), "PEM text"),
        (rewrite("ca.crt", lambda pem: b""), "PEM text"),
        (rewrite("tls.key", encrypted), "passphrase"),
        (borrow("tls.key"), "is not the key of"),
        (borrow("ca.crt"), "vouches"),
        (lambda rig, path: issue(rig, path, holder=Holder.OPERATOR), "raftctl cert node"),
    ],
)
@on_cluster(init=False)
async def test_bad_files_stop_a_start_but_not_a_running_node(rig, tmp_path, spoil, cause):
    first = issue(rig, tmp_path)
    certificate = NodeCertificate(tmp_path, rig.machines[0])
    following = asyncio.create_task(certificate.follow(ignore))
    issue(rig, tmp_path)
    spoil(rig, tmp_path)
    await asyncio.sleep(2)
    assert cause in certificate.alarm
    assert certificate.bundle.chain == first.chain
    with pytest.raises(InvalidArgument, match=cause):
        NodeCertificate(tmp_path, rig.machines[0])
    mended = issue(rig, tmp_path)
    await asyncio.sleep(2)
    assert (certificate.alarm, certificate.bundle.chain) == ("", mended.chain)
    following.cancel()


@on_cluster(init=False)
async def test_files_that_went_through_a_windows_editor_are_read(rig, tmp_path):
    issued = issue(rig, tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert NodeCertificate(tmp_path, rig.machines[0]).bundle.chain == issued.chain
