"""QueueService: reads and changes a queue's limits and defaults, and pauses it."""

from raftsched.core.api import QUEUES, QueueSettings, RecordName, SetQueue
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.services.settings.store import SettingsStore, name_in
from raftsched.gateway.services.settings.views import QUEUE_FIELDS
from raftsched.node.node import Node
from raftsched.v1 import queue_service_pb2 as pb


class QueueService:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._store = SettingsStore(node, QUEUES, self._command, QUEUE_FIELDS)

    async def get_queue_settings(
        self, request: pb.GetQueueSettingsRequest, call: Call
    ) -> pb.GetQueueSettingsResponse:
        call.access.require_queue(request.name)
        view = await self._store.get(name_in(request), call)
        return pb.GetQueueSettingsResponse(settings=pb.QueueSettings(**view))

    async def list_queue_settings(
        self, request: pb.ListQueueSettingsRequest, call: Call
    ) -> pb.ListQueueSettingsResponse:
        tenant = fields.tenant(request.tenant)
        views, token = await self._store.page((tenant,), request, call, call.access.has_queue)
        settings = [pb.QueueSettings(**view) for view in views]
        return pb.ListQueueSettingsResponse(settings=settings, next_page_token=token)

    async def update_queue_settings(
        self, request: pb.UpdateQueueSettingsRequest, call: Call
    ) -> pb.UpdateQueueSettingsResponse:
        call.access.require_queue(request.name)
        view = await self._store.update(name_in(request), request, call)
        return pb.UpdateQueueSettingsResponse(settings=pb.QueueSettings(**view))

    def _command(
        self, name: RecordName, settings: QueueSettings, paths: list[str], version: int
    ) -> SetQueue:
        formats = self._node.peers.formats
        command = SetQueue(name, settings, paths, version).for_format(formats.in_use)
        formats.require(command)  # A dry run is refused too.
        return command
