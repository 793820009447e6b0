"""What the catalog's leader does: serve settings, place replicas, and raise and send alerts."""

from msgspec import Raw, msgpack

from raftsched.core.catalog.alerts import ListAlerts
from raftsched.core.catalog.machine import CatalogWrite, Preview, preview
from raftsched.core.catalog.records import Reader
from raftsched.core.machine.entry import Applied
from raftsched.core.machine.registry import AnyCatalogQuery
from raftsched.node.cluster.placement_controller import PlacementController
from raftsched.node.monitoring.alerter import Alerter
from raftsched.node.monitoring.notifier import Notifier
from raftsched.node.replication.group import Group
from raftsched.node.replication.group_reconciler import GroupReconciler


class CatalogLeader(GroupReconciler):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._alerter = Alerter(group, self.proposals)
        self._notifier = Notifier(group, self.proposals, self.tasks)
        self.tasks.spawn(PlacementController(group, self.proposals).run())
        self.tasks.spawn(self._alerter.run())
        self.tasks.spawn(self._notifier.run())

    def observe(self, applied: Applied) -> None:
        # This makes the node's copy of the settings update now, and not at the next heartbeat.
        self._topology.changed.notify()
        self._notifier.changed.notify()

    async def serve(self, request: CatalogWrite | Preview | AnyCatalogQuery) -> object:
        if isinstance(request, CatalogWrite):
            return await self.proposals.commit(request)
        await self.proposals.confirm()
        if isinstance(request, Preview):
            return Raw(msgpack.encode(preview(self.group.store, self.stamp_us(), request.command)))
        reader = Reader(self.group.store, self.stamp_us())
        if isinstance(request, ListAlerts):
            return [self._alerter.up_to_date(alert) for alert in request.answer(reader)]
        return request.answer(reader)
