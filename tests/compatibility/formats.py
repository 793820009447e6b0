"""Describes the bytes that nodes store and send to each other, one fact a line.

No fact depends on what a module, class or field is called, so any of them can be renamed. A struct
is known by its tag, by its row in `ROOTS`, or else by the path that leads to it from one of those:

    <submit>.4.item has 2  # payload     the items of that command's fifth field have a third field
    <submit>.4.item.2 is bytes           and this is its type
    task.9 defaults to 0                 what a record that ends before this field means

The name after `#` is not part of the format. It only lets a test notice that two fields of one type
have changed places.
"""

import re
from typing import get_args, get_origin

import msgspec
from msgspec import inspect as types

from raftsched.client.backup import files
from raftsched.consensus import model
from raftsched.core.backup import lost_history, restore
from raftsched.core.catalog import alerts, apps, audit, cluster_map, settings, tokens
from raftsched.core.catalog import machine as catalog
from raftsched.core.catalog import records as catalog_records
from raftsched.core.durable import records as durable
from raftsched.core.finding import building
from raftsched.core.limits.keyed import records as keyed
from raftsched.core.limits.permits import messages as permits
from raftsched.core.machine import entry as machine
from raftsched.core.machine import (
    partition,
    recent_requests,
    requests,
    segments,
    transaction,
)
from raftsched.core.monitoring import forecast_counters
from raftsched.core.ordering import records as ordering
from raftsched.core.schedules import records as schedules
from raftsched.core.tasks import commands, records, spec
from raftsched.core.tasks import counters as task_counters
from raftsched.core.workflows import queries as workflow_queries
from raftsched.core.workflows import records as workflows
from raftsched.node import identity, messages
from raftsched.node.cluster import settings_cache
from raftsched.storage import keys, raft_log

# What is decoded from bytes of its own. The labels are pinned, so change only the right-hand side.
ROOTS = {
    "entry": machine._Batch,
    "partition-command": partition._decode_command.__self__.type,
    "catalog-command": catalog._decode_command.__self__.type,
    "frame": messages.Frame,
    "refusal": requests.Refusal,
    "seen": commands.TaskSnapshot,
    "identity-file": identity._File,
    "identity": identity.Identity,
    "settings-file": settings_cache._Saved,
    "backup": files.Backup,
    "ballot": raft_log.StoredBallot,
    "position": model.Position,
    "membership": model.Membership,
    "counters": transaction.Serials,
    "restore-progress": restore.RestoreProgress,
    "task": records.TaskRecord,
    "spec": spec.Spec,
    "segment": segments.Segment,
    "head": segments.Head,
    "request": recent_requests.Remembered,
    "usage": task_counters.Usage,
    "holdings": task_counters.Holdings,
    "permit-ledger": permits.PermitLedger,
    "keyed-queue": keyed.KeyedQueue,
    "key-state": keyed.KeyState,
    "ordered-queue": ordering.OrderedQueue,
    "key-order": ordering.KeyOrder,
    "recurrence": forecast_counters.Recurrence,
    "run-times": forecast_counters.RunTimes,
    "dead-letter-arrivals": forecast_counters.DeadLetterArrivals,
    "schedule": schedules.ScheduleRecord,
    "schedule-definition": schedules.StoredDefinition,
    "skip": schedules.SkippedTicks,
    "workflow": workflows.Workflow,
    "graph": workflows.Graph,
    "step": workflows.Step,
    "dependency": workflows.Dependency,
    "dependent": workflows.Dependent,
    "remote-dependency": workflows.WatchDependency,
    "outbox-message": workflows.Message,
    "pending-work": workflows.PendingWork,
    "journal-entry": durable.Entry,
    "started-children": durable.Started,
    "waiting-signal": durable.WaitingSignal,
    "step-context": workflow_queries.WorkflowContext,
    "cluster-map": cluster_map.ClusterMap,
    "catalog-record": catalog_records._Stored,
    "catalog-request": catalog._Remembered,
    "tenant-settings": settings.TenantSettings,
    "queue-settings": settings.QueueSettings,
    "type-settings": settings.TypeSettings,
    "queue-defaults": settings.Defaults,
    "token": tokens.Token,
    "audit-entry": audit.AuditEntry,
    "alert": alerts.Alert,
    "webhook": alerts.Webhook,
    "app": apps.App,
    "index-progress": building.IndexProgress,
    "lost-stretch": lost_history.LostStretch,
}


class Description:
    def __init__(self, roots):
        self.facts = []
        self.structs = set()
        self._labels = {kind: label for label, kind in roots.items()}
        self._named = {}
        for label, kind in roots.items():
            self._value(label, types.type_info(kind))

    def _value(self, path, info):
        match info:
            case types.Metadata():
                self._value(path, info.type)
            case types.UnionType():
                for member in info.types:
                    self._value(path, member)
            case types.StructType() | types.NamedTupleType():
                self._struct(path, info)
            case types.EnumType():
                self.facts += [f"{path} has {each.value!r}  # {each.name}" for each in info.cls]
            case types.CollectionType():
                self.facts.append(f"{path} is list")
                self._value(f"{path}.item", info.item_type)
            case types.TupleType():
                self.facts.append(f"{path} is tuple of {len(info.item_types)}")
                for place, item in enumerate(info.item_types):
                    self._value(f"{path}.{place}", item)
            case types.DictType():
                self.facts.append(f"{path} is map")
                self._value(f"{path}.key", info.key_type)
                self._value(f"{path}.value", info.value_type)
            case _:
                self.facts.append(f"{path} is {type(info).__name__.removesuffix('Type').lower()}")

    def _struct(self, path, info):
        tag = getattr(info, "tag", None)
        is_request = issubclass(get_origin(info.cls) or info.cls, requests.Request)
        # A request's tag is unique in the product; any other only within its union.
        known_as = f"<{tag}>" if is_request else f"{path}<{tag}>" if tag else path
        name = self._labels.get(info.cls, known_as)
        if name != path:
            self.facts.append(f"{path} is {name}")
        if name in self._named:
            assert self._named[name] is info.cls, f"two structs are known as {name}"
            return
        self._named[name] = info.cls
        self.structs.add(get_origin(info.cls) or info.cls)
        is_array = getattr(info, "array_like", True)
        required = sum(field.required for field in info.fields)
        self.facts.append(f"{name} is {'array' if is_array else 'object'} that requires {required}")
        if tag:
            self.facts.append(f"{name} is tagged {tag}")
        for position, field in enumerate(info.fields):
            place = position if is_array else field.encode_name
            self.facts.append(f"{name} has {place}  # {field.name}")
            self._value(f"{name}.{place}", field.type)
            if field.default is not msgspec.NODEFAULT:
                default = msgspec.json.encode(field.default).decode()
                self.facts.append(f"{name}.{place} defaults to {default}")
        if is_request:
            [answer] = get_args(info.cls.__orig_bases__[0])
            self._value(f"{name}.answer", types.type_info(answer))


def formats():
    for name, value in vars(keys).items():
        if name.isupper() and isinstance(value, bytes):
            yield f"keys has {value!r}  # {name}"
    yield from Description(ROOTS).facts


def fact_of(line):
    return line.partition("  # ")[0]


def missing(lines, others):
    """The lines whose facts are not among the others."""
    facts = set(map(fact_of, others))
    return sorted(line for line in lines if fact_of(line) not in facts)


def moved(released, current):
    """The released lines whose names now stand at another place of the same struct or enum."""
    today = dict(_named_places(current).values())
    named = _named_places(released).items()
    return sorted(line for line, (name, place) in named if today.get(name, place) != place)


def _named_places(lines):
    found = (re.fullmatch(r"(.+) has (.+)  # (.+)", line) for line in lines)
    return {each[0]: ((each[1], each[3]), each[2]) for each in found if each}
