"""`Client` and `AsyncClient`.

Each call is written once, as a generator in one of the bases of `Operations` (see
`transport/steps.py`). The two clients wrap those generators and take over their signatures and
docstrings.
"""

from collections import ChainMap
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from raftsched.client.access import AccessOperations
from raftsched.client.backup.operations import BackupOperations
from raftsched.client.cluster.membership import MembershipOperations
from raftsched.client.cluster.recovery import RecoveryOperations
from raftsched.client.monitoring.operations import MonitorOperations
from raftsched.client.schedules.operations import ScheduleOperations
from raftsched.client.settings import FileName, Settings
from raftsched.client.tasks.bulk_changes import BulkOperations
from raftsched.client.tasks.finding import FindingOperations
from raftsched.client.tasks.journals import JournalOperations
from raftsched.client.tasks.new_task import SubmitHook
from raftsched.client.tasks.operations import TaskOperations
from raftsched.client.tasks.task_type import TaskTypes
from raftsched.client.tenancy.operations import TenancyOperations
from raftsched.client.transport import steps
from raftsched.client.transport.base import Transport
from raftsched.client.transport.channels import Credentials
from raftsched.client.transport.decoding import DecodingNodes
from raftsched.client.transport.grpc_transport import GrpcTransport
from raftsched.client.transport.steps import Pages, Steps
from raftsched.client.values.codecs import Codec
from raftsched.client.values.times import Seconds, seconds_of
from raftsched.client.workflows.operations import WorkflowOperations
from raftsched.errors import InvalidArgument

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT_S = 15.0


class Operations(
    TaskOperations,
    BulkOperations,
    FindingOperations,
    JournalOperations,
    RecoveryOperations,
    AccessOperations,
    MembershipOperations,
    ScheduleOperations,
    WorkflowOperations,
    TenancyOperations,
    BackupOperations,
    MonitorOperations,
):
    """Every call of the API, written as steps that either client can run."""

    _nodes: DecodingNodes

    @contextmanager
    def acting_for(
        self, task_types: TaskTypes, submit_hooks: Sequence[SubmitHook], codec: Codec | None
    ) -> Iterator[None]:
        """Within the block, apply an app's task types, submit hooks and codec."""
        before = self.task_types, self.submit_hooks, self._nodes.codec
        layers: Any = task_types, self.task_types
        self.task_types, self.submit_hooks = ChainMap(*layers), submit_hooks
        self._nodes.codec = codec or self._nodes.codec
        try:
            yield
        finally:
            self.task_types, self.submit_hooks, self._nodes.codec = before


class BaseClient:
    """The settings and connections that both clients have."""

    def __init__(
        self,
        endpoints: str | Iterable[str] | None = None,
        *,
        tenant: str | None = None,
        token: str | None = None,
        tls_ca: FileName | None = None,
        operator_cert: FileName | None = None,
        timeout: Seconds = DEFAULT_TIMEOUT_S,
        transport: Transport | None = None,
        codec: Codec | None = None,
    ) -> None:
        """Make a client. Nothing connects until the first call.

        `endpoints` are the nodes' HOST:PORT addresses, as a list or separated by commas. `tls_ca`
        is the path of the cluster's ca.crt, and turns TLS on. `operator_cert` is a directory from
        `raftctl cert operator`, and replaces both `tls_ca` and `token`. All of these and `tenant`
        default to their RAFTSCHED_* environment variables.

        `timeout` is how long a call keeps retrying, at one node after another. A `transport`
        replaces the endpoints, as in tests. A `codec` encodes what is stored, as for `App`.
        """
        self.settings = settings = Settings.resolve(endpoints, tenant, token, tls_ca, operator_cert)
        if not (timeout_s := seconds_of(timeout, "timeout")):
            raise InvalidArgument("timeout must be more than 0")
        transports: list[Transport] = [transport] if transport else []
        if transport is None:
            credentials = Credentials(settings)
            transports += [GrpcTransport(endpoint, credentials) for endpoint in settings.endpoints]
        self._nodes = DecodingNodes(transports, timeout_s)
        self._nodes.codec = codec
        self.operations = Operations(self._nodes, settings.tenant)


def _blocking(
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> Callable[Concatenate[BaseClient, P], T]:
    @wraps(operation)
    def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return steps.run(operation(self.operations, *args, **kwargs))

    return method


def _awaitable(
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> Callable[Concatenate[BaseClient, P], Coroutine[Any, Any, T]]:
    @wraps(operation)
    async def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await steps.run_async(operation(self.operations, *args, **kwargs))

    return method


def _iterator(
    operation: Callable[Concatenate[Operations, P], Pages[T]],
) -> Callable[Concatenate[BaseClient, P], Iterator[T]]:
    @wraps(operation)
    def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return steps.iterate(operation(self.operations, *args, **kwargs))

    return method


def _async_iterator(
    operation: Callable[Concatenate[Operations, P], Pages[T]],
) -> Callable[Concatenate[BaseClient, P], AsyncIterator[T]]:
    @wraps(operation)
    def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        return steps.iterate_async(operation(self.operations, *args, **kwargs))

    return method


class Client(BaseClient):
    """A blocking client for submitting and managing tasks, schedules, workflows and the cluster.

    Any number of threads may share one. A call fails over between nodes by itself, and raises a
    `RaftschedError` if it is refused or runs out of time. End with `close`, or use a `with` block.
    """

    submit = _blocking(Operations.submit_blocking)
    submit_many = _blocking(Operations.submit_many)
    submit_each = _iterator(Operations.submit_each)
    get = _blocking(Operations.get)
    get_many = _blocking(Operations.get_many)
    states = _blocking(Operations.states)
    list = _iterator(Operations.list)
    wait = _blocking(Operations.wait)
    cancel = _blocking(Operations.cancel)
    pause = _blocking(Operations.pause)
    resume = _blocking(Operations.resume)
    retry = _blocking(Operations.retry)
    reschedule = _blocking(Operations.reschedule)
    signal = _blocking(Operations.signal)
    journal = _iterator(Operations.journal)
    waiting_signals = _blocking(Operations.waiting_signals)
    dead_letters = _iterator(Operations.dead_letters)
    replay_dead_letters = _blocking(Operations.replay_dead_letters)
    purge_dead_letters = _blocking(Operations.purge_dead_letters)
    put_schedule = _blocking(Operations.put_schedule)
    put_schedules = _blocking(Operations.put_schedules)
    get_schedule = _blocking(Operations.get_schedule)
    schedules = _iterator(Operations.schedules)
    schedule_runs = _iterator(Operations.schedule_runs)
    pause_schedule = _blocking(Operations.pause_schedule)
    resume_schedule = _blocking(Operations.resume_schedule)
    delete_schedule = _blocking(Operations.delete_schedule)
    trigger_schedule = _blocking(Operations.trigger_schedule)
    backfill_schedule = _blocking(Operations.backfill_schedule)
    stop_backfill = _blocking(Operations.stop_backfill)
    cluster_status = _blocking(Operations.cluster_status)
    init_cluster = _blocking(Operations.init_cluster)
    verify_cluster = _blocking(Operations.verify_cluster)
    transfer_leadership = _blocking(Operations.transfer_leadership)
    rebalance = _blocking(Operations.rebalance)
    drain_node = _blocking(Operations.drain_node)
    cancel_drain = _blocking(Operations.cancel_drain)
    remove_node = _blocking(Operations.remove_node)
    split_partition = _blocking(Operations.split_partition)
    configure_cluster = _blocking(Operations.configure_cluster)
    wait_for_plan = _blocking(Operations.wait_for_plan)
    wait_until_settled = _blocking(Operations.wait_until_settled)
    workers = _blocking(Operations.workers)
    queues = _blocking(Operations.queues)
    set_queue = _blocking(Operations.set_queue)
    get_queue = _blocking(Operations.get_queue)
    queue_settings = _iterator(Operations.queue_settings)
    pause_queue = _blocking(Operations.pause_queue)
    resume_queue = _blocking(Operations.resume_queue)
    set_type = _blocking(Operations.set_type)
    get_type = _blocking(Operations.get_type)
    type_settings = _iterator(Operations.type_settings)
    set_tenant = _blocking(Operations.set_tenant)
    get_tenant = _blocking(Operations.get_tenant)
    tenant_settings = _iterator(Operations.tenant_settings)
    holdings = _blocking(Operations.holdings)
    usage = _iterator(Operations.usage)
    cluster_usage = _iterator(Operations.cluster_usage)
    create_token = _blocking(Operations.create_token)
    tokens = _iterator(Operations.tokens)
    revoke_token = _blocking(Operations.revoke_token)
    whoami = _blocking(Operations.whoami)
    audit_entries = _iterator(Operations.audit_entries)
    cancel_matching = _blocking(Operations.cancel_matching)
    retry_matching = _blocking(Operations.retry_matching)
    replay_matching = _blocking(Operations.replay_matching)
    purge_matching = _blocking(Operations.purge_matching)
    dead_letter_summary = _blocking(Operations.dead_letter_summary)
    tenants = _iterator(Operations.tenants)
    back_up = _blocking(Operations.back_up)
    restore = _blocking(Operations.restore)
    plan_recovery = _blocking(Operations.plan_recovery)
    recover_cluster = _blocking(Operations.recover_cluster)
    put_workflow = _blocking(Operations.put_workflow)
    put_workflows = _blocking(Operations.put_workflows)
    get_workflow = _blocking(Operations.get_workflow)
    workflows = _iterator(Operations.workflows)
    delete_workflow = _blocking(Operations.delete_workflow)
    run_workflow = _blocking(Operations.run_workflow)
    get_workflow_run = _blocking(Operations.get_workflow_run)
    workflow_runs = _iterator(Operations.workflow_runs)
    explain = _blocking(Operations.explain)
    logs = _iterator(Operations.logs)
    forecast = _blocking(Operations.forecast)
    alerts = _blocking(Operations.alerts)
    put_webhook = _blocking(Operations.put_webhook)
    webhooks = _blocking(Operations.webhooks)
    delete_webhook = _blocking(Operations.delete_webhook)
    test_webhooks = _blocking(Operations.test_webhooks)

    def close(self) -> None:
        """Close the connections. Calls in progress, and later ones, raise Unavailable."""
        self._nodes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """`Client` for asyncio: await its methods, and use `async for` with those that iterate.

    Any number of event loops may share one. End with `close`, or use an `async with` block.
    """

    submit = _awaitable(Operations.submit)
    submit_many = _awaitable(Operations.submit_many)
    submit_each = _async_iterator(Operations.submit_each)
    get = _awaitable(Operations.get)
    get_many = _awaitable(Operations.get_many)
    states = _awaitable(Operations.states)
    list = _async_iterator(Operations.list)
    wait = _awaitable(Operations.wait)
    cancel = _awaitable(Operations.cancel)
    pause = _awaitable(Operations.pause)
    resume = _awaitable(Operations.resume)
    retry = _awaitable(Operations.retry)
    reschedule = _awaitable(Operations.reschedule)
    signal = _awaitable(Operations.signal)
    journal = _async_iterator(Operations.journal)
    waiting_signals = _awaitable(Operations.waiting_signals)
    dead_letters = _async_iterator(Operations.dead_letters)
    replay_dead_letters = _awaitable(Operations.replay_dead_letters)
    purge_dead_letters = _awaitable(Operations.purge_dead_letters)
    put_schedule = _awaitable(Operations.put_schedule)
    put_schedules = _awaitable(Operations.put_schedules)
    get_schedule = _awaitable(Operations.get_schedule)
    schedules = _async_iterator(Operations.schedules)
    schedule_runs = _async_iterator(Operations.schedule_runs)
    pause_schedule = _awaitable(Operations.pause_schedule)
    resume_schedule = _awaitable(Operations.resume_schedule)
    delete_schedule = _awaitable(Operations.delete_schedule)
    trigger_schedule = _awaitable(Operations.trigger_schedule)
    backfill_schedule = _awaitable(Operations.backfill_schedule)
    stop_backfill = _awaitable(Operations.stop_backfill)
    cluster_status = _awaitable(Operations.cluster_status)
    init_cluster = _awaitable(Operations.init_cluster)
    verify_cluster = _awaitable(Operations.verify_cluster)
    transfer_leadership = _awaitable(Operations.transfer_leadership)
    rebalance = _awaitable(Operations.rebalance)
    drain_node = _awaitable(Operations.drain_node)
    cancel_drain = _awaitable(Operations.cancel_drain)
    remove_node = _awaitable(Operations.remove_node)
    split_partition = _awaitable(Operations.split_partition)
    configure_cluster = _awaitable(Operations.configure_cluster)
    wait_for_plan = _awaitable(Operations.wait_for_plan)
    wait_until_settled = _awaitable(Operations.wait_until_settled)
    workers = _awaitable(Operations.workers)
    queues = _awaitable(Operations.queues)
    set_queue = _awaitable(Operations.set_queue)
    get_queue = _awaitable(Operations.get_queue)
    queue_settings = _async_iterator(Operations.queue_settings)
    pause_queue = _awaitable(Operations.pause_queue)
    resume_queue = _awaitable(Operations.resume_queue)
    set_type = _awaitable(Operations.set_type)
    get_type = _awaitable(Operations.get_type)
    type_settings = _async_iterator(Operations.type_settings)
    set_tenant = _awaitable(Operations.set_tenant)
    get_tenant = _awaitable(Operations.get_tenant)
    tenant_settings = _async_iterator(Operations.tenant_settings)
    holdings = _awaitable(Operations.holdings)
    usage = _async_iterator(Operations.usage)
    cluster_usage = _async_iterator(Operations.cluster_usage)
    create_token = _awaitable(Operations.create_token)
    tokens = _async_iterator(Operations.tokens)
    revoke_token = _awaitable(Operations.revoke_token)
    whoami = _awaitable(Operations.whoami)
    audit_entries = _async_iterator(Operations.audit_entries)
    cancel_matching = _awaitable(Operations.cancel_matching)
    retry_matching = _awaitable(Operations.retry_matching)
    replay_matching = _awaitable(Operations.replay_matching)
    purge_matching = _awaitable(Operations.purge_matching)
    dead_letter_summary = _awaitable(Operations.dead_letter_summary)
    tenants = _async_iterator(Operations.tenants)
    back_up = _awaitable(Operations.back_up)
    restore = _awaitable(Operations.restore)
    plan_recovery = _awaitable(Operations.plan_recovery)
    recover_cluster = _awaitable(Operations.recover_cluster)
    put_workflow = _awaitable(Operations.put_workflow)
    put_workflows = _awaitable(Operations.put_workflows)
    get_workflow = _awaitable(Operations.get_workflow)
    workflows = _async_iterator(Operations.workflows)
    delete_workflow = _awaitable(Operations.delete_workflow)
    run_workflow = _awaitable(Operations.run_workflow)
    get_workflow_run = _awaitable(Operations.get_workflow_run)
    workflow_runs = _async_iterator(Operations.workflow_runs)
    explain = _awaitable(Operations.explain)
    logs = _async_iterator(Operations.logs)
    forecast = _awaitable(Operations.forecast)
    alerts = _awaitable(Operations.alerts)
    put_webhook = _awaitable(Operations.put_webhook)
    webhooks = _awaitable(Operations.webhooks)
    delete_webhook = _awaitable(Operations.delete_webhook)
    test_webhooks = _awaitable(Operations.test_webhooks)

    async def close(self) -> None:
        """Close the connections. Calls in progress, and later ones, raise Unavailable."""
        self._nodes.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
