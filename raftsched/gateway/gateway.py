"""Builds the table of public calls, which gRPC, the dashboard and in-process callers all use.

Each rpc in the proto files is served by the method of its service that has the same name in snake
case. The table wraps that method in authorization and then in admission control.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from google.protobuf.descriptor import MethodDescriptor

from raftsched.gateway.auth.authorizer import Authorizer
from raftsched.gateway.overload.admission import Admission, Probe
from raftsched.gateway.services.access import AccessService
from raftsched.gateway.services.alerts import AlertService
from raftsched.gateway.services.apps import AppService
from raftsched.gateway.services.backup import BackupService
from raftsched.gateway.services.bulk import BulkService
from raftsched.gateway.services.cluster import ClusterService
from raftsched.gateway.services.dead_letters import DeadLetterService
from raftsched.gateway.services.journal.service import JournalService
from raftsched.gateway.services.membership import MembershipService
from raftsched.gateway.services.monitor.service import MonitorService
from raftsched.gateway.services.recovery import RecoveryService
from raftsched.gateway.services.schedules.service import ScheduleService
from raftsched.gateway.services.settings.queues import QueueService
from raftsched.gateway.services.settings.tenants import TenantService
from raftsched.gateway.services.settings.types import TypeService
from raftsched.gateway.services.tasks.service import TaskService
from raftsched.gateway.services.workers import WorkerService
from raftsched.gateway.services.workflows.service import WorkflowService
from raftsched.node.node import Node
from raftsched.v1 import (
    access_service_pb2,
    alert_service_pb2,
    app_service_pb2,
    backup_service_pb2,
    bulk_service_pb2,
    cluster_service_pb2,
    dead_letter_service_pb2,
    journal_service_pb2,
    membership_service_pb2,
    monitor_service_pb2,
    queue_service_pb2,
    recovery_service_pb2,
    schedule_service_pb2,
    task_service_pb2,
    tenant_service_pb2,
    type_service_pb2,
    worker_service_pb2,
    workflow_service_pb2,
)


class Method(NamedTuple):
    descriptor: MethodDescriptor
    # `(request, call) -> response`, or for a stream `(receive, send, call)`
    serve: Callable[..., Any]
    require_room: Callable[[int], None]  # Raises if a request of this size would be refused.


class Gateway:
    """All the services of one node.

    `methods` maps each gRPC path to the function that serves it.
    """

    def __init__(self, node: Node, probe: Probe) -> None:
        self.workers = WorkerService(node)
        services = {
            task_service_pb2: TaskService(node),
            dead_letter_service_pb2: DeadLetterService(node),
            journal_service_pb2: JournalService(node),
            schedule_service_pb2: ScheduleService(node),
            workflow_service_pb2: WorkflowService(node),
            app_service_pb2: AppService(node),
            queue_service_pb2: QueueService(node),
            type_service_pb2: TypeService(node),
            tenant_service_pb2: TenantService(node),
            worker_service_pb2: self.workers,
            monitor_service_pb2: MonitorService(node, self.workers.serving),
            alert_service_pb2: AlertService(node),
            membership_service_pb2: MembershipService(node),
            cluster_service_pb2: ClusterService(node),
            access_service_pb2: AccessService(node),
            backup_service_pb2: BackupService(node),
            bulk_service_pb2: BulkService(node),
            recovery_service_pb2: RecoveryService(node),
        }
        authorizer, admission = Authorizer(node), Admission(node.tasks, probe)
        self.methods = {
            f"/{described.full_name}/{method.name}": _method(authorizer, admission, service, method)
            for module, service in services.items()
            for described in module.DESCRIPTOR.services_by_name.values()
            for method in described.methods
        }


def _method(
    authorizer: Authorizer, admission: Admission, service: object, method: MethodDescriptor
) -> Method:
    serve = getattr(service, re.sub(r"\B(?=[A-Z])", "_", method.name).lower())
    serve, require_room = admission.bounded(method, serve)
    wrap = authorizer.stream if method.client_streaming else authorizer.unary
    name = f"{method.containing_service.name}/{method.name}"
    return Method(method, wrap(name, serve), require_room)
