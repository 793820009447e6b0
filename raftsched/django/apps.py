"""The configuration that Django finds for the installed app."""

from django.apps import AppConfig


class RaftschedConfig(AppConfig):  # type: ignore[misc]
    name = "raftsched.django"
    label = "raftsched"
