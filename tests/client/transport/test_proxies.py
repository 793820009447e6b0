"""Only a proxy that is configured for raftsched sees its traffic."""

import select
import socket

import pytest
import uvloop

import raftsched
from raftsched.addresses import LOOPBACK
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.node.monitoring.webhook_client import post
from tests.node.monitoring.receiver import receiver


@pytest.fixture
def ports(monkeypatch):
    """Stand-ins for a node and for a company's proxy. Neither answers."""
    with socket.create_server((LOOPBACK, 0)) as node, socket.create_server((LOOPBACK, 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://{address_of(proxy)}")
            monkeypatch.setenv(name.upper(), f"http://{address_of(proxy)}")
        monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY", address_of(proxy))
        monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES", LOOPBACK)
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        yield node, proxy


def address_of(port):
    return f"{LOOPBACK}:{port.getsockname()[1]}"


def reached_by_a_call(node, proxy):
    with raftsched.Client(address_of(node), timeout=0.3) as client:
        with pytest.raises(Unavailable):
            client.get("t")
        return select.select([node, proxy], [], [], 30)[0]


def test_the_proxy_of_other_programs_is_not_used(ports):
    node, proxy = ports
    assert reached_by_a_call(node, proxy) == [node]


def test_a_webhook_is_called_directly(ports):
    with receiver() as webhook:
        uvloop.run(post(webhook.url, {}, b"{}"))
    assert webhook.bodies == [{}]


def test_the_proxy_that_is_configured_is_used(ports, monkeypatch):
    node, proxy = ports
    monkeypatch.setenv("RAFTSCHED_PROXY", f"http://{address_of(proxy)}")
    assert reached_by_a_call(node, proxy) == [proxy]


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("http://me:hush@proxy.invalid:3128", "would go to proxy.invalid:3128 unencrypted"),
        ("socks5://me:hush@proxy.invalid:1080", "RAFTSCHED_PROXY must be"),
        ("proxy.invalid:3128", "RAFTSCHED_PROXY must be"),
    ],
)
def test_a_proxy_that_is_malformed_or_would_see_the_token_is_refused(url, complaint, monkeypatch):
    monkeypatch.setenv("RAFTSCHED_PROXY", url)
    with pytest.raises(InvalidArgument, match=complaint) as refusal:
        raftsched.Client(f"{LOOPBACK}:1", token="t")
    assert "hush" not in refusal.value.message
