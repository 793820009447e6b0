"""The `app` that `manage.py raftsched_worker` serves. Each of its processes imports this."""

import django
from django.apps import apps

from raftsched.django import connections
from raftsched.django.discovery import load_app

if not apps.ready:  # A child process does not go through manage.py.
    django.setup()

connections.check_before_reuse()
app = load_app()
app.hooks.middleware[:0] = connections.middleware_for(app, connections.renewed)
