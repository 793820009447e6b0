"""Looks up the limits, weights and queue settings that decide when tasks may start."""

from collections.abc import Iterable, Iterator

from raftsched.core.catalog.records import RecordName
from raftsched.core.catalog.settings import (
    QUEUES,
    TENANTS,
    TYPES,
    Limits,
    QueueSettings,
    TenantSettings,
    TypeSettings,
)
from raftsched.core.limits.fairness import Path
from raftsched.core.limits.permits.messages import Flow, Scope, scopes_of
from raftsched.core.tasks.commands import Submission
from raftsched.core.tasks.spec import Spec, decode_spec
from raftsched.limits import DEFAULT_LATENESS_BUDGET_US
from raftsched.node.cluster.settings_cache import SettingsCache

_PLAIN_TENANT, _PLAIN_QUEUE, _PLAIN_TYPE = TenantSettings(), QueueSettings(), TypeSettings()


class DispatchPolicy:
    """A view of the settings cache, with defaults filled in. The cache must be loaded."""

    def __init__(self, settings: SettingsCache) -> None:
        self._settings = settings
        self._limited_types: tuple[object, list[RecordName]] = (
            None,
            [],
        )  # as of a version

    def queue(self, tenant: str, queue: str) -> QueueSettings:
        return self._settings.of(QUEUES).get((tenant, queue), _PLAIN_QUEUE)

    def lateness_budget_us(self, tenant: str, queue: str) -> int:
        return self.queue(tenant, queue).lateness_budget_us or DEFAULT_LATENESS_BUDGET_US

    def limits_on(self, tenant: str, scope: Scope) -> Limits:
        return self._of(tenant, scope).limits

    def limited_scopes(self, tenant: str, flow: Flow) -> list[Scope]:
        return [scope for scope in scopes_of(flow) if self._of(tenant, scope).limits]

    def is_limited(self, tenant: str, queue: str, task_type: str) -> bool:
        """Whether a limit applies. Such a task is leased only when it can start at once."""
        own = self.queue(tenant, queue)
        return bool(
            own.key_limits
            or own.limits
            or self.limits_on(tenant, ("", ""))
            or self.limits_on(tenant, ("", task_type))
        )

    def is_ordered(self, spec: Spec) -> bool:
        """Whether the next task of a key may be waiting for the end of a task with this spec."""
        return spec.keyed and self.queue(spec.tenant, spec.queue).ordered

    def ordered_ids(self, specs: list[bytes], tasks: list[Submission]) -> set[str]:
        """The ids of the submitted tasks that must keep their order."""
        ordered = [self.is_ordered(decode_spec(each)) for each in specs]
        return {task.id for task in tasks if ordered[task.spec]} if any(ordered) else set()

    def is_unhindered(self, tenant: str, queue: str) -> bool:
        """Whether no pause and no limit applies to the queue. Some of its types may have limits."""
        own = self.queue(tenant, queue)
        return not (own.paused or own.limits or own.key_limits or self.limits_on(tenant, ("", "")))

    def limited_types(self) -> list[RecordName]:
        """The tenant and name of each type that has a limit."""
        if self._limited_types[0] != self._settings.version:
            names = [name for name, each in self._settings.of(TYPES).items() if each.limits]
            self._limited_types = self._settings.version, names
        return self._limited_types[1]

    def weight_of(self, path: Path) -> int:
        match path:
            case (tenant, _, _, task_type):
                return self._of(tenant, ("", task_type)).weight
            case (tenant, queue):
                return self.queue(tenant, queue).weight
        return self._of(path[0], ("", "")).weight

    def _of(self, tenant: str, scope: Scope) -> TenantSettings | QueueSettings | TypeSettings:
        queue, task_type = scope
        if queue:
            return self.queue(tenant, queue)
        if task_type:
            return self._settings.of(TYPES).get((tenant, task_type), _PLAIN_TYPE)
        return self._settings.of(TENANTS).get((tenant,), _PLAIN_TENANT)


def changed_scopes(changed: Iterable[tuple[str, RecordName]]) -> Iterator[tuple[str, Scope]]:
    """The tenant and scope of each changed record that can hold limits."""
    for kind, name in changed:
        if kind == TENANTS.name:
            yield name[0], ("", "")
        elif kind == QUEUES.name:
            yield name[0], (name[1], "")
        elif kind == TYPES.name:
            yield name[0], ("", name[1])
