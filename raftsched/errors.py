"""The errors that cross the API. Each has a canonical gRPC code and a stable reason."""

from datetime import timedelta
from typing import ClassVar

ERROR_DOMAIN = "raftsched"


class RaftschedError(Exception):
    """The base of every error that raftsched raises."""

    code: ClassVar[int] = 13  # INTERNAL
    default_reason: ClassVar[str] = "INTERNAL"
    retryable: ClassVar[bool] = False

    def __init__(self, message: str, reason: str = "", retry_after_us: int = 0) -> None:
        super().__init__(message)
        self.message = message
        self.reason = reason or self.default_reason
        self.retry_after_us = retry_after_us

    @property
    def retry_after(self) -> timedelta | None:
        """How long to wait before trying again, or None if the cluster gave no advice."""
        return timedelta(microseconds=self.retry_after_us) if self.retry_after_us else None


class InvalidArgument(RaftschedError, ValueError):
    """The request is malformed or exceeds a limit. Nothing was changed."""

    code = 3
    default_reason = "INVALID_ARGUMENT"


class NotFound(RaftschedError):
    """The task or other object does not exist, or was deleted when its retention ended."""

    code = 5
    default_reason = "NOT_FOUND"


class AlreadyExists(RaftschedError):
    """The id is already taken by a task with different content, or by a cancelled task."""

    code = 6
    default_reason = "ALREADY_EXISTS"


class PermissionDenied(RaftschedError):
    """The caller's roles, tenants or queues do not cover the call. Nothing was changed."""

    code = 7
    default_reason = "PERMISSION_DENIED"


class ResourceExhausted(RaftschedError):
    """The cluster has too much to do. Nothing was changed; try again later."""

    code = 8
    default_reason = "OVERLOADED"
    retryable = True


class QuotaExceeded(ResourceExhausted):
    """The tenant is at one of its quotas. Nothing was changed."""

    REASON_PREFIX = "QUOTA_"
    # No other node would answer differently, so whether to wait is the caller's choice.
    retryable = False

    @property
    def quota(self) -> str:
        """The name of the quota, such as `max_pending`."""
        return self.reason.removeprefix(self.REASON_PREFIX).lower()


class FailedPrecondition(RaftschedError):
    """The current state does not allow the operation, such as pausing a finished task."""

    code = 9
    default_reason = "WRONG_STATE"


class VersionConflict(RaftschedError):
    """The object has changed: its version is not the `expected_version` of the call."""

    code = 10  # ABORTED
    default_reason = "VERSION_CONFLICT"


class Unavailable(RaftschedError):
    """No node, leader or quorum could be reached. Nothing was changed."""

    code = 14
    default_reason = "UNAVAILABLE"
    retryable = True


class OutcomeUnknown(Unavailable):
    """A write may or may not have happened. Repeating it with the same ids is safe."""

    default_reason = "OUTCOME_UNKNOWN"


class Unauthenticated(RaftschedError):
    """The call had no token, or one that is unknown, revoked or expired."""

    code = 16
    default_reason = "BAD_TOKEN"


_BY_CODE = {kind.code: kind for kind in RaftschedError.__subclasses__()}


def error_from(code: int, reason: str, message: str, retry_after_us: int = 0) -> RaftschedError:
    """Rebuild an error that came over the wire."""
    if reason == OutcomeUnknown.default_reason:
        return OutcomeUnknown(message)
    if reason.startswith(QuotaExceeded.REASON_PREFIX):
        return QuotaExceeded(message, reason, retry_after_us)
    return _BY_CODE.get(code, RaftschedError)(message, reason, retry_after_us)
