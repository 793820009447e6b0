"""Who may make each call. A call that has no row here is refused."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from raftsched import limits
from raftsched.errors import PermissionDenied
from raftsched.gateway.auth.access import Access
from raftsched.tokens import Role
from raftsched.v1.schedule_service_pb2 import PUT_EFFECT_CREATED, PUT_EFFECT_UPDATED

ADMIN = (Role.ADMIN,)
PRODUCERS = (Role.PRODUCER, *ADMIN)
WORKERS = (Role.WORKER, *ADMIN)
READERS = (Role.VIEWER, *PRODUCERS)
EVERYONE = tuple(Role)


class Scope(Enum):
    """What a token must cover."""

    CLUSTER = auto()  # every tenant and queue
    TENANT = auto()  # the request's tenants, with all their queues
    QUEUES = auto()  # the request's tenants; the service keeps to `call.access.queues`
    CALLER = auto()  # nothing, since the answer is only about the caller


CLUSTER, TENANT, QUEUES, CALLER = Scope


@dataclass(frozen=True)
class Rule:
    roles: tuple[Role, ...]
    scope: Scope
    audited: bool = False
    changed: Callable[[Any], bool] = lambda response: True  # If not, it is not audited.
    waits: bool = False  # It is a long poll, and ends if its token does.
    # Given the request, or a stream's first.
    tenants: Callable[[Any], Iterable[str]] = lambda request: [request.tenant]

    def tenants_of(self, request: Any) -> list[str]:
        if self.scope in (CLUSTER, CALLER):
            return []
        return [name or limits.DEFAULT_TENANT for name in list(self.tenants(request)) or [""]]

    def check_caller(self, access: Access, call_name: str) -> None:
        if not any(role in self.roles for role in access.roles):
            lack = f"the role {' or '.join(self.roles)}"
        elif self.scope is CLUSTER and access.tenants:
            lack = "a token for all tenants"
        elif self.scope in (CLUSTER, TENANT) and access.queues:
            lack = "a token for all queues"
        else:
            return
        raise PermissionDenied(f"{access.name} may not call {call_name}, which takes {lack}")

    def check_request(self, access: Access, request: Any) -> None:
        for tenant in self.tenants_of(request) if access.tenants else ():
            access.require_tenant(tenant)


def _worker_tenants(worker: Any) -> list[str]:
    return list(worker.tenants) or [worker.tenant]


def _any_put(response: Any) -> bool:
    """Workers put their schedules and workflows at every start."""
    return any(each.effect in (PUT_EFFECT_CREATED, PUT_EFFECT_UPDATED) for each in response.results)


RULES = {
    "TaskService/SubmitTask": Rule(PRODUCERS, QUEUES),
    "TaskService/SubmitTasks": Rule(PRODUCERS, QUEUES),
    "TaskService/GetTask": Rule(READERS, QUEUES),
    "TaskService/GetTasks": Rule(READERS, QUEUES),
    "TaskService/ListTasks": Rule(READERS, QUEUES),
    "TaskService/WaitTask": Rule(READERS, QUEUES, waits=True),
    "TaskService/CancelTask": Rule(PRODUCERS, QUEUES),
    "TaskService/PauseTask": Rule(PRODUCERS, QUEUES),
    "TaskService/ResumeTask": Rule(PRODUCERS, QUEUES),
    "TaskService/RescheduleTask": Rule(PRODUCERS, QUEUES),
    "TaskService/RetryTask": Rule(PRODUCERS, QUEUES),
    "DeadLetterService/ReplayDeadLetters": Rule(PRODUCERS, QUEUES),
    "DeadLetterService/PurgeDeadLetters": Rule(ADMIN, QUEUES, audited=True),
    "ScheduleService/PutSchedule": Rule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/PutSchedules": Rule(PRODUCERS, TENANT, audited=True, changed=_any_put),
    "ScheduleService/GetSchedule": Rule(READERS, TENANT),
    "ScheduleService/ListSchedules": Rule(READERS, TENANT),
    "ScheduleService/ListScheduleRuns": Rule(READERS, TENANT),
    "ScheduleService/PauseSchedule": Rule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/ResumeSchedule": Rule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/DeleteSchedule": Rule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/TriggerSchedule": Rule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/BackfillSchedule": Rule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/StopBackfill": Rule(PRODUCERS, TENANT, audited=True),
    # It changes no schedule. The calls that it leads to are audited.
    "AppService/ReportRelease": Rule(PRODUCERS, TENANT),
    "WorkerService/Work": Rule(WORKERS, QUEUES, tenants=lambda r: _worker_tenants(r.hello.worker)),
    "WorkerService/LeaseTasks": Rule(
        WORKERS, QUEUES, waits=True, tenants=lambda r: _worker_tenants(r.worker)
    ),
    "WorkerService/Heartbeat": Rule(WORKERS, QUEUES, tenants=_worker_tenants),
    "WorkerService/CompleteTasks": Rule(WORKERS, QUEUES, tenants=_worker_tenants),
    "WorkflowService/PutWorkflows": Rule(PRODUCERS, TENANT, audited=True, changed=_any_put),
    "WorkflowService/GetWorkflow": Rule(READERS, TENANT),
    "WorkflowService/ListWorkflows": Rule(READERS, TENANT),
    "WorkflowService/DeleteWorkflow": Rule(PRODUCERS, TENANT, audited=True),
    "WorkflowService/StartWorkflowRun": Rule(PRODUCERS, TENANT),
    "WorkflowService/GetWorkflowRun": Rule(READERS, TENANT),
    "WorkerService/ListWorkers": Rule(READERS, TENANT),
    "MonitorService/ExplainTask": Rule(READERS, QUEUES),
    "MonitorService/ListLogs": Rule(READERS, QUEUES),
    "MonitorService/GetActivity": Rule(READERS, TENANT),
    "MonitorService/GetForecast": Rule(READERS, QUEUES),
    "AlertService/ListAlerts": Rule(READERS, QUEUES),
    "AlertService/PutWebhook": Rule(ADMIN, CLUSTER, audited=True),
    "AlertService/ListWebhooks": Rule(ADMIN, CLUSTER),
    "AlertService/DeleteWebhook": Rule(ADMIN, CLUSTER, audited=True),
    "AlertService/TestWebhooks": Rule(ADMIN, CLUSTER, audited=True),
    "BulkService/ChangeTasks": Rule(
        PRODUCERS, TENANT, audited=True, changed=lambda step: step.changed_count > 0
    ),
    "BackupService/BeginBackup": Rule(ADMIN, CLUSTER, audited=True),
    "BackupService/ReadBlock": Rule(ADMIN, CLUSTER),
    "BackupService/BeginRestore": Rule(ADMIN, CLUSTER, audited=True),
    "BackupService/LoadBlock": Rule(ADMIN, CLUSTER),
    "BackupService/FinishRestore": Rule(ADMIN, CLUSTER, audited=True),
    "RecoveryService/RecoverCluster": Rule(ADMIN, CLUSTER, audited=True),
    "AccessService/CreateToken": Rule(ADMIN, CLUSTER, audited=True),
    "AccessService/ListTokens": Rule(ADMIN, CLUSTER),
    "AccessService/RevokeToken": Rule(ADMIN, CLUSTER, audited=True),
    "AccessService/GetCaller": Rule(EVERYONE, CALLER),
    "AccessService/ListAuditEntries": Rule(ADMIN, CLUSTER),
    "ClusterService/InitCluster": Rule(ADMIN, CLUSTER, audited=True),
    # How far the logs have come tells how busy the other tenants are.
    "ClusterService/GetClusterStatus": Rule(READERS, CLUSTER),
    "ClusterService/TransferLeadership": Rule(ADMIN, CLUSTER, audited=True),
    "ClusterService/VerifyCluster": Rule(ADMIN, CLUSTER),
    "ClusterService/ListQueues": Rule(READERS, QUEUES),
    "MembershipService/Rebalance": Rule(ADMIN, CLUSTER, audited=True),
    "MembershipService/DrainNode": Rule(ADMIN, CLUSTER, audited=True),
    "MembershipService/CancelDrain": Rule(ADMIN, CLUSTER, audited=True),
    "MembershipService/RemoveNode": Rule(ADMIN, CLUSTER, audited=True),
    "MembershipService/ConfigureCluster": Rule(ADMIN, CLUSTER, audited=True),
    "QueueService/GetQueueSettings": Rule(READERS, QUEUES),
    "QueueService/ListQueueSettings": Rule(READERS, QUEUES),
    "QueueService/UpdateQueueSettings": Rule(ADMIN, QUEUES, audited=True),
    "TypeService/GetTypeSettings": Rule(READERS, TENANT),
    "TypeService/ListTypeSettings": Rule(READERS, TENANT),
    "TypeService/UpdateTypeSettings": Rule(ADMIN, TENANT, audited=True),
    "TenantService/GetTenantSettings": Rule(READERS, TENANT),
    "TenantService/GetHoldings": Rule(READERS, TENANT),
    "TenantService/ListUsage": Rule(READERS, TENANT),
    "TenantService/ListTenantSettings": Rule(READERS, CLUSTER),
    "TenantService/ListClusterUsage": Rule(READERS, CLUSTER),
    "TenantService/UpdateTenantSettings": Rule(ADMIN, CLUSTER, audited=True),
}
