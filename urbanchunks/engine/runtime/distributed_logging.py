"""Suppression of distributed's log, whose failures are raised again as `UserError`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from urbanchunks.notes import logger


@contextmanager
def suppress_distributed_log() -> Iterator[None]:
    """Drop distributed's log records. At debug level, drop only those that have a traceback."""

    # One function for each context, so that overlapping contexts remove only their own filter.
    def is_displayed(record: logging.LogRecord) -> bool:
        return logger.isEnabledFor(logging.DEBUG) and not record.exc_info

    with ExitStack() as stack:
        for handler in logging.getLogger("distributed").handlers:
            handler.addFilter(is_displayed)
            stack.callback(handler.removeFilter, is_displayed)
        yield
