"""The setting `RAFTSCHED`, and the project's task modules and `App`."""

from functools import cache
from importlib import import_module
from typing import Any, cast

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.utils.module_loading import import_string, module_has_submodule

from raftsched.app import App
from raftsched.task_functions import TaskFunction

_KEYS = ("APP", "IMPORTS", "OUTBOX_DATABASES")
_DEFAULT_APP = App()


def setting(key: str, default: Any = None) -> Any:
    given = getattr(settings, "RAFTSCHED", {})
    if not isinstance(given, dict) or given.keys() - set(_KEYS):
        raise ImproperlyConfigured(f"RAFTSCHED must be a dict with any of {', '.join(_KEYS)}")
    value = given.get(key, default)
    if key != "APP" and not isinstance(value, list | tuple):
        raise ImproperlyConfigured(f"RAFTSCHED[{key!r}] must be a list; got {value!r}")
    return value


def task_modules_members() -> list[Any]:
    """Import each installed app's `tasks` and the `IMPORTS`, and return all that they hold."""
    configs = apps.get_app_configs()
    names = [f"{each.name}.tasks" for each in configs if module_has_submodule(each.module, "tasks")]
    modules = [import_module(name) for name in (*names, *setting("IMPORTS", ()))]
    return [member for module in modules for member in vars(module).values()]


@cache
def get_app() -> App:
    """The project's `App`, whose client, hooks and codec also serve the tasks of `django.tasks`.

    It is the one that `RAFTSCHED["APP"]` names, or else the one that the task modules use. A
    project without one gets an `App()`. Do not call this while a task module is being imported.
    """
    members = task_modules_members()
    if (path := setting("APP")) is not None:
        if not isinstance(named := import_string(path), App):
            raise ImproperlyConfigured(f"RAFTSCHED['APP']: {path} is not a raftsched.App")
        return named
    # `isinstance` would evaluate Django's lazy objects.
    found: set[App] = {each for each in members if issubclass(type(each), App)}
    found |= {cast(App, each._app) for each in members if issubclass(type(each), TaskFunction)}
    if len(found) > 1:
        raise ImproperlyConfigured(
            "A worker serves one raftsched.App, and there are Apps in"
            f" {', '.join(sorted(each.module for each in found))}. Share one between the"
            " modules, or name one in RAFTSCHED['APP']"
        )
    return found.pop() if found else _DEFAULT_APP


def _forget_app(setting: str, **_: object) -> None:
    if setting in ("RAFTSCHED", "INSTALLED_APPS"):
        get_app.cache_clear()


setting_changed.connect(_forget_app)
