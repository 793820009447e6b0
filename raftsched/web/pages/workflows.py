"""The list of workflows, and one workflow with its graph and its runs."""

from typing import Any

from raftsched import limits
from raftsched.web import graph
from raftsched.web.search import Search
from raftsched.web.visit import Visit


async def workflows(visit: Visit) -> dict[str, Any]:
    method = "WorkflowService/ListWorkflows"
    listed, more = await visit.listed(method, "workflows", name_prefix=visit.given("prefix"))
    return {"workflows": listed, "more": more}


async def workflow(visit: Visit) -> dict[str, Any]:
    name = visit.given("name")
    found = (await visit.call("WorkflowService/GetWorkflow", name=name)).workflow
    search = Search({"type": name, "label": f"{limits.WORKFLOW_LABEL}={name}"})
    runs, more, _ = await search.tasks(visit)
    return {
        "workflow": found,
        "graph": await graph.lay_out(found.definition.steps, visit.given("step")),
        "search": search,
        "runs": runs,
        "more": more,
    }
