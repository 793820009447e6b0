"""The server's structured log. It goes through `logging`, so it is silent inside users' tests."""

import logging

import structlog

_logger = logging.getLogger("raftsched.server")
_logger.addHandler(logging.NullHandler())

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    _logger,
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.dev.ConsoleRenderer(
            colors=False, exception_formatter=structlog.dev.plain_traceback, pad_event_to=20
        ),
    ],
    wrapper_class=structlog.stdlib.BoundLogger,
)
