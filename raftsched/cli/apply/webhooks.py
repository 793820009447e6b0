"""Reads and applies the webhooks in a file for `raftctl apply`."""

import os
from collections.abc import Callable
from typing import Any

from ruamel.yaml.nodes import Node

from raftsched.cli.apply.reconciling import PlannedChange
from raftsched.cli.common.invocation import Invocation
from raftsched.cli.parsers.yaml_file import YamlFile, line_of
from raftsched.cli.parsers.yaml_values import text_of
from raftsched.client.enums import WebhookFormat, member_of
from raftsched.errors import InvalidArgument

_KIND = "webhook"
# Each of these may instead be given as KEY_env, the name of a variable, to keep it out of the file.
_SECRETS = "url", "secret", "routing_key"
_KEYS = "name", "format", *_SECRETS, *(f"{key}_env" for key in _SECRETS)


class WebhookList:
    def __init__(self, file: YamlFile, source: str) -> None:
        self._file = file
        self._source = source
        self._nodes: dict[str, Node] = {}
        self._settings: dict[str, dict[str, Any]] = {}
        for node in file.sections["webhooks"]:
            self._read(node)

    def compare(self, invocation: Invocation) -> tuple[list[PlannedChange], list[PlannedChange]]:
        """Returns the changes that applying would make, and those that --prune would add."""
        client, changes = invocation.client, []
        stored = {each.name: each for each in client.webhooks()}
        for name, settings in self._settings.items():
            try:
                # The cluster compares, since it shows no secret.
                changed = client.put_webhook(name, dry_run=True, **settings)
            except InvalidArgument as error:
                raise self._file.error(self._nodes[name], error.message) from None
            old = stored.pop(name, None)
            diff: dict[str, tuple[str | None, str | None]] = {}
            for key in changed:
                if key in _SECRETS:
                    diff[key] = None, "(hidden)" if key in settings else "(none)"
                else:
                    diff[key] = getattr(old, key, None), settings[key]
            effect = "created" if old is None else "updated" if diff else "unchanged"
            changes.append(PlannedChange(name, effect, diff, _KIND))
        own = [name for name, old in stored.items() if old.source == self._source]
        return changes, [PlannedChange(name, "deleted", kind=_KIND) for name in own]

    def carry_out(
        self,
        invocation: Invocation,
        changes: list[PlannedChange],
        done: Callable[[PlannedChange], None],
    ) -> None:
        """Deletes first, which makes room within the limit on webhooks."""
        own = (change for change in changes if change.kind == _KIND)
        for change in sorted(own, key=lambda change: change.effect != "deleted"):
            if change.effect == "deleted":
                invocation.client.delete_webhook(change.name)
            elif change.effect != "unchanged":
                invocation.client.put_webhook(change.name, **self._settings[change.name])
            done(change)

    def _read(self, node: Node) -> None:
        file = self._file
        nodes = file.fields(node, "a webhook", _KEYS)
        settings: dict[str, Any] = {"format": WebhookFormat.RAFTSCHED, "source": self._source}
        for key, value in nodes.items():
            with file.at(value, key):
                setting, text = key.removesuffix("_env"), text_of(value)
                if key == "format":
                    text = member_of(WebhookFormat, text, "it")
                elif key != setting:
                    if setting in nodes:
                        raise ValueError(f"give it or {setting}, not both")
                    if not (text := os.environ.get(text, "").strip()):
                        raise ValueError("the variable that it names is not set")
                settings[setting] = text
        for needed in ("name", "url"):
            if needed not in settings:
                raise file.error(node, f"no {needed}")
        name = settings.pop("name")
        if name in self._nodes:
            first = line_of(self._nodes[name])
            raise file.error(node, f"the name {name!r} is also on line {first}")
        self._nodes[name], self._settings[name] = node, settings
