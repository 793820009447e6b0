"""One call from a client."""

import asyncio
from dataclasses import dataclass, field

from raftsched.gateway.auth.access import NOBODY, Access

# How long a call keeps looking for a leader, unless its own deadline is sooner.
LEADER_TIMEOUT_S = 10


@dataclass(frozen=True, slots=True)
class Call:
    caller: str
    answer_by: float  # in loop time
    credential: str = field(default="", repr=False)  # the bearer token
    access: Access = NOBODY  # until the guard has read the credential

    @staticmethod
    def begin(caller: str, timeout_s: float | None, credential: str = "") -> "Call":
        """Stops a little short of the deadline, so that the caller gets a reason, not a timeout."""
        if timeout_s is None:
            return Call(caller, float("inf"), credential)
        return Call(caller, _now() + timeout_s - min(timeout_s / 5, 0.25), credential)

    def deadline(self, timeout_s: float = LEADER_TIMEOUT_S) -> float:
        return min(self.answer_by, _now() + timeout_s)


def credential_in(authorization: str) -> str:
    """A header of another scheme is kept whole, so that it is refused and not ignored."""
    scheme, _, credential = authorization.partition(" ")
    return credential.strip() or authorization if scheme.lower() == "bearer" else authorization


def _now() -> float:
    return asyncio.get_running_loop().time()
