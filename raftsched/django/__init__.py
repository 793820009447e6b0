"""raftsched in a Django project: an installed app, a backend for `django.tasks`, and a worker.

    INSTALLED_APPS += ["raftsched.django"]
    TASKS = {"default": {"BACKEND": "raftsched.django.Backend"}}

- `project.py` finds the project's tasks and its `App`.
- `backend.py` enqueues, `handlers.py` runs, and `results.py` reads the tasks of `django.tasks`.
- `transactions.py` ties an enqueue to a transaction, and `connections.py` renews connections.
- `worker.py` is what `manage.py raftsched_worker` serves, and `testing.py` does the same in a test.
"""

from typing import TYPE_CHECKING

from raftsched.django.project import get_app

if TYPE_CHECKING:
    from raftsched.django.backend import Backend

__all__ = ["Backend", "get_app"]


def __getattr__(name: str) -> object:
    # A project that has only raftsched's own tasks needs no django-tasks on Django 5.2.
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from raftsched.django.backend import Backend

    return Backend
