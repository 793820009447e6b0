"""Gathers the handlers and queues that a worker, or a test cluster, serves."""

from importlib import import_module
from typing import Any

from django.conf import settings

from raftsched.app import App
from raftsched.django.project import get_app


def load_app() -> App:
    """The project's `App`, with a handler for each declared task of `django.tasks`."""
    if urls := getattr(settings, "ROOT_URLCONF", None):
        import_module(urls)  # Views may declare tasks too.
    app = get_app()
    if _backends():
        from raftsched.django.handlers import add_handlers

        add_handlers(app)
    return app


def queues_of(app: App) -> list[str]:
    """Those of the handlers, and all that `Task.using` may choose."""
    queues = {handler.queue for handler in app.handlers.values()}
    return sorted(queues.union(*(backend.queues for backend in _backends())))


def _backends() -> list[Any]:
    if not getattr(settings, "TASKS", None):
        return []
    from raftsched.django.backend import Backend
    from raftsched.django.framework import task_backends

    return [each for each in task_backends.all() if isinstance(each, Backend)]
