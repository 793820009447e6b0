import socket
from contextlib import ExitStack, closing
from itertools import islice
from random import Random

import pytest

from jepsen import nemeses, runner
from jepsen.nemeses.schedule import rounds
from jepsen.rig.processes import wait_for
from jepsen.rig.proxies import Proxies
from jepsen.rig.volumes import Ext4Volume, Volume, VolumeError
from raftsched.addresses import LOOPBACK, Address

PAIR = "a", "b"


@pytest.fixture
def link():
    """The proxies, and the two ends of a connection through one."""
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        proxies = stack.enter_context(closing(Proxies()))
        address = Address.parse(proxies.add(PAIR, server.getsockname()[1]), "proxy")
        near = stack.enter_context(socket.create_connection(address, timeout=30))
        near.sendall(b"hello")
        far = stack.enter_context(server.accept()[0])
        assert far.recv(5) == b"hello"
        yield proxies, near, far


def test_a_cut_link_holds_bytes_back_until_it_heals(link):
    proxies, near, far = link
    proxies.cut([PAIR])
    near.sendall(b"held")
    assert wait_for(lambda: proxies.hindered_bytes, 30) == 4
    with pytest.raises(BlockingIOError):
        far.recv(4, socket.MSG_DONTWAIT)
    assert proxies.heal() == 4
    assert far.recv(4) == b"held"
    assert proxies.heal() == 0


def test_a_reset_ends_the_connection_at_both_ends(link):
    proxies, near, far = link
    assert proxies.reset([PAIR]) == 1
    with pytest.raises(ConnectionResetError):
        near.recv(1)
    assert far.recv(1) == b""


def test_faults_are_chosen_by_family_or_kind():
    chosen = nemeses.choose(["power", "kill-all", "power-all"])
    assert [each.kind for each in chosen] == ["power-minority", "power-all", "kill-all"]
    assert nemeses.choose(["none"]) == []


def test_every_kind_leads_a_round_before_any_leads_a_second():
    first = islice(rounds(nemeses.NEMESES, Random(1)), len(nemeses.NEMESES))
    assert {together[0] for together in first} == set(nemeses.NEMESES)


def test_faults_overlap_but_never_two_on_disks_or_two_on_clocks():
    overlaps = [each for each in islice(rounds(nemeses.NEMESES, Random(1)), 2000) if len(each) > 1]
    assert overlaps
    for together in overlaps:
        families = [nemesis.family for nemesis in together]
        assert families.count("clock") <= 1
        assert families.count("disk") + families.count("power") <= 1


def test_faults_that_need_root_are_skipped_with_a_message(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    faults, volume = runner.possible_here(nemeses.choose(["power", "disk-full", "delay"]), tmp_path)
    assert ([each.kind for each in faults], volume) == (["delay"], None)
    assert "skipping power-minority, power-all: only root" in caplog.text
    assert "skipping disk-full: only root" in caplog.text


def test_a_volume_that_is_not_mounted_is_neither_filled_nor_stopped(tmp_path, monkeypatch):
    for call in ("os.posix_fallocate", "fcntl.ioctl"):
        monkeypatch.setattr(call, lambda *_: pytest.fail("it would have hit the host's disk"))
    for fault in (Volume(tmp_path).fill, Ext4Volume(tmp_path).cut_power):
        with pytest.raises(VolumeError, match="not mounted"):
            fault()
