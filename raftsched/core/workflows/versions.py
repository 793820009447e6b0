"""Makes the copy of a workflow's graph that a new run keeps."""

from collections.abc import Mapping

from msgspec import msgpack

from raftsched.core.catalog.settings import QueueSettings
from raftsched.core.tasks.defaults import with_defaults
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows.records import WorkflowVersion, decode_graph


def version_for_run(
    version: int, stored: bytes, queues: Mapping[tuple[str, ...], QueueSettings]
) -> WorkflowVersion:
    """Copy a stored graph, filling in its steps' options from their queues' current defaults."""
    graph = decode_graph(stored)
    for position, encoded in enumerate(graph.specs):
        spec = decode_spec(encoded)
        if queue := queues.get((spec.tenant, spec.queue)):
            graph.specs[position] = with_defaults(encoded, queue.defaults)
    return WorkflowVersion(version, msgpack.encode(graph), graph.tasks)
