"""The tenants that a worker serves, and the name by which leaders know its session."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.node.leader.leasing.messages import session_name


@dataclass(frozen=True)
class ServedTenants:
    names: tuple[str, ...]

    @staticmethod
    def parse(tenant: str, tenants: Sequence[str]) -> "ServedTenants":
        fields.batch(tenants, "tenants", limits.MAX_WORKER_TENANTS)
        if tenant and tenants:
            raise InvalidArgument("give tenant or tenants, not both")
        names = {fields.name(each, "each of tenants") for each in tenants}
        return ServedTenants(tuple(sorted(names)) or (fields.tenant(tenant),))

    @property
    def is_shared(self) -> bool:
        return len(self.names) > 1

    def session(self, session_id: str) -> bytes:
        """The session's name at the leaders.

        It depends on all of the worker's tenants, so only a caller whose token covers them all can
        reach the session.
        """
        if not self.is_shared:
            return session_name(self.names[0], session_id)
        digest = hashlib.blake2b("\0".join(self.names).encode(), digest_size=16).hexdigest()
        return session_name(f"+{digest}", session_id)

    def positions_by_tenant(self, items: Sequence[Any]) -> dict[str, Sequence[int]]:
        """Groups the positions of leases or reports by their tenant."""
        given = [item.tenant for item in items]
        tenants = {each: self.tenant_of(each) for each in dict.fromkeys(given)}
        if not self.is_shared:
            return {self.names[0]: range(len(given))}
        return {name: [p for p, each in enumerate(given) if each == name] for name in tenants}

    def tenant_of(self, given: str) -> str:
        """Checks the `tenant` of a lease or a report. A worker of one tenant may leave it empty."""
        if not (given or self.is_shared):
            return self.names[0]
        if given not in self.names:
            raise InvalidArgument(
                "each lease and report must have the tenant of its task, one of the worker's"
            )
        return given
