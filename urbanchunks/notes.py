"""Notes: messages about a run's assumptions and omissions, logged and saved in its output."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from urbanchunks.messages import Message, MessageLike, OptionSyntax, build_message
from urbanchunks.redaction import redact


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


logger = logging.getLogger("urbanchunks")
logger.addFilter(_redact_record)


@dataclass
class NoteCollector:
    """The distinct notes of one run or task, in order."""

    syntax: OptionSyntax = "keyword"
    is_logged: bool = True
    messages: list[Message] = field(default_factory=list)

    @property
    def texts(self) -> list[str]:
        """The notes, in the collector's syntax."""
        return [message.render(self.syntax) for message in self.messages]


# A logging handler cannot do this: it would miss the levels that the user has disabled, and would
# mix the notes of calls in different threads.
_current_collector: ContextVar[NoteCollector] = ContextVar("note_collector")


def log_note(note: MessageLike, level: int = logging.INFO) -> None:
    """Add `note` to the current collector and log it, unless the collector already has it."""
    collector = _current_collector.get(None) or NoteCollector()
    message = build_message(note)
    if message not in collector.messages:
        collector.messages.append(message)
        if collector.is_logged:
            logger.log(level, message.render(collector.syntax))


@contextmanager
def collect_notes(collector: NoteCollector) -> Iterator[NoteCollector]:
    """Make `collector` receive this thread's notes."""
    with _current_collector.set(collector):
        yield collector


@contextmanager
def capture_notes() -> Iterator[list[Message]]:
    """Yield a list that receives this thread's notes, which are then not logged.

    A task uses this to return its notes to the driver.
    """
    with collect_notes(NoteCollector(is_logged=False)) as collector:
        yield collector.messages
