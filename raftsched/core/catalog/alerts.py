"""The alerts that are firing, and the webhooks that are told about them.

Each time that an alert fires, changes or resolves, a numbered *notice* is stored. A webhook records
the number of the last notice that it accepted, so delivery resumes after a failover.
"""

from enum import StrEnum, auto
from itertools import islice

from msgspec import Struct, structs

from raftsched import limits
from raftsched.core.catalog.records import (
    CatalogCommand,
    CatalogQuery,
    Edit,
    Reader,
    RecordKind,
    RecordName,
)
from raftsched.core.monitoring.forecast_counters import DeadLetterArrivals
from raftsched.errors import FailedPrecondition, NotFound


class AlertKind(StrEnum):
    DEAD_LETTERS = auto()
    LATE = auto()
    FAILURE_RATE = auto()
    NODE_LOST = auto()
    CLOCK_SKEW = auto()
    LOW_DISK = auto()
    TEST = auto()
    NO_QUORUM = auto()  # It is never stored, since the catalog cannot be written to then.
    # Since format 2.
    SLOW_NODE = auto()
    DAMAGED_REPLICA = auto()
    HELD_KEYS = auto()


class Alert(Struct, frozen=True, omit_defaults=True):
    kind: AlertKind
    tenant: str  # empty if it is about a node
    subject: str  # a queue or a node
    summary: str
    start_us: int
    notice_us: int  # when its last notice was stored
    is_resolved: bool = False
    arrivals: dict[int, DeadLetterArrivals] = {}  # dead letters so far, by partition
    only_for: str = ""  # If set, the notice is only for this webhook, to bring it up to date.

    @property
    def name(self) -> RecordName:
        return self.tenant, self.subject, self.kind


class WebhookFormat(StrEnum):
    RAFTSCHED = auto()
    SLACK = auto()
    PAGERDUTY = auto()
    ALERTMANAGER = auto()


class Webhook(Struct, frozen=True, omit_defaults=True):
    url: str
    secret: str
    delivered: int = 0  # the number of the last notice that it is done with
    error: str = ""
    rejected: int = 0  # notices that were dropped since it was last set
    # Since format 2.
    format: WebhookFormat = WebhookFormat.RAFTSCHED
    routing_key: str = ""
    source: str = ""


ALERTS = RecordKind("alert", Alert, cached=False)
WEBHOOKS = RecordKind("webhook", Webhook, cached=False)
_NOTICES = RecordKind("notice", Alert, cached=False)
_LAST_NUMBER = RecordKind("notice-end", int, cached=False)
_END = ("last",)


class GiveNotice(CatalogCommand[None], tag="alert.notice"):
    """Store a notice for each of these alerts, which has fired, changed or resolved."""

    alerts: list[Alert]

    def apply(self, edit: Edit) -> None:
        for alert in self.alerts:
            if alert.is_resolved:
                edit.delete(ALERTS, alert.name)
            else:
                edit.put(ALERTS, alert.name, alert)
            _add_notice(edit, alert)


class TestWebhooks(CatalogCommand[None], tag="webhook.test"):
    def apply(self, edit: Edit) -> None:
        _add_notice(
            edit, Alert(AlertKind.TEST, "", "", "nothing is wrong", edit.now_us, edit.now_us)
        )


class PutWebhook(CatalogCommand[None], tag="webhook.put"):
    name: str
    url: str
    secret: str

    def apply(self, edit: Edit) -> None:
        _put_webhook(edit, self.name, Webhook(self.url, self.secret))


class SetWebhook(CatalogCommand[None], tag="webhook.set"):
    """Like `PutWebhook`, for a webhook with settings that format 1 lacks."""

    name: str
    webhook: Webhook

    @property
    def since_format(self) -> int:
        return 2

    def apply(self, edit: Edit) -> None:
        _put_webhook(edit, self.name, self.webhook)


class DeleteWebhook(CatalogCommand[None], tag="webhook.delete"):
    name: str

    def apply(self, edit: Edit) -> None:
        if edit.get(WEBHOOKS, (self.name,)) is None:
            raise NotFound(f"there is no webhook {self.name!r}")
        edit.delete(WEBHOOKS, (self.name,))


class NoteCall(CatalogCommand[None], tag="webhook.called"):
    """Record the outcome of a call to a webhook."""

    name: str
    delivered: int
    error: str

    def apply(self, edit: Edit) -> None:
        if (old := edit.get(WEBHOOKS, (self.name,))) is not None:
            new = structs.replace(
                old, delivered=max(old.delivered, self.delivered), error=self.error
            )
            edit.put(WEBHOOKS, (self.name,), new)


class NoteRejection(CatalogCommand[None], tag="webhook.rejected"):
    """Skip a notice that the webhook refuses to accept, so that later ones are delivered."""

    name: str
    number: int
    error: str

    @property
    def since_format(self) -> int:
        return 2

    def apply(self, edit: Edit) -> None:
        if (old := edit.get(WEBHOOKS, (self.name,))) is not None and old.delivered < self.number:
            new = structs.replace(
                old, delivered=self.number, error=self.error, rejected=old.rejected + 1
            )
            edit.put(WEBHOOKS, (self.name,), new)


class ListAlerts(CatalogQuery[list[Alert]], tag="alert.list"):
    tenants: list[str]

    def answer(self, reader: Reader) -> list[Alert]:
        found = (alert for tenant in self.tenants for _, alert in reader.scan(ALERTS, (tenant,)))
        return list(islice(found, limits.MAX_PAGE_SIZE))


class ListWebhooks(CatalogQuery[list[tuple[str, Webhook, int]]], tag="webhook.list"):
    """Answers with each webhook's name, record and number of undelivered notices."""

    def answer(self, reader: Reader) -> list[tuple[str, Webhook, int]]:
        last = _last_number(reader)
        return [(name, each, last - each.delivered) for (name,), each in reader.scan(WEBHOOKS)]


def notices_after(reader: Reader, number: int, most: int) -> list[tuple[int, Alert]]:
    found = islice(reader.scan(_NOTICES, (), _name(number)), most)
    return [(int(name), alert) for (name,), alert in found]


def _put_webhook(edit: Edit, name: str, new: Webhook) -> None:
    old = edit.get(WEBHOOKS, (name,))
    if old is None and edit.count(WEBHOOKS) >= limits.MAX_WEBHOOKS:
        raise FailedPrecondition(f"a cluster may have at most {limits.MAX_WEBHOOKS} webhooks")
    delivered = old.delivered if old else _last_number(edit)
    edit.put(WEBHOOKS, (name,), structs.replace(new, delivered=delivered))
    # In these cases it may not know of the alerts that are firing.
    if old is None or old.rejected or _receiver(old) != _receiver(new):
        for _, alert in list(islice(edit.scan(ALERTS), limits.MAX_PAGE_SIZE)):
            _add_notice(edit, structs.replace(alert, only_for=name))


def _receiver(webhook: Webhook) -> tuple[str, ...]:
    """What tells one receiver from another. In format 1, a new URL is not a new receiver."""
    if webhook.format == WebhookFormat.RAFTSCHED:
        return ()
    return webhook.format, webhook.url, webhook.routing_key


def _add_notice(edit: Edit, alert: Alert) -> None:
    edit.put(_LAST_NUMBER, _END, number := _last_number(edit) + 1)
    edit.put(_NOTICES, _name(number), structs.replace(alert, arrivals={}))
    edit.delete(_NOTICES, _name(number - limits.MAX_KEPT_NOTICES))


def _last_number(reader: Reader) -> int:
    return reader.get(_LAST_NUMBER, _END) or 0


def _name(number: int) -> RecordName:
    return (f"{number:016}",)
