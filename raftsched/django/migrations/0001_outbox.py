"""Creates the outbox table. Reversing it keeps the table, which may hold undelivered tasks."""

from typing import Any

from django.db import migrations

from raftsched.django.transactions import VENDORS, create_outbox


def create(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor in VENDORS:
        create_outbox(schema_editor.connection)


class Migration(migrations.Migration):  # type: ignore[misc]
    initial = True
    operations = (migrations.RunPython(create, migrations.RunPython.noop),)
