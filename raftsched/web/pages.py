"""The pages of queues, workflows, workers and the cluster."""

import asyncio
from typing import Any

from raftsched import limits
from raftsched.errors import NotFound
from raftsched.web import graph
from raftsched.web.visit import Visit, has_failed, or_error


async def queues(visit: Visit) -> dict[str, Any]:
    (listed, more), activity = await asyncio.gather(
        visit.listed("ClusterService/ListQueues", "queues"),
        or_error(visit.call("MonitorService/GetActivity")),
    )
    lately = {} if has_failed(activity) else {queue.name: queue for queue in activity.queues}
    return {"queues": listed, "more": more, "lately": lately}


async def workflows(visit: Visit) -> dict[str, Any]:
    method = "WorkflowService/ListWorkflows"
    listed, more = await visit.listed(method, "workflows", name_prefix=visit.given("prefix"))
    return {"workflows": listed, "more": more}


async def workflow(visit: Visit) -> dict[str, Any]:
    """A list leaves the steps out, so it tells cheaply whether they are few enough to draw."""
    name, drawn = visit.given("name"), None
    listed = await visit.call("WorkflowService/ListWorkflows", name_prefix=name, page_size=1)
    if not listed.workflows or (found := listed.workflows[0]).definition.name != name:
        raise NotFound(f"there is no workflow {name!r}")
    if found.step_count <= graph.MOST_STEPS:
        found = (await visit.call("WorkflowService/GetWorkflow", name=name)).workflow
        drawn = graph.lay_out(found.definition.steps)
    labels = {limits.WORKFLOW_LABEL: name}
    runs, more = await visit.listed("TaskService/ListTasks", "tasks", type=name, labels=labels)
    return {"workflow": found, "graph": drawn, "runs": runs, "more": more}


async def workers(visit: Visit) -> dict[str, Any]:
    listed, more = await visit.listed("WorkerService/ListWorkers", "workers")
    return {"workers": listed, "more": more}


async def cluster(visit: Visit) -> dict[str, Any]:
    return {"cluster": (await visit.call_cluster("ClusterService/GetClusterStatus")).status}
