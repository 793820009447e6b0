"""The context that a service gets with each request: who is calling, and their deadline."""

import asyncio
from dataclasses import dataclass, field

from raftsched.gateway.auth.access import NOBODY, Access

# How long a call keeps looking for a leader, unless its own deadline is sooner.
LEADER_TIMEOUT_S = 10


@dataclass(frozen=True, slots=True)
class Call:
    caller: str
    answer_by: float  # the deadline, by the event loop's clock
    credential: str = field(default="", repr=False)  # the bearer token
    access: Access = NOBODY  # set by the Authorizer, from the credential

    @staticmethod
    def begin(caller: str, timeout_s: float | None, credential: str = "") -> "Call":
        """Starts a call whose deadline is a little before the caller's own.

        The caller then gets an error that gives a reason, instead of a bare timeout.
        """
        if timeout_s is None:
            return Call(caller, float("inf"), credential)
        return Call(caller, _now() + timeout_s - min(timeout_s / 5, 0.25), credential)

    def with_access(self, access: Access) -> "Call":
        return Call(self.caller, self.answer_by, self.credential, access)

    def deadline(self, timeout_s: float = LEADER_TIMEOUT_S) -> float:
        """The time `timeout_s` from now, or the call's own deadline if that is sooner."""
        return min(self.answer_by, _now() + timeout_s)


def credential_in(authorization: str) -> str:
    """The bearer token in an Authorization header.

    A header of another scheme is returned whole, so that it is refused and not ignored.
    """
    scheme, _, credential = authorization.partition(" ")
    return credential.strip() or authorization if scheme.lower() == "bearer" else authorization


def _now() -> float:
    return asyncio.get_running_loop().time()
