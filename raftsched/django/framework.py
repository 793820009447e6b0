"""The names of `django.tasks`, which before Django 6 are in the package django-tasks."""

from importlib import import_module

import django

_IS_BUILT_IN = django.VERSION >= (6, 0)
_PACKAGE = "django.tasks" if _IS_BUILT_IN else "django_tasks"

base = import_module(f"{_PACKAGE}.base")
signals = import_module(f"{_PACKAGE}.signals")
task_backends = import_module(_PACKAGE).task_backends
BaseTaskBackend = import_module(f"{_PACKAGE}.backends.base").BaseTaskBackend
normalize_json = import_module(
    "django.utils.json" if _IS_BUILT_IN else "django_tasks.utils"
).normalize_json

_exceptions = import_module(f"{_PACKAGE}.exceptions")
InvalidTask = _exceptions.InvalidTask if _IS_BUILT_IN else _exceptions.InvalidTaskError
TaskResultDoesNotExist = _exceptions.TaskResultDoesNotExist
