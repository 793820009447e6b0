"""An attempt's log holds only what the program's own logging lets out."""

import io
import logging
import queue
import sys
from logging.handlers import MemoryHandler, QueueHandler, QueueListener

import pytest

from raftsched.worker import Handler
from raftsched.worker.execution.capture import capturing
from raftsched.worker.execution.invoke import run_sync
from tests.worker.scripted import leased

CARD = "4111111111111111"
REDACTED = "INFO shop: charging ****\n"


def redact(record):
    record.msg, record.args = record.getMessage().replace(CARD, "****"), None
    return True


class RedactingFormatter(logging.Formatter):
    def format(self, record):
        return super().format(record).replace(CARD, "****")


def handler_of(stream=None, *filters, level=logging.INFO):
    handler = logging.StreamHandler(stream or io.StringIO())
    handler.setLevel(level)
    handler.filters += filters
    return handler


@pytest.fixture
def logger():
    return logging.Logger("shop", logging.DEBUG)  # It has no parent, so pytest adds no handler.


def captured(function):
    with capturing():
        return run_sync(Handler("job", function), leased("job")).log


def charge(logger):
    def log():
        logger.debug("the card is %s", CARD)
        logger.info("charging %s", CARD)

    return captured(log)


def test_a_handlers_level_and_filter_apply(logger):
    logger.addHandler(handler_of(None, redact))
    assert charge(logger) == REDACTED


def test_a_record_that_a_filter_drops_is_not_kept_and_the_filter_runs_once(logger):
    seen = []
    logger.addHandler(handler_of(None, seen.append))
    assert (charge(logger), len(seen)) == ("", 1)


def test_a_formatter_that_redacts_is_obeyed_in_tracebacks_too(logger):
    logger.handlers += [handler_of(), handler_of()]
    logger.handlers[1].setFormatter(RedactingFormatter("<%(message)s>"))
    assert charge(logger) == "<charging ****>\n"
    log = captured(lambda: logger.error("declined", exc_info=ValueError(CARD)))
    assert log == "<declined>\nValueError: ****\n"


def test_what_only_a_file_gets_is_not_kept_if_there_is_a_console(logger):
    logger.handlers += [handler_of(level=logging.DEBUG), handler_of(sys.stderr, redact)]
    assert charge(logger) == REDACTED


def test_a_record_that_two_handlers_write_is_kept_once(logger):
    logger.handlers += [handler_of(sys.stdout, redact), handler_of(sys.stderr)]
    assert charge(logger) == REDACTED


def test_with_no_handler_only_warnings_are_kept(logger):
    assert charge(logger) == ""
    assert captured(lambda: logger.warning("late")) == "WARNING shop: late\n"


def test_the_handlers_behind_a_queue_decide(logger):
    records, stream = queue.Queue(), io.StringIO()

    class Once(logging.Filter):
        def __init__(self):
            self.seen = set()

        def filter(self, record):
            return record.msg not in self.seen and not self.seen.add(record.msg)

    logger.addHandler(QueueHandler(records))
    listener = QueueListener(
        records, handler_of(stream, Once(), redact), respect_handler_level=True
    )
    listener.start()
    try:
        log = charge(logger)
    finally:
        listener.stop()
    assert (log, stream.getvalue()) == (REDACTED, "charging ****\n")
    assert charge(logger) == ""  # No listener in this process can tell what will be let out.


def test_the_handler_behind_a_buffer_decides(logger):
    logger.addHandler(MemoryHandler(100, target=handler_of(None, redact)))
    assert charge(logger) == REDACTED


def test_the_arguments_of_a_bad_format_are_not_kept(logger):
    logger.addHandler(handler_of())
    assert captured(lambda: logger.info("charging %d", CARD)) == ""
