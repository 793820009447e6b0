"""The server's structured logger. It goes through `logging`, so it is silent in users' tests."""

import logging
from collections.abc import Callable, Mapping

import structlog
from structlog.stdlib import ProcessorFormatter
from structlog.typing import EventDict, Processor

_logger = logging.getLogger("raftsched.server")
_logger.addHandler(logging.NullHandler())

_as_text = structlog.dev.ConsoleRenderer(
    colors=False, exception_formatter=structlog.dev.plain_traceback, pad_event_to=20
)
_processors: list[Processor] = [structlog.stdlib.filter_by_level, _as_text]

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    _logger, processors=_processors, wrapper_class=structlog.stdlib.BoundLogger
)


def json_formatter(more_fields: Callable[[], Mapping[str, object]] = dict) -> logging.Formatter:
    """Return a formatter that writes the records of any logger as one JSON object a line.

    After this call, `log` passes its fields to the formatter instead of rendering them as text.
    """

    def add_fields(_: object, __: str, event: EventDict) -> EventDict:
        return {**more_fields(), **event}

    _processors[-1] = ProcessorFormatter.wrap_for_formatter
    return ProcessorFormatter(
        foreign_pre_chain=[structlog.stdlib.ExtraAdder()],
        processors=[
            structlog.stdlib.add_logger_name,
            ProcessorFormatter.remove_processors_meta,
            add_fields,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
    )
