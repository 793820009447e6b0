"""Reads, lists and updates one kind of settings: those of queues, of types or of tenants."""

from collections.abc import Callable, Mapping
from typing import Any, Generic

from raftsched.core.api import CatalogCommand, RecordKind, RecordName, Settings
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.services.settings import views as settings_views
from raftsched.gateway.services.settings.views import SettingField
from raftsched.node.node import Node

View = dict[str, Any]  # the fields of the API's message
MakeCommand = Callable[[RecordName, Settings, list[str], int], CatalogCommand[tuple[Settings, int]]]


def name_in(request: Any) -> RecordName:
    """The catalog's name for the queue or type that a request names."""
    return fields.tenant(request.tenant), fields.name(request.name, "name")


class SettingsStore(Generic[Settings]):
    """Writes go to the catalog. Reads come from the node's cache, once it has caught up."""

    def __init__(
        self,
        node: Node,
        kind: RecordKind[Settings],
        command: MakeCommand[Settings],
        table: Mapping[str, SettingField],
    ) -> None:
        self._node = node
        self._kind: RecordKind[Settings] = kind
        self._command: MakeCommand[Settings] = command
        self._table = table

    async def get(self, name: RecordName, call: Call) -> View:
        await self._node.catalog.catch_up(call.deadline())
        return self._cached(name)

    async def page(
        self, under: RecordName, request: Any, call: Call, is_visible: Callable[[str], bool] = bool
    ) -> tuple[list[View], str]:
        """The settings on the page that the request asks for, and the next page's token."""
        size, after = fields.page_size(request.page_size), fields.page_start(request.page_token)
        await self._node.catalog.catch_up(call.deadline())
        own = (name[-1] for name in self._node.settings.of(self._kind) if name[:-1] == under)
        names = sorted(name for name in own if name > after and is_visible(name))
        token = fields.page_token(names[size - 1] if len(names) > size else None)
        return [self._cached((*under, name)) for name in names[:size]], token

    async def update(self, name: RecordName, request: Any, call: Call) -> View:
        settings, paths = settings_views.parse(
            self._kind.record_type, self._table, request.settings, request.update_mask.paths
        )
        command = self._command(name, settings, paths, request.expected_version)
        request_id = request_id_for(self._node, request.request_id)
        catalog, deadline = self._node.catalog, call.deadline()
        if request.dry_run:
            return self._view(name, *await catalog.preview(command, deadline))
        answer = await catalog.write(command, deadline, request_id=request_id, actor=call.caller)
        return self._view(name, *answer)

    def _cached(self, name: RecordName) -> View:
        cache = self._node.settings
        settings = cache.of(self._kind).get(name) or self._kind.record_type()
        return self._view(name, settings, cache.version_of(self._kind, name))

    def _view(self, name: RecordName, settings: Settings, version: int) -> View:
        return {"name": name[-1], "version": version, **settings_views.show(self._table, settings)}
