"""Messages that name options, in the syntax of the interface that displays them.

A message is written once, as a template string that contains `Option` values:

>>> message = build_message(t"Use {Option('force', True)}, or raise {Option('max_iter')}.")
>>> message.flag_text
'Use --force, or raise --max-iter.'
>>> message.keyword_text
'Use force=True, or raise `max_iter`.'
"""

from collections.abc import Mapping
from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert
from typing import Literal, NamedTuple

from urbanchunks.redaction import redact

type OptionSyntax = Literal["keyword", "flag"]
type MessageLike = str | Template | Message

_SHORT_FLAGS = {"output": "-o", "k": "-k", "m": "-m", "n": "-n"}


@dataclass(frozen=True)
class Option:
    """A reference to an option by its Python keyword, with a suggested `value` if there is one."""

    name: str
    value: object = None
    flag: str | None = None  # if it is not derived from `name`

    def format_keyword(self) -> str:
        """Return the option as it is written in a Python call."""
        return f"`{self.name}`" if self.value is None else f"{self.name}={self.value!r}"

    def format_flag(self) -> str:
        """Return the option as it is written on the command line."""
        flag = self.flag or _SHORT_FLAGS.get(self.name) or "--" + self.name.replace("_", "-")
        if self.value is None or self.value is True:
            return flag
        if isinstance(self.value, Mapping):
            return " ".join(f"{flag} {key}={_format_value(v)}" for key, v in self.value.items())
        return f"{flag} {_format_value(self.value)}"


def _format_value(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


class Message(NamedTuple):
    """A message in both syntaxes, with secrets redacted. It can be pickled or written as JSON."""

    keyword_text: str
    flag_text: str

    def render(self, syntax: OptionSyntax) -> str:
        """Return the text for one interface."""
        return self.flag_text if syntax == "flag" else self.keyword_text


def build_message(source: MessageLike) -> Message:
    """Render `source` in both syntaxes. A template may contain other templates and messages."""
    return Message(redact(_render(source, "keyword")), redact(_render(source, "flag")))


def _render(part: object, syntax: OptionSyntax) -> str:
    match part:
        case Option():
            return part.format_flag() if syntax == "flag" else part.format_keyword()
        case Message():
            return part.render(syntax)
        case Template():
            return "".join(_render(item, syntax) for item in part)
        case Interpolation(Option() | Message() | Template() as value):
            return _render(value, syntax)
        case Interpolation(value, _, conversion, format_spec):
            return format(convert(value, conversion), format_spec)
    return str(part)
