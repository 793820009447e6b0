"""TypeService: reads and changes the limits of a task type, over all of a tenant's queues."""

from raftsched.core.api import TYPES, SetType
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.services.settings.store import SettingsStore, name_in
from raftsched.gateway.services.settings.views import TYPE_FIELDS
from raftsched.node.node import Node
from raftsched.v1 import type_service_pb2 as pb


class TypeService:
    def __init__(self, node: Node) -> None:
        self._store = SettingsStore(node, TYPES, SetType, TYPE_FIELDS)

    async def get_type_settings(
        self, request: pb.GetTypeSettingsRequest, call: Call
    ) -> pb.GetTypeSettingsResponse:
        view = await self._store.get(name_in(request), call)
        return pb.GetTypeSettingsResponse(settings=pb.TypeSettings(**view))

    async def list_type_settings(
        self, request: pb.ListTypeSettingsRequest, call: Call
    ) -> pb.ListTypeSettingsResponse:
        views, token = await self._store.page((fields.tenant(request.tenant),), request, call)
        settings = [pb.TypeSettings(**view) for view in views]
        return pb.ListTypeSettingsResponse(settings=settings, next_page_token=token)

    async def update_type_settings(
        self, request: pb.UpdateTypeSettingsRequest, call: Call
    ) -> pb.UpdateTypeSettingsResponse:
        view = await self._store.update(name_in(request), request, call)
        return pb.UpdateTypeSettingsResponse(settings=pb.TypeSettings(**view))
