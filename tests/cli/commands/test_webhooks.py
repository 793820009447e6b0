"""Webhooks' formats in raftctl and in apply files. Every URL names the test's own receiver."""

import pytest

from tests.node.monitoring.receiver import receiver
from tests.processes.rig import until

FILE = """
webhooks:
  - {name: chat, format: slack, url_env: HOOK_URL}
  - {name: on-call, format: PagerDuty, url_env: HOOK_URL, routing_key_env: HOOK_KEY}
"""


@pytest.fixture
def hook(client, monkeypatch):
    with receiver() as hook:
        monkeypatch.setenv("HOOK_URL", f"{hook.url}/hush")
        monkeypatch.setenv("HOOK_KEY", "sesame")
        yield hook
        for each in client.webhooks():
            client.delete_webhook(each.name)


def test_secrets_can_be_kept_off_the_command_line(raftctl, hook, monkeypatch):
    monkeypatch.setenv("RAFTSCHED_WEBHOOK_URL", hook.url)
    monkeypatch.setenv("RAFTSCHED_WEBHOOK_ROUTING_KEY", "sesame")
    raftctl("alert webhook set chat --format slack")
    raftctl("alert webhook set on-call --format pagerduty")
    raftctl("alert webhook test")
    until(lambda: any(body.get("routing_key") == "sesame" for body in hook.bodies))
    until(lambda: any("blocks" in body for body in hook.bodies))
    assert [each["format"] for each in raftctl.json("alert webhook list")] == ["slack", "pagerduty"]


def test_a_file_creates_updates_and_prunes_and_shows_no_secret(raftctl, client, hook, monkeypatch):
    def apply(flags="", content=FILE):
        changes = raftctl.json(f"apply -f - --set alerts {flags}", stdin=content)
        assert "sesame" not in str(changes) and "hush" not in str(changes)
        return [each["effect"] for each in changes]

    assert (apply("--dry-run"), client.webhooks()) == (["created", "created"], [])
    assert apply() == ["created", "created"]
    assert apply() == ["unchanged", "unchanged"]
    monkeypatch.setenv("HOOK_KEY", "sesame2")
    assert apply() == ["unchanged", "updated"]
    assert apply() == ["unchanged", "unchanged"]
    client.put_webhook("by-hand", hook.url)
    assert apply("--prune", "webhooks: []") == ["deleted", "deleted"]
    assert [each.name for each in client.webhooks()] == ["by-hand"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("name: x", "no url"),
        ("name: chat, url_env: HOOK_URL", "also on line 3"),
        ("name: x, url_env: UNSET_HOOK_URL", "is not set"),
        ("name: x, url: sesame", "must be an http or https URL"),
        ("name: x, url: sesame, url_env: HOOK_URL", "not both"),
        ("name: x, url_env: HOOK_URL, format: teams", "one of raftsched, slack"),
        ("name: x, url_env: HOOK_URL, format: pagerduty", "needs a routing_key"),
    ],
)
def test_a_file_with_a_mistake_changes_nothing(raftctl, client, hook, entry, cause):
    error = raftctl("apply -f -", stdin=f"{FILE}  - {{{entry}}}\n", code=2).stderr
    assert "line 5" in error and cause in error and "sesame" not in error
    assert client.webhooks() == []
