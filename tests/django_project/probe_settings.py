"""The example's settings, with more tasks, backends and databases."""

import os

from settings import *  # noqa: F403
from settings import DATABASES, INSTALLED_APPS

INSTALLED_APPS += ["probes"]
_BACKEND = {"BACKEND": "raftsched.django.Backend", "QUEUES": ["default", "mail"]}
TASKS = {
    "default": _BACKEND,
    "once": _BACKEND | {"OPTIONS": {"max_attempts": 1}},
    "at_once": _BACKEND | {"OPTIONS": {"follow_transaction": False}},
}
DATABASES["other"] = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
if port := os.environ.get("POSTGRES_PORT"):
    DATABASES["default"] = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ["SHOP_DATABASE"],
        "HOST": "127.0.0.1",
        "PORT": port,
        "USER": "test",
        "CONN_MAX_AGE": None,  # The hard case, since each thread keeps its connection.
    }
