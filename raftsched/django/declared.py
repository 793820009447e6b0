"""The functions that were declared with Django's `@task`, by their task type.

A type's name comes from whoever submitted the task, so it is looked up here and never imported.
"""

from typing import Any

from raftsched.django.framework import base
from raftsched.django.project import task_modules_members

_tasks: dict[str, Any] = {}


def note(task: Any) -> None:
    """Remember a function's first `Task`. Later ones are the copies that `using` makes."""
    known = _tasks.get(task.module_path)
    if known is None or known.func is not task.func:
        _tasks[task.module_path] = task


def find(task_type: str) -> Any:
    return _tasks.get(task_type) or find_all().get(task_type)


def find_all() -> dict[str, Any]:
    """This includes the tasks of other backends, which `using` can send to raftsched."""
    for member in task_modules_members():
        if issubclass(type(member), base.Task):
            note(member)
    return dict(_tasks)
