"""The options that every command takes."""

import math

from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.options.base import CommandLine, Options, option, option_class
from urbanchunks.validation import validate_integer


@option_class
class ResourceOptions(Options):
    """The memory, threads and scheduler that a run may use."""

    help_group = "resources and output"

    memory: str | int | None = option(
        "The memory budget, such as 2GB. By default 8GB, or 75% of the free memory if less.",
        "SIZE",
        default=None,
    )
    workers: int | None = option(
        "The maximum number of local threads. By default one per core.", "N", default=None
    )
    scheduler: str | None = option(
        "A dask scheduler's address or scheduler file. In Python, by default any active Client.",
        "ADDRESS",
        default=None,
    )
    wait: float = option(
        "The timeout for a scheduler or a worker, in seconds.", "SECONDS", default=30.0
    )
    dashboard: str = option(
        "Serve dask's dashboard: auto (for long jobs only), off, or at an address such as :8787.",
        "auto|off|ADDRESS",
        default="off",
        cli=CommandLine(default="auto"),
    )
    progress: bool = option(
        "Show progress on stderr.", default=False, cli=CommandLine(is_hidden=True)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers is not None:
            validate_integer(Option("workers"), self.workers, 1)
        if not 0 <= self.wait < math.inf:
            raise UserError(t"{Option('wait')} needs a number of seconds, not {self.wait}.")
        port = str(self.dashboard).rpartition(":")[2]
        if self.dashboard not in ("off", "auto") and not (port.isdecimal() and int(port) < 2**16):
            raise UserError(
                t"{Option('dashboard')} needs auto, off, HOST:PORT or :PORT, "
                t"not {self.dashboard!r}."
            )
