"""Client calls for access tokens and the audit log, and the records that they return."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from raftsched import limits
from raftsched.client.tasks.options import name_of
from raftsched.client.transport.failover import Nodes
from raftsched.client.transport.paging import pages
from raftsched.client.transport.steps import Pages, Steps
from raftsched.client.values.times import Seconds, instant_of, optional_instant, set_duration
from raftsched.errors import InvalidArgument
from raftsched.ids import new_id
from raftsched.tokens import Role, new_secret
from raftsched.v1 import access_service_pb2 as pb

_ACCESS = "/raftsched.v1.AccessService/"


@dataclass(frozen=True, slots=True)
class Token:
    """An access token. Empty `tenants` or `queues` mean all of them.

    `secret` is set only in the token that `create_token` returns.
    """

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
    """One administrative change in the audit log: who made which call, and when."""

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


class AccessOperations:
    _nodes: Nodes

    def create_token(
        self,
        name: str,
        roles: str | Iterable[str],
        *,
        tenants: str | Iterable[str] | None,
        queues: str | Iterable[str] | None = None,
        lifetime: Seconds | None = None,
    ) -> Steps[Token]:
        """Create an access token. Keep its `secret`, which cannot be read again.

        None for `tenants` or `queues` allows all of them. With no `lifetime` it never expires.
        """
        request = pb.CreateTokenRequest(name=name_of(name, "name"), secret=new_secret())
        for role in _names(roles, "roles"):
            if role.upper() not in Role.__members__:
                raise InvalidArgument(f"roles must be among {', '.join(Role)}; got {role!r}")
            request.roles.append(pb.Role.Value(f"ROLE_{role.upper()}"))
        request.tenants.extend(() if tenants is None else _names(tenants, "tenants"))
        request.queues.extend(() if queues is None else _names(queues, "queues"))
        if lifetime is not None:
            set_duration(request.lifetime, lifetime, "lifetime")
        response = yield from self._nodes.write(_ACCESS + "CreateToken", request)
        return Token.of(response.token, response.secret)

    def tokens(self) -> Pages[Token]:
        """Iterate over the tokens, expired ones too, in the order of their names."""
        method, request = _ACCESS + "ListTokens", pb.ListTokensRequest()
        return pages(self._nodes, method, request, lambda page: map(Token.of, page.tokens))

    def revoke_token(self, name: str) -> Steps[None]:
        """Delete a token, and end the streams that were opened with it."""
        request = pb.RevokeTokenRequest(name=name_of(name, "name"), request_id=new_id())
        yield from self._nodes.write(_ACCESS + "RevokeToken", request)

    def whoami(self) -> Steps[Token]:
        """Return the identity and roles with which the cluster sees this client."""
        response = yield from self._nodes.read(_ACCESS + "GetCaller", pb.GetCallerRequest())
        return Token.of(response.caller)

    def audit_entries(self, *, last: int | None = None) -> Pages[AuditEntry]:
        """Iterate over the audit log, oldest first. `last` keeps only that many recent entries."""
        request = pb.ListAuditEntriesRequest(page_size=limits.MAX_PAGE_SIZE)
        request.last = min(last or 0, limits.MAX_AUDIT_ENTRIES)
        method = _ACCESS + "ListAuditEntries"
        return pages(self._nodes, method, request, lambda page: map(AuditEntry.of, page.entries))


def _names(given: str | Iterable[str], field: str) -> list[str]:
    """Check one name or several. An empty list is refused, since on the wire it means all."""
    names = [given] if isinstance(given, str) else list(given)
    if not names:
        raise InvalidArgument(f"{field} must not be empty")
    return [name_of(name, f"each of {field}") for name in names]
