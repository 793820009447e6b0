"""The commands that change the settings of tenants, queues and task types.

Each copies the named `fields`, such as "limits.rate", from its `settings`, or all fields if that is
None. It answers with the resulting settings and their version.
"""

from typing import Any, TypeVar

from msgspec import structs

from raftsched import limits
from raftsched.core.catalog.records import CatalogCommand, Edit, RecordKind, RecordName
from raftsched.core.catalog.settings import (
    QUEUES,
    TENANTS,
    TYPES,
    QueueSettings,
    TenantSettings,
    TypeSettings,
)
from raftsched.errors import FailedPrecondition, InvalidArgument, VersionConflict

Settings = TypeVar("Settings", TenantSettings, QueueSettings, TypeSettings)

_SINCE_FORMAT_2 = frozenset({"ordered", "passes_dead_letters"})  # of a queue's settings


class SetTenant(CatalogCommand[tuple[TenantSettings, int]], tag="tenant.set"):
    name: RecordName
    settings: TenantSettings
    fields: list[str] | None = None
    expected_version: int = 0

    def apply(self, edit: Edit) -> tuple[TenantSettings, int]:
        return _set(edit, TENANTS, self.settings, self)


class SetQueue(CatalogCommand[tuple[QueueSettings, int]], tag="queue.set"):
    name: RecordName
    settings: QueueSettings
    fields: list[str] | None = None
    expected_version: int = 0

    @property
    def since_format(self) -> int:
        is_set = self.settings.ordered or self.settings.passes_dead_letters
        return 2 if is_set or not _SINCE_FORMAT_2.isdisjoint(self.fields or ()) else 1

    def for_format(self, format_version: int) -> "SetQueue":
        """Without the fields that an older format lacks, where there is nothing to clear."""
        if format_version >= 2 or self.fields is None:
            return self
        return structs.replace(self, fields=[f for f in self.fields if f not in _SINCE_FORMAT_2])

    def apply(self, edit: Edit) -> tuple[QueueSettings, int]:
        settings, version = _set(edit, QUEUES, self.settings, self)
        cap_us = settings.defaults.max_retry_delay_us
        if cap_us is not None and cap_us < (settings.defaults.retry_delay_us or 0):
            raise InvalidArgument("max_retry_delay must not be less than retry_delay")
        return settings, version


class SetType(CatalogCommand[tuple[TypeSettings, int]], tag="type.set"):
    name: RecordName
    settings: TypeSettings
    fields: list[str] | None = None
    expected_version: int = 0

    def apply(self, edit: Edit) -> tuple[TypeSettings, int]:
        return _set(edit, TYPES, self.settings, self)


def _set(
    edit: Edit, kind: RecordKind[Settings], given: Settings, command: SetTenant | SetQueue | SetType
) -> tuple[Settings, int]:
    name, nothing_set = command.name, type(given)()
    if len(name) != (1 if kind is TENANTS else 2) or any("\0" in part for part in name):
        raise InvalidArgument(f"that is not the name of a {kind.name}")
    if command.expected_version not in (0, version := edit.version_of(kind, name)):
        raise VersionConflict(
            f"the settings of {kind.name} {name[-1]!r} have version {version},"
            f" not {command.expected_version}"
        )
    settings = given if command.fields is None else edit.get(kind, name) or nothing_set
    for field in command.fields or ():
        settings = _with_field(settings, given, field)
    if settings == nothing_set:
        edit.delete(kind, name)
    else:
        edit.put(kind, name, settings)
        _check_room(edit, kind, name)
    return settings, edit.version_of(kind, name)


def _with_field(target: Any, source: Any, path: str) -> Any:
    field, _, rest = path.partition(".")
    if field not in getattr(source, "__struct_fields__", ()) or target is None:
        raise InvalidArgument(f"there is no setting {path!r}")
    value = getattr(source, field)
    if rest:
        value = _with_field(getattr(target, field), value, rest)
    return structs.replace(target, **{field: value})


def _check_room(edit: Edit, kind: RecordKind[Settings], name: RecordName) -> None:
    """Bound the number of settings records, since every node keeps them all in memory."""
    for whose, count, most in (
        ("a tenant", edit.count(kind, name[0]), limits.MAX_TENANT_SETTINGS),
        ("a cluster", edit.count(kind), limits.MAX_CLUSTER_SETTINGS),
    ):
        if count > most:
            raise FailedPrecondition(
                f"{whose} may have settings for at most {most} {kind.name}s", "TOO_MANY_SETTINGS"
            )
