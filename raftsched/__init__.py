"""A replicated task scheduler that is its own database.

Start with `App` to define and submit tasks, `Worker` to run them, and `Client` or `AsyncClient` to
read and manage them. `raftsched.testing` runs all of this inside a test.

The names are imported on first use, so that `import raftsched` and `raftctl --help` stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_EXPORTS = {
    "app": ["App"],
    "task_functions": ["BatchFunction", "Submitter", "TaskFunction"],
    "client.access": ["AuditEntry", "Token"],
    "client.backup.files": ["BackedUpGroup", "Backup", "verify_backup"],
    "client.tasks.bulk_changes": ["BulkTally"],
    "client.tasks.finding": ["DeadLetterGroup"],
    "client.tasks.journals": ["JournalEntry", "WaitingSignal"],
    "client.clients": ["AsyncClient", "Client"],
    "client.encryption": ["Encryption"],
    "client.values.codecs": ["Codec"],
    "client.enums": [
        "Backoff",
        "EntryKind",
        "EntryStatus",
        "OnDeadLetter",
        "Misfire",
        "Outcome",
        "Overlap",
        "Priority",
        "PutEffect",
        "RunCause",
        "ScheduleState",
        "SkipReason",
        "Sort",
        "State",
        "StepFailure",
        "StepRule",
        "WaitReason",
        "WebhookFormat",
    ],
    "client.transport.items": ["BatchError", "Refusal"],
    "client.cluster.membership": ["MovePlan"],
    "client.monitoring.records": [
        "Alert",
        "AttemptLog",
        "Explanation",
        "Forecast",
        "ForecastStep",
        "QueueForecast",
        "Webhook",
    ],
    "client.schedules.new_schedule": ["NewSchedule", "ScheduleOptions"],
    "client.tasks.new_task": ["NewTask"],
    "client.workflows.new_workflow": ["NewWorkflow", "Step", "StepOptions"],
    "client.tasks.options": ["RunOptions", "SubmitOptions"],
    "client.cluster.recovery": ["LostGroup", "LostNode", "RecoveryPlan"],
    "client.schedules.records": [
        "LastRun",
        "LastSkip",
        "PutScheduleResult",
        "Schedule",
        "ScheduleRun",
    ],
    "client.cluster.status": [
        "ClusterPolicy",
        "ClusterStatus",
        "GroupStatus",
        "GroupVerification",
        "DominantKey",
        "Move",
        "Split",
        "NodeStatus",
        "QueueStatus",
        "ReplicaStatus",
        "Verification",
        "WorkerStatus",
    ],
    "client.tasks.records": [
        "Attempt",
        "AwaitedEntry",
        "JournalSummary",
        "Progress",
        "RunDetails",
        "Task",
        "TaskCancelled",
        "TaskError",
        "TaskExpired",
        "TaskFailed",
        "TaskNotFinished",
        "TaskSkipped",
    ],
    "client.tenancy.records": [
        "Holdings",
        "QueueSettings",
        "TenantSettings",
        "TypeSettings",
        "Usage",
    ],
    "client.transport.base": ["Transport"],
    "client.workflows.records": ["PutWorkflowResult", "Workflow", "WorkflowRun"],
    "errors": [
        "AlreadyExists",
        "FailedPrecondition",
        "InvalidArgument",
        "NotFound",
        "OutcomeUnknown",
        "PermissionDenied",
        "QuotaExceeded",
        "RaftschedError",
        "ResourceExhausted",
        "Unauthenticated",
        "Unavailable",
        "VersionConflict",
    ],
    "tokens": ["Role"],
    "worker": ["Context", "PermanentError", "RunContext", "Snooze", "Worker", "context"],
    "worker.durable.exceptions": [
        "Cancelled",
        "DurableError",
        "Restart",
        "StepFailed",
        "Suspended",
    ],
    "worker.durable.waits": ["Child"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:
    # The same list, for type checkers and editors. A test keeps the two equal.
    from raftsched import outbox as outbox
    from raftsched import testing as testing
    from raftsched.app import App as App
    from raftsched.client.access import AuditEntry as AuditEntry
    from raftsched.client.access import Token as Token
    from raftsched.client.backup.files import BackedUpGroup as BackedUpGroup
    from raftsched.client.backup.files import Backup as Backup
    from raftsched.client.backup.files import verify_backup as verify_backup
    from raftsched.client.clients import AsyncClient as AsyncClient
    from raftsched.client.clients import Client as Client
    from raftsched.client.cluster.membership import MovePlan as MovePlan
    from raftsched.client.cluster.recovery import LostGroup as LostGroup
    from raftsched.client.cluster.recovery import LostNode as LostNode
    from raftsched.client.cluster.recovery import RecoveryPlan as RecoveryPlan
    from raftsched.client.cluster.status import ClusterPolicy as ClusterPolicy
    from raftsched.client.cluster.status import ClusterStatus as ClusterStatus
    from raftsched.client.cluster.status import DominantKey as DominantKey
    from raftsched.client.cluster.status import GroupStatus as GroupStatus
    from raftsched.client.cluster.status import GroupVerification as GroupVerification
    from raftsched.client.cluster.status import Move as Move
    from raftsched.client.cluster.status import NodeStatus as NodeStatus
    from raftsched.client.cluster.status import QueueStatus as QueueStatus
    from raftsched.client.cluster.status import ReplicaStatus as ReplicaStatus
    from raftsched.client.cluster.status import Split as Split
    from raftsched.client.cluster.status import Verification as Verification
    from raftsched.client.cluster.status import WorkerStatus as WorkerStatus
    from raftsched.client.encryption import Encryption as Encryption
    from raftsched.client.enums import Backoff as Backoff
    from raftsched.client.enums import EntryKind as EntryKind
    from raftsched.client.enums import EntryStatus as EntryStatus
    from raftsched.client.enums import Misfire as Misfire
    from raftsched.client.enums import OnDeadLetter as OnDeadLetter
    from raftsched.client.enums import Outcome as Outcome
    from raftsched.client.enums import Overlap as Overlap
    from raftsched.client.enums import Priority as Priority
    from raftsched.client.enums import PutEffect as PutEffect
    from raftsched.client.enums import RunCause as RunCause
    from raftsched.client.enums import ScheduleState as ScheduleState
    from raftsched.client.enums import SkipReason as SkipReason
    from raftsched.client.enums import Sort as Sort
    from raftsched.client.enums import State as State
    from raftsched.client.enums import StepFailure as StepFailure
    from raftsched.client.enums import StepRule as StepRule
    from raftsched.client.enums import WaitReason as WaitReason
    from raftsched.client.enums import WebhookFormat as WebhookFormat
    from raftsched.client.monitoring.records import Alert as Alert
    from raftsched.client.monitoring.records import AttemptLog as AttemptLog
    from raftsched.client.monitoring.records import Explanation as Explanation
    from raftsched.client.monitoring.records import Forecast as Forecast
    from raftsched.client.monitoring.records import ForecastStep as ForecastStep
    from raftsched.client.monitoring.records import QueueForecast as QueueForecast
    from raftsched.client.monitoring.records import Webhook as Webhook
    from raftsched.client.schedules.new_schedule import NewSchedule as NewSchedule
    from raftsched.client.schedules.new_schedule import ScheduleOptions as ScheduleOptions
    from raftsched.client.schedules.records import LastRun as LastRun
    from raftsched.client.schedules.records import LastSkip as LastSkip
    from raftsched.client.schedules.records import PutScheduleResult as PutScheduleResult
    from raftsched.client.schedules.records import Schedule as Schedule
    from raftsched.client.schedules.records import ScheduleRun as ScheduleRun
    from raftsched.client.tasks.bulk_changes import BulkTally as BulkTally
    from raftsched.client.tasks.finding import DeadLetterGroup as DeadLetterGroup
    from raftsched.client.tasks.journals import JournalEntry as JournalEntry
    from raftsched.client.tasks.journals import WaitingSignal as WaitingSignal
    from raftsched.client.tasks.new_task import NewTask as NewTask
    from raftsched.client.tasks.options import RunOptions as RunOptions
    from raftsched.client.tasks.options import SubmitOptions as SubmitOptions
    from raftsched.client.tasks.records import Attempt as Attempt
    from raftsched.client.tasks.records import AwaitedEntry as AwaitedEntry
    from raftsched.client.tasks.records import JournalSummary as JournalSummary
    from raftsched.client.tasks.records import Progress as Progress
    from raftsched.client.tasks.records import RunDetails as RunDetails
    from raftsched.client.tasks.records import Task as Task
    from raftsched.client.tasks.records import TaskCancelled as TaskCancelled
    from raftsched.client.tasks.records import TaskError as TaskError
    from raftsched.client.tasks.records import TaskExpired as TaskExpired
    from raftsched.client.tasks.records import TaskFailed as TaskFailed
    from raftsched.client.tasks.records import TaskNotFinished as TaskNotFinished
    from raftsched.client.tasks.records import TaskSkipped as TaskSkipped
    from raftsched.client.tenancy.records import Holdings as Holdings
    from raftsched.client.tenancy.records import QueueSettings as QueueSettings
    from raftsched.client.tenancy.records import TenantSettings as TenantSettings
    from raftsched.client.tenancy.records import TypeSettings as TypeSettings
    from raftsched.client.tenancy.records import Usage as Usage
    from raftsched.client.transport.base import Transport as Transport
    from raftsched.client.transport.items import BatchError as BatchError
    from raftsched.client.transport.items import Refusal as Refusal
    from raftsched.client.values.codecs import Codec as Codec
    from raftsched.client.workflows.new_workflow import NewWorkflow as NewWorkflow
    from raftsched.client.workflows.new_workflow import Step as Step
    from raftsched.client.workflows.new_workflow import StepOptions as StepOptions
    from raftsched.client.workflows.records import PutWorkflowResult as PutWorkflowResult
    from raftsched.client.workflows.records import Workflow as Workflow
    from raftsched.client.workflows.records import WorkflowRun as WorkflowRun
    from raftsched.errors import AlreadyExists as AlreadyExists
    from raftsched.errors import FailedPrecondition as FailedPrecondition
    from raftsched.errors import InvalidArgument as InvalidArgument
    from raftsched.errors import NotFound as NotFound
    from raftsched.errors import OutcomeUnknown as OutcomeUnknown
    from raftsched.errors import PermissionDenied as PermissionDenied
    from raftsched.errors import QuotaExceeded as QuotaExceeded
    from raftsched.errors import RaftschedError as RaftschedError
    from raftsched.errors import ResourceExhausted as ResourceExhausted
    from raftsched.errors import Unauthenticated as Unauthenticated
    from raftsched.errors import Unavailable as Unavailable
    from raftsched.errors import VersionConflict as VersionConflict
    from raftsched.task_functions import BatchFunction as BatchFunction
    from raftsched.task_functions import Submitter as Submitter
    from raftsched.task_functions import TaskFunction as TaskFunction
    from raftsched.tokens import Role as Role
    from raftsched.worker import Context as Context
    from raftsched.worker import PermanentError as PermanentError
    from raftsched.worker import RunContext as RunContext
    from raftsched.worker import Snooze as Snooze
    from raftsched.worker import Worker as Worker
    from raftsched.worker import context as context
    from raftsched.worker.durable.exceptions import Cancelled as Cancelled
    from raftsched.worker.durable.exceptions import DurableError as DurableError
    from raftsched.worker.durable.exceptions import Restart as Restart
    from raftsched.worker.durable.exceptions import StepFailed as StepFailed
    from raftsched.worker.durable.exceptions import Suspended as Suspended
    from raftsched.worker.durable.waits import Child as Child
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name in ("outbox", "testing"):
            return import_module(f"raftsched.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'raftsched' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"raftsched.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return [*__all__, "outbox", "testing"]
