"""Authenticates the caller of each call, and refuses what `rules.py` does not allow."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from raftsched import tokens
from raftsched.certificates import proof
from raftsched.certificates.bundle import instant
from raftsched.core.api import TOKENS
from raftsched.errors import (
    OutcomeUnknown,
    PermissionDenied,
    RaftschedError,
    Unauthenticated,
    Unavailable,
)
from raftsched.gateway.auth.access import ANONYMOUS, Access
from raftsched.gateway.auth.auditing import Auditor
from raftsched.gateway.auth.page_tokens import serve_with_encrypted_page_tokens
from raftsched.gateway.auth.rules import RULES, AccessRule
from raftsched.gateway.call import Call
from raftsched.gateway.dispatch.work_stream import Receive, Send
from raftsched.limits import SECOND_US
from raftsched.node.node import Node

Serve = Callable[..., Any]


class Authorizer:
    """Wraps a service's methods with authentication, the access rule and auditing.

    It also ends open streams and long polls when their token expires or is revoked.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._auditor = Auditor(node)
        # Open streams and long polls, with their tokens' digests.
        self._open: dict[asyncio.Timeout, str] = {}
        node.settings.listen(self._end_revoked)

    def unary(self, name: str, serve: Serve) -> Serve:
        async def guarded(request: Any, call: Call) -> Any:
            rule, call = await self._admit(name, call)
            rule.check_request(call.access, request)
            if call.access.queues and hasattr(request, "page_token"):
                return await serve_with_encrypted_page_tokens(serve, request, call)
            if rule.waits:
                async with self._while_valid(call.access):
                    return await serve(request, call)
            if not rule.audited or getattr(request, "dry_run", False):
                return await serve(request, call)
            # Shielded, so that a caller cannot keep a change off the record by hanging up.
            changing = self._node.tasks.spawn(self._audited(name, serve, request, call))
            if isinstance(answer := await asyncio.shield(changing), Exception):
                raise answer
            return answer

        return guarded

    def stream(self, name: str, serve: Serve) -> Serve:
        async def guarded(receive: Receive, send: Send, call: Call) -> None:
            rule, call = await self._admit(name, call)
            async with self._while_valid(call.access):
                if (first := await receive()) is not None:
                    rule.check_request(call.access, first)
                await serve(first, receive, send, call)

        return guarded

    async def _admit(self, name: str, call: Call) -> tuple[AccessRule, Call]:
        access = await self._identify(call)
        if (rule := RULES.get(name)) is None:
            raise PermissionDenied(f"nobody may call {name}")
        rule.check_caller(access, name)
        return rule, call.with_access(access)

    async def _identify(self, call: Call) -> Access:
        node, certificate = self._node, self._node.env.certificate
        if not call.credential:
            if certificate is None:
                return ANONYMOUS
            raise Unauthenticated("this cluster takes no call without a token", "NO_TOKEN")
        if certificate is not None and not tokens.is_secret(call.credential):
            now = instant(node.env.clock.wall_us())
            operator = proof.check(call.credential, certificate.bundle.authorities, now)
            return Access(f"operator {operator}", (tokens.Role.ADMIN,))
        await node.settings_loaded(call.deadline())
        token = node.settings.of(TOKENS).get((tokens.digest_of(call.credential),))
        if token is None:
            raise Unauthenticated("the token is not one of this cluster's, or has been revoked")
        if 0 < token.expires_us <= node.env.clock.wall_us():
            raise Unauthenticated(f"token {token.name} has expired")
        scopes = token.roles, token.tenants, token.queues
        return Access(
            f"token {token.name}", *scopes, token.expires_us, token.digest, token.page_key
        )

    async def _audited(self, name: str, serve: Serve, request: Any, call: Call) -> Any:
        """Serves a call between its two audit records.

        An error is returned and not raised, because an error in a spawned task would crash the
        node.
        """
        try:
            pending = await self._auditor.announce(name, request, call)
        except Unavailable as error:
            return error
        try:
            answer = await serve(request, call)
        except Exception as error:
            answer, is_changed = error, False
            # An unexpected exception may have come after the change was made.
            is_in_doubt = isinstance(error, OutcomeUnknown) or not isinstance(error, RaftschedError)
        else:
            reasons = {item.error.reason for item in getattr(answer, "results", ())}
            is_in_doubt = OutcomeUnknown.default_reason in reasons
            is_changed = RULES[name].changed(answer)
        if is_changed or is_in_doubt:
            await self._auditor.confirm(pending, call, outcome_unknown=is_in_doubt)
        else:
            await self._auditor.withdraw(pending, call)
        return answer

    @asynccontextmanager
    async def _while_valid(self, access: Access) -> AsyncIterator[None]:
        """Interrupts the block with Unauthenticated if the token expires or is revoked."""
        left_s = (access.expires_us - self._node.env.clock.wall_us()) / SECOND_US
        timeout = asyncio.timeout(left_s if access.expires_us else None)
        try:
            async with timeout:
                if access.digest:
                    self._open[timeout] = access.digest
                yield
        except TimeoutError:
            if timeout.expired():
                raise Unauthenticated(f"{access.name} has expired or been revoked") from None
            raise
        finally:
            self._open.pop(timeout, None)

    def _end_revoked(self, _: object) -> None:
        known = self._node.settings.of(TOKENS)
        for timeout, digest in self._open.items():
            if (digest,) not in known and not timeout.expired():
                timeout.reschedule(0)
