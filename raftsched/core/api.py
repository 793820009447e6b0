"""All that the gateway may import from `core`.

These are the requests that it sends to a group's leader, the records that come back, and the pure
functions that build or read them. Nothing here opens a store or applies a command, so the gateway
can reach the state only through the node.
"""

from raftsched.core.backup.restore import Restore, RestoreAction, RestorePhase, RestoreProgress
from raftsched.core.catalog.alerts import (
    DeleteWebhook,
    ListAlerts,
    ListWebhooks,
    PutWebhook,
    SetWebhook,
    TestWebhooks,
    Webhook,
    WebhookFormat,
)
from raftsched.core.catalog.apps import AppTraits, ReportRelease
from raftsched.core.catalog.audit import (
    AnnounceCall,
    AppendAudit,
    AuditEntry,
    ListAudit,
    ListPendingCalls,
    SettleCalls,
    pending_call_name,
)
from raftsched.core.catalog.cluster_map import CATALOG, ClusterMap, ClusterPolicy, NodeId, Placement
from raftsched.core.catalog.machine import CatalogWrite
from raftsched.core.catalog.records import CatalogCommand, RecordKind, RecordName
from raftsched.core.catalog.settings import (
    QUEUES,
    TENANTS,
    TYPES,
    Defaults,
    Limits,
    QueueSettings,
    Rate,
)
from raftsched.core.catalog.settings_commands import SetQueue, SetTenant, Settings, SetType
from raftsched.core.catalog.tokens import TOKENS, CreateToken, ListTokens, RevokeToken, Token
from raftsched.core.durable.commands import (
    ORIGIN_DIGITS,
    Action,
    Begin,
    ConfirmChild,
    JoinChildren,
    JournalWrite,
    MakeChildren,
    Receive,
    ReservedChild,
    SendSignal,
    Sleep,
    StartChild,
    StepTry,
    WriteJournal,
    Written,
)
from raftsched.core.durable.positions import Positions
from raftsched.core.durable.queries import ReadAwaitedChildren, ReadJournal
from raftsched.core.durable.records import AwaitedEntry, Durable, Entry, EntryKind, EntryStatus
from raftsched.core.durable.writes import NO_ROOM
from raftsched.core.finding.by_time import POSITION_DIGITS
from raftsched.core.finding.error_groups import GROUP_ID
from raftsched.core.finding.overview import ErrorGroup, ListErrorGroups, ListTenants, ReadTime
from raftsched.core.limits.fairness import Rotation, WorkClass
from raftsched.core.limits.usage import ListUsage
from raftsched.core.machine.requests import Mark, Refusal, Request
from raftsched.core.monitoring.activity import ACTIVITY_COUNTERS, Activity
from raftsched.core.monitoring.logs import ReadLogs, matching_lines
from raftsched.core.monitoring.queries import (
    MAX_BLOCKERS_LISTED,
    LimitHolders,
    ReadBlockers,
    ReadHolders,
)
from raftsched.core.monitoring.queue_scans import Backlog
from raftsched.core.ordering.edits import is_subject as is_subject_to_order
from raftsched.core.ordering.queries import KeyFront, OrderSummary, ReadKeyFront
from raftsched.core.ordering.refusals import RefusedKeys
from raftsched.core.schedules.commands import (
    ChangeResult,
    ChangeSchedule,
    PutEffect,
    PutSchedules,
    ScheduleAction,
    ScheduleToPut,
)
from raftsched.core.schedules.queries import GetSchedule, ListRuns, ListSchedules, SchedulePage
from raftsched.core.schedules.records import (
    Misfire,
    Overlap,
    ScheduleRecord,
    SkippedTicks,
    SkipReason,
    StoredDefinition,
    decode_definition,
)
from raftsched.core.schedules.run_names import run_cause_of
from raftsched.core.tasks.bulk import BulkStep, ChangeMatching
from raftsched.core.tasks.commands import (
    ChangeTasks,
    Complete,
    NewLinks,
    Operation,
    OutboxRow,
    Report,
    Submission,
    Submit,
    SubmitOutcome,
    TaskSnapshot,
)
from raftsched.core.tasks.counters import Usage, add_counters
from raftsched.core.tasks.defaults import (
    NO_DEFAULTS,
    unset_bits,
    unset_fields,
    with_defaults,
)
from raftsched.core.tasks.queries import (
    SEARCH_FIELDS_IN_FORMAT_1,
    CheckLeases,
    CountQueues,
    GetSnapshots,
    GetStates,
    SearchTasks,
    Sort,
    TaskPage,
)
from raftsched.core.tasks.records import FINISHED, Attempt, Outcome, State
from raftsched.core.tasks.spec import (
    ChosenOptions,
    Handling,
    Lane,
    Mode,
    ModeKind,
    Priority,
    Spec,
    StepFailure,
    decode_spec,
    lane_of,
)
from raftsched.core.workflows.commands import (
    DeleteWorkflow,
    PutWorkflows,
    WorkflowPutResult,
    WorkflowToPut,
    workflow_not_found,
)
from raftsched.core.workflows.links import Ending, EndingCounts, Links, RunInfo, StepRule
from raftsched.core.workflows.queries import (
    GetGraph,
    GetWorkflow,
    ListWorkflows,
    decode_workflow_context,
)
from raftsched.core.workflows.records import Graph, Step, Workflow, decode_graph
from raftsched.core.workflows.versions import version_for_run
