"""What a caller is told of a failed call, whichever protocol carried it."""

from google.protobuf.message import Message
from google.rpc import error_details_pb2

from raftsched.errors import ERROR_DOMAIN, RaftschedError
from raftsched.log import log


def for_caller(error: Exception) -> RaftschedError:
    """An unexpected error goes to the log instead, since its text may hold another's data."""
    if isinstance(error, RaftschedError):
        return error
    log.error("a call failed", exc_info=error)
    return RaftschedError("the node failed to serve this call; see its log")


def details_of(error: RaftschedError) -> list[Message]:
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN)
    if error.retry_after is None:
        return [info]
    return [info, error_details_pb2.RetryInfo(retry_delay=error.retry_after)]
