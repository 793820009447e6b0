"""An authenticated caller: their roles, and the tenants and queues that their token covers."""

import reprlib
from dataclasses import dataclass, field

from raftsched.errors import PermissionDenied
from raftsched.tokens import Role


@dataclass(frozen=True, slots=True)
class Access:
    name: str  # such as "token billing" or "operator ada"
    roles: tuple[Role, ...] = ()
    tenants: tuple[str, ...] = ()  # Empty means all.
    queues: tuple[str, ...] = ()  # Empty means all.
    expires_us: int = 0
    digest: str = field(default="", repr=False)  # the hash of the caller's token, if there is one
    # Encrypts the page tokens of a caller that is limited to some queues.
    page_key: bytes = field(default=b"", repr=False)

    def has_queue(self, queue: str) -> bool:
        return not self.queues or queue in self.queues

    def require_queue(self, queue: str) -> None:
        if not self.has_queue(queue):
            raise self._only("queue", self.queues, queue)

    def require_tenant(self, tenant: str) -> None:
        if self.tenants and tenant not in self.tenants:
            raise self._only("tenant", self.tenants, tenant)

    def _only(self, kind: str, allowed: tuple[str, ...], asked: str) -> PermissionDenied:
        return PermissionDenied(
            f"{self.name} is for {kind} {', '.join(allowed)}, not {reprlib.repr(asked)}"
        )


NOBODY = Access("nobody")
# Whoever calls a node that has no TLS, without a token.
ANONYMOUS = Access("anonymous", (Role.ADMIN,))
