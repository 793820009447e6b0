"""AppService: tells a worker whether its release's schedules and workflows are in force.

During a deploy several releases of an app run at once, and the catalog decides between them.
"""

from raftsched import limits
from raftsched.core.api import AppTraits, ReportRelease
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import random_id
from raftsched.node.node import Node
from raftsched.v1 import app_service_pb2 as pb

_MAX_DIGEST_BYTES = 64


class AppService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def report_release(
        self, request: pb.ReportReleaseRequest, call: Call
    ) -> pb.ReportReleaseResponse:
        start = _traits(request.start) if request.HasField("start") else None
        command = ReportRelease(
            fields.tenant(request.tenant),
            fields.name(request.app, "app") if request.app or start is None else "",
            _short_name(request.release, "release", _MAX_DIGEST_BYTES),
            start,
            request.has_finished,
        )
        node, deadline = self._node, call.deadline()
        node.peers.formats.require(command)
        # Between deploys a report changes nothing, so a preview saves the write.
        answer = await node.catalog.preview(command, deadline)
        if answer.has_changed:
            answer = await node.catalog.write(command, deadline, request_id=random_id(node))
        state = pb.ReleaseState.ValueType(answer.state)
        return pb.ReportReleaseResponse(app=answer.app, state=state)


def _traits(given: pb.AppTraits) -> AppTraits:
    fields.batch(given.name_hashes, "name_hashes", limits.MAX_APP_NAME_HASHES)
    return AppTraits(
        _short_name(given.module, "module", limits.MAX_APP_MODULE_BYTES),
        _short_name(given.handlers_digest, "handlers_digest", _MAX_DIGEST_BYTES),
        tuple(given.name_hashes),
    )


def _short_name(value: str, field: str, max_bytes: int) -> str:
    if len(fields.name(value, field)) > max_bytes:
        raise InvalidArgument(f"{field} must be at most {max_bytes} bytes")
    return value
