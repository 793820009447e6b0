"""AccessService: creates, lists and revokes tokens, and reads the audit log."""

import secrets
from collections.abc import Iterable, Sequence

from raftsched import limits, tokens
from raftsched.core.api import (
    CreateToken,
    ListAudit,
    ListPendingCalls,
    ListTokens,
    RevokeToken,
    Token,
)
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.auth.page_tokens import KEY_BYTES
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import random_id, request_id_for
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.tokens import Role
from raftsched.v1 import access_service_pb2 as pb

_ROLES = {pb.Role.Value(f"ROLE_{role.name}"): role for role in Role}
# Pages are small, since a token with the most tenants and queues allowed takes 26 KiB.
_TOKENS_PER_PAGE = 100


class AccessService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def create_token(
        self, request: pb.CreateTokenRequest, call: Call
    ) -> pb.CreateTokenResponse:
        secret, lifetime_us = request.secret or tokens.new_secret(), 0
        if not tokens.is_secret(secret):
            raise InvalidArgument('secret must be empty, or "rst_" and 43 characters of base64url')
        if not request.roles or not _ROLES.keys() >= set(request.roles):
            raise InvalidArgument(f"roles must have one or more of {', '.join(Role)}")
        if request.HasField("lifetime"):
            lifetime_us = fields.duration_us(request.lifetime, "lifetime", limits.SECOND_US)
        token = Token(
            fields.name(request.name, "name"),
            tokens.digest_of(secret),
            tuple(_ROLES[role] for role in sorted(set(request.roles))),
            _names(request.tenants, "tenants"),
            _names(request.queues, "queues"),
            call.access.name,
            page_key=secrets.token_bytes(KEY_BYTES) if request.queues else b"",
        )
        command, request_id = CreateToken(token, lifetime_us), random_id(self._node)
        stored = await self._node.catalog.write(command, call.deadline(), request_id=request_id)
        return pb.CreateTokenResponse(token=_view(stored), secret=secret)

    async def list_tokens(self, request: pb.ListTokensRequest, call: Call) -> pb.ListTokensResponse:
        size = min(fields.page_size(request.page_size), _TOKENS_PER_PAGE)
        query = ListTokens(fields.page_start(request.page_token), size)
        found = await self._node.catalog.read(query, call.deadline())
        token = fields.page_token(found[-1].name if len(found) == size else None)
        return pb.ListTokensResponse(tokens=map(_view, found), next_page_token=token)

    async def revoke_token(
        self, request: pb.RevokeTokenRequest, call: Call
    ) -> pb.RevokeTokenResponse:
        command = RevokeToken(fields.name(request.name, "name"))
        request_id = request_id_for(self._node, request.request_id)
        await self._node.catalog.write(command, call.deadline(), request_id=request_id)
        return pb.RevokeTokenResponse()

    async def get_caller(self, request: pb.GetCallerRequest, call: Call) -> pb.GetCallerResponse:
        access = call.access
        caller = pb.Token(
            name=access.name,
            roles=_wire_roles(access.roles),
            tenants=access.tenants,
            queues=access.queues,
            expire_time=views.timestamp(access.expires_us),
        )
        return pb.GetCallerResponse(caller=caller)

    async def list_audit_entries(
        self, request: pb.ListAuditEntriesRequest, call: Call
    ) -> pb.ListAuditEntriesResponse:
        after, size = fields.page_start(request.page_token), fields.page_size(request.page_size)
        if after and not (after.isascii() and after.isdecimal() and len(after) < 16):
            raise InvalidArgument("page_token must be a next_page_token from this call")
        last = 0 if after else fields.number(request.last, "last", 0, 2**31)
        read, query, pending = self._node.catalog.read, ListPendingCalls(size), []
        # Read the pending calls first, so that one that ends meanwhile is not missed by both reads.
        if self._node.peers.formats.in_use >= query.since_format:
            pending = await read(query, call.deadline())
        pending = pending[-last:]
        is_filled = 0 < last == len(pending)
        earlier = ListAudit(int(after or 0), last and last - len(pending), size)
        found = [] if is_filled else await read(earlier, call.deadline())
        token = fields.page_token(str(found[-1][0]) if len(found) == size else None)
        if not token:
            found += [(0, entry) for entry in pending]
        entries = (
            pb.AuditEntry(
                number=number,
                time=views.timestamp(entry.time_us),
                actor=entry.actor,
                host=entry.host,
                call=entry.call,
                tenant=entry.tenant,
                request=entry.request,
                outcome_unknown=entry.outcome_unknown,
            )
            for number, entry in found
        )
        return pb.ListAuditEntriesResponse(entries=entries, next_page_token=token)


def _names(given: Sequence[str], field: str) -> tuple[str, ...]:
    fields.batch(given, field, limits.MAX_TOKEN_SCOPES)
    return tuple(sorted({fields.name(each, f"each of {field}") for each in given}))


def _wire_roles(roles: Iterable[Role]) -> list[pb.Role.ValueType]:
    return [number for number, role in _ROLES.items() if role in roles]


def _view(token: Token) -> pb.Token:
    return pb.Token(
        name=token.name,
        roles=_wire_roles(token.roles),
        tenants=token.tenants,
        queues=token.queues,
        create_time=views.timestamp(token.created_us),
        expire_time=views.timestamp(token.expires_us),
        creator=token.creator,
    )
