"""Tokens and audit entries, as the cluster tells of them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from raftsched.client.values.times import instant_of, optional_instant
from raftsched.tokens import Role
from raftsched.v1 import access_service_pb2 as pb


@dataclass(frozen=True, slots=True)
class Token:
    """Empty `tenants` or `queues` mean all. Only a token that was just made has its `secret`."""

    name: str
    roles: list[Role]
    tenants: list[str]
    queues: list[str]
    create_time: datetime | None
    expire_time: datetime | None
    creator: str | None
    secret: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, token: pb.Token, secret: str | None = None) -> Self:
        return cls(
            token.name,
            [Role[pb.Role.Name(role).removeprefix("ROLE_")] for role in token.roles],
            list(token.tenants),
            list(token.queues),
            optional_instant(token, "create_time"),
            optional_instant(token, "expire_time"),
            token.creator or None,
            secret,
        )


@dataclass(frozen=True, slots=True)
class AuditEntry:
    number: int
    time: datetime
    actor: str
    host: str
    call: str
    tenant: str | None
    request: str
    outcome_unknown: bool

    @classmethod
    def of(cls, entry: pb.AuditEntry) -> Self:
        return cls(
            entry.number,
            instant_of(entry.time),
            entry.actor,
            entry.host,
            entry.call,
            entry.tenant or None,
            entry.request,
            entry.outcome_unknown,
        )
