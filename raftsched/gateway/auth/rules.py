"""The table of who may make each call. A call that has no row in `RULES` is refused."""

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
    """What a caller's token must cover for a call."""

    CLUSTER = auto()  # every tenant and queue
    TENANT = auto()  # the request's tenants, with all their queues
    QUEUES = auto()  # the request's tenants; the service must check `call.access.queues`
    CALLER = auto()  # nothing, since the answer holds nothing of any other caller


CLUSTER, TENANT, QUEUES, CALLER = Scope


@dataclass(frozen=True)
class AccessRule:
    roles: tuple[Role, ...]
    scope: Scope
    audited: bool = False
    # Tells from the response whether anything changed. If nothing did, the call is not audited.
    changed: Callable[[Any], bool] = lambda response: True
    # The call is a long poll, which must end if its token expires or is revoked.
    waits: bool = False
    # Finds the tenants that a request names. For a stream, it gets the first message.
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
    """Whether a put changed anything. Workers repeat theirs at every start, mostly to no effect."""
    return any(each.effect in (PUT_EFFECT_CREATED, PUT_EFFECT_UPDATED) for each in response.results)


RULES = {
    "TaskService/SubmitTask": AccessRule(PRODUCERS, QUEUES),
    "TaskService/SubmitTasks": AccessRule(PRODUCERS, QUEUES),
    "TaskService/GetTask": AccessRule(READERS, QUEUES),
    "TaskService/GetTasks": AccessRule(READERS, QUEUES),
    "TaskService/ListTasks": AccessRule(READERS, QUEUES),
    "TaskService/WaitTask": AccessRule(READERS, QUEUES, waits=True),
    "TaskService/CancelTask": AccessRule(PRODUCERS, QUEUES),
    "TaskService/PauseTask": AccessRule(PRODUCERS, QUEUES),
    "TaskService/ResumeTask": AccessRule(PRODUCERS, QUEUES),
    "TaskService/RescheduleTask": AccessRule(PRODUCERS, QUEUES),
    "TaskService/RetryTask": AccessRule(PRODUCERS, QUEUES),
    "TaskService/GetLedSlots": AccessRule(EVERYONE, CALLER),
    "DeadLetterService/ListDeadLetterGroups": AccessRule(READERS, QUEUES),
    "DeadLetterService/ReplayDeadLetters": AccessRule(PRODUCERS, QUEUES),
    "DeadLetterService/PurgeDeadLetters": AccessRule(ADMIN, QUEUES, audited=True),
    "ScheduleService/PutSchedule": AccessRule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/PutSchedules": AccessRule(PRODUCERS, TENANT, audited=True, changed=_any_put),
    "ScheduleService/GetSchedule": AccessRule(READERS, TENANT),
    "ScheduleService/ListSchedules": AccessRule(READERS, TENANT),
    "ScheduleService/ListScheduleRuns": AccessRule(READERS, TENANT),
    "ScheduleService/PauseSchedule": AccessRule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/ResumeSchedule": AccessRule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/DeleteSchedule": AccessRule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/TriggerSchedule": AccessRule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/BackfillSchedule": AccessRule(PRODUCERS, TENANT, audited=True),
    "ScheduleService/StopBackfill": AccessRule(PRODUCERS, TENANT, audited=True),
    # It changes no schedule. The calls that it leads to are audited.
    "AppService/ReportRelease": AccessRule(PRODUCERS, TENANT),
    "WorkerService/Work": AccessRule(
        WORKERS, QUEUES, tenants=lambda r: _worker_tenants(r.hello.worker)
    ),
    "WorkerService/LeaseTasks": AccessRule(
        WORKERS, QUEUES, waits=True, tenants=lambda r: _worker_tenants(r.worker)
    ),
    "WorkerService/Heartbeat": AccessRule(WORKERS, QUEUES, tenants=_worker_tenants),
    "WorkerService/CompleteTasks": AccessRule(WORKERS, QUEUES, tenants=_worker_tenants),
    # Starting a child also takes the role that submitting it would, which the service checks.
    "JournalService/WriteJournal": AccessRule(WORKERS, QUEUES, tenants=_worker_tenants),
    # A caller that may not read tasks must hold the task's lease, which the service checks.
    "JournalService/ReadJournal": AccessRule(EVERYONE, QUEUES),
    "JournalService/SignalTask": AccessRule(PRODUCERS, QUEUES),
    "WorkflowService/PutWorkflows": AccessRule(PRODUCERS, TENANT, audited=True, changed=_any_put),
    "WorkflowService/GetWorkflow": AccessRule(READERS, TENANT),
    "WorkflowService/ListWorkflows": AccessRule(READERS, TENANT),
    "WorkflowService/DeleteWorkflow": AccessRule(PRODUCERS, TENANT, audited=True),
    "WorkflowService/StartWorkflowRun": AccessRule(PRODUCERS, TENANT),
    "WorkflowService/GetWorkflowRun": AccessRule(READERS, TENANT),
    "WorkerService/ListWorkers": AccessRule(READERS, TENANT),
    "MonitorService/ExplainTask": AccessRule(READERS, QUEUES),
    "MonitorService/ListLogs": AccessRule(READERS, QUEUES),
    "MonitorService/GetActivity": AccessRule(READERS, TENANT),
    "MonitorService/GetForecast": AccessRule(READERS, QUEUES),
    "AlertService/ListAlerts": AccessRule(READERS, QUEUES),
    "AlertService/PutWebhook": AccessRule(ADMIN, CLUSTER, audited=True),
    "AlertService/ListWebhooks": AccessRule(ADMIN, CLUSTER),
    "AlertService/DeleteWebhook": AccessRule(ADMIN, CLUSTER, audited=True),
    "AlertService/TestWebhooks": AccessRule(ADMIN, CLUSTER, audited=True),
    # The service also requires an admin for a purge.
    "BulkService/ChangeTasks": AccessRule(
        PRODUCERS, TENANT, audited=True, changed=lambda step: step.changed_count > 0
    ),
    "BackupService/BeginBackup": AccessRule(ADMIN, CLUSTER, audited=True),
    "BackupService/ReadBlock": AccessRule(ADMIN, CLUSTER),
    "BackupService/BeginRestore": AccessRule(ADMIN, CLUSTER, audited=True),
    "BackupService/LoadBlock": AccessRule(ADMIN, CLUSTER),
    "BackupService/FinishRestore": AccessRule(ADMIN, CLUSTER, audited=True),
    "RecoveryService/RecoverCluster": AccessRule(ADMIN, CLUSTER, audited=True),
    "AccessService/CreateToken": AccessRule(ADMIN, CLUSTER, audited=True),
    "AccessService/ListTokens": AccessRule(ADMIN, CLUSTER),
    "AccessService/RevokeToken": AccessRule(ADMIN, CLUSTER, audited=True),
    "AccessService/GetCaller": AccessRule(EVERYONE, CALLER),
    "AccessService/ListAuditEntries": AccessRule(ADMIN, CLUSTER),
    "ClusterService/InitCluster": AccessRule(ADMIN, CLUSTER, audited=True),
    # This needs the whole cluster's scope, since log positions show how busy other tenants are.
    "ClusterService/GetClusterStatus": AccessRule(READERS, CLUSTER),
    "ClusterService/TransferLeadership": AccessRule(ADMIN, CLUSTER, audited=True),
    "ClusterService/VerifyCluster": AccessRule(ADMIN, CLUSTER),
    "ClusterService/ListQueues": AccessRule(READERS, QUEUES),
    "MembershipService/Rebalance": AccessRule(ADMIN, CLUSTER, audited=True),
    "MembershipService/DrainNode": AccessRule(ADMIN, CLUSTER, audited=True),
    "MembershipService/CancelDrain": AccessRule(ADMIN, CLUSTER, audited=True),
    "MembershipService/RemoveNode": AccessRule(ADMIN, CLUSTER, audited=True),
    "MembershipService/SplitPartition": AccessRule(ADMIN, CLUSTER, audited=True),
    "MembershipService/ConfigureCluster": AccessRule(ADMIN, CLUSTER, audited=True),
    "QueueService/GetQueueSettings": AccessRule(READERS, QUEUES),
    "QueueService/ListQueueSettings": AccessRule(READERS, QUEUES),
    "QueueService/UpdateQueueSettings": AccessRule(ADMIN, QUEUES, audited=True),
    "TypeService/GetTypeSettings": AccessRule(READERS, TENANT),
    "TypeService/ListTypeSettings": AccessRule(READERS, TENANT),
    "TypeService/UpdateTypeSettings": AccessRule(ADMIN, TENANT, audited=True),
    # The service lists only what the caller's token covers.
    "TenantService/ListTenants": AccessRule(READERS, CALLER),
    "TenantService/GetTenantSettings": AccessRule(READERS, TENANT),
    "TenantService/GetHoldings": AccessRule(READERS, TENANT),
    "TenantService/ListUsage": AccessRule(READERS, TENANT),
    "TenantService/ListTenantSettings": AccessRule(READERS, CLUSTER),
    "TenantService/ListClusterUsage": AccessRule(READERS, CLUSTER),
    "TenantService/UpdateTenantSettings": AccessRule(ADMIN, CLUSTER, audited=True),
}
