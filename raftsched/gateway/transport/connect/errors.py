"""Connect's form of an error: an HTTP status, and a JSON body with a code and details."""

import base64
import json
import math

from aiohttp import web
from google.protobuf import json_format

from raftsched.errors import RaftschedError, Unauthenticated
from raftsched.gateway.transport.failures import details_of
from raftsched.limits import SECOND_US

# Connect's name and HTTP status for each of gRPC's codes.
CODES = {
    1: ("canceled", 499),
    2: ("unknown", 500),
    3: ("invalid_argument", 400),
    4: ("deadline_exceeded", 504),
    5: ("not_found", 404),
    6: ("already_exists", 409),
    7: ("permission_denied", 403),
    8: ("resource_exhausted", 429),
    9: ("failed_precondition", 400),
    10: ("aborted", 409),
    11: ("out_of_range", 400),
    12: ("unimplemented", 501),
    13: ("internal", 500),
    14: ("unavailable", 503),
    15: ("data_loss", 500),
    16: ("unauthenticated", 401),
}


class DeadlineExceeded(RaftschedError):
    code = 4
    default_reason = "DEADLINE_EXCEEDED"


class Unimplemented(RaftschedError):
    """The request is not one that this port serves. Some causes have their own HTTP status."""

    code = 12
    default_reason = "UNIMPLEMENTED"

    def __init__(self, message: str, status: int = 501, headers: dict[str, str] | None = None):
        super().__init__(message)
        self.status = status
        self.headers = headers or {}


def response_for(error: RaftschedError) -> web.Response:
    code, status = CODES[error.code]
    headers = {}
    if isinstance(error, Unimplemented):
        status, headers = error.status, error.headers
    elif isinstance(error, Unauthenticated):
        headers["WWW-Authenticate"] = "Bearer"
    if error.retry_after_us:
        headers["Retry-After"] = str(math.ceil(error.retry_after_us / SECOND_US))
    details = [
        {
            "type": each.DESCRIPTOR.full_name,
            "value": base64.b64encode(each.SerializeToString()).decode().rstrip("="),
            "debug": json_format.MessageToDict(each),
        }
        for each in details_of(error)
    ]
    content = {"code": code, "message": error.message, "details": details}
    # The message may quote the request, and so hold half of a surrogate pair.
    body = f"{json.dumps(content, ensure_ascii=False)}\n".encode(errors="replace")
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
