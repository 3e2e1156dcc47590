"""The program's entry point."""

import gc
import importlib
import json
import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from urbanchunks.cli.parser import Invocation, parse_command_line
from urbanchunks.cli.printing import FORMATTERS
from urbanchunks.errors import UserError
from urbanchunks.redaction import redact, redact_all


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since the progress bar swaps it.
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + redact(record.getMessage()), file=sys.stderr, flush=True)


def _configure_logging(level: int) -> None:
    log = logging.getLogger("urbanchunks")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(level)
    # Relevant library log records are reported through this package's own messages.
    logging.lastResort = (
        _StderrHandler(logging.WARNING) if level == logging.DEBUG else logging.NullHandler()
    )


def _run_invocation(invocation: Invocation, after_import: Callable[[], None]) -> dict[str, Any]:
    """Import and run the command, and return its summary."""
    from urbanchunks.api.command import run_command
    from urbanchunks.engine.runtime.resources import Resources

    name, arguments = invocation.command, invocation.arguments
    function = getattr(importlib.import_module(f"urbanchunks.api.{name}"), name)
    after_import()
    resources = Resources.from_options(
        arguments, progress=not invocation.is_quiet, option_syntax="flag"
    )
    result = run_command(function, arguments, resources)
    return redact_all(result if isinstance(result, dict) else result.summary)


def main(argv: list[str] | None = None, *, after_import: Callable[[], None] = lambda: None) -> int:
    """Run one command, and return its exit code: 2 for a user error, 130 after Ctrl-C."""
    try:
        invocation = parse_command_line(sys.argv[1:] if argv is None else argv)
        level = logging.WARNING if invocation.is_quiet else logging.INFO
        _configure_logging(logging.DEBUG if invocation.is_verbose else level)
        summary = _run_invocation(invocation, after_import)
    except (UserError, OSError) as error:
        text = error.message.flag_text if isinstance(error, UserError) else redact(str(error))
        print(f"urbanchunks: error: {text}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("urbanchunks: stopped. Run the same command again to resume.", file=sys.stderr)
        return 130
    encoding = sys.stdout.encoding or "utf-8"
    text = (
        json.dumps(summary) if invocation.prints_json else FORMATTERS[invocation.command](summary)
    )
    with suppress(BrokenPipeError):  # a reader such as `head` closed the pipe
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    return 0


def _resume_garbage_collection() -> None:
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # more libraries are imported lazily
    gc.enable()


def program() -> int:
    """Run `main` as the process entry point."""
    # The libraries create half a million objects. Garbage collection over them, during import and
    # again at exit, would take longer than a small job.
    gc.disable()
    # dask.array would import this for its FFT wrappers, which takes 0.2 s. No command uses them.
    sys.modules["scipy.fftpack"] = None  # type: ignore[assignment]
    # Users cannot act on this dask warning.
    warnings.filterwarnings("ignore", "Sending large graph")
    code = main(after_import=_resume_garbage_collection)
    gc.freeze()
    return code
