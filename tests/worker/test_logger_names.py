"""Programs filter and route logs by logger name, so a name must not follow its file's path."""

from importlib import import_module

import pytest


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("connection.link", "link"),
        ("connection.pending_reports", "outbox"),
        ("execution.executor", "executor"),
        ("execution.invoke", "invoke"),
        ("execution.thread_pool", "thread_pool"),
        ("supervision.supervisor", "supervisor"),
        ("session", "session"),
    ],
)
def test_a_released_or_documented_logger_keeps_its_name(module, name):
    assert import_module(f"raftsched.worker.{module}").logger.name == f"raftsched.worker.{name}"
