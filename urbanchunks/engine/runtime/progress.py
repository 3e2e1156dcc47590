"""The progress line on stderr: stage, objective, memory against the budget, and time left."""

import sys
import time
from collections.abc import Callable

_LINE_INTERVAL_S = 5.0  # between lines, when stderr is a log rather than a terminal


class Progress:
    """Tracks progress without displaying it. `ProgressBar` and `ProgressLog` render it."""

    def __init__(self, format_memory: Callable[[], str]) -> None:
        self.format_memory = format_memory
        self.stage = "Start"
        self.detail = ""
        self.start_time = time.monotonic()
        self.is_compiling = False
        self.task_counts = (0, 0)

    @property
    def activity(self) -> str:
        """What the job is doing within its stage."""
        return "compiling kernels, first run only" if self.is_compiling else self.detail

    def start_stage(self, stage: str) -> None:
        """Set the current `stage`, and reset the detail text and task counts."""
        self.stage, self.detail = stage, ""
        self.update(0, 0)

    def update(self, completed_count: int, task_count: int) -> None:
        """Report that `completed_count` of the current pass's `task_count` tasks have finished."""
        if not completed_count:
            self.start_time = time.monotonic()
        self.task_counts = (completed_count, task_count)
        self._refresh()

    def set_compiling(self, is_compiling: bool) -> None:
        """Show whether the job is waiting for kernels to compile."""
        if is_compiling != self.is_compiling:
            self.is_compiling = is_compiling
            self._refresh()

    def _refresh(self) -> None:
        done, total = self.task_counts
        spent_s = time.monotonic() - self.start_time
        left = f"{spent_s * (total - done) / done:.0f} s left" if done and spent_s > 0.5 else ""
        parts = (self.activity, self.format_memory(), left)
        self._render(done, total, ", ".join(filter(None, parts)))

    def close(self) -> None:
        """Clear the display."""

    def _render(self, completed_count: int, task_count: int, status_text: str) -> None:
        pass


class ProgressBar(Progress):
    """A bar that redraws in a terminal."""

    def __init__(self, format_memory: Callable[[], str]) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__(format_memory)
        columns = ("{task.description}", progress.BarColumn(20), "{task.fields[facts]}")
        self.bar = progress.Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=5,
            redirect_stdout=False,
        )
        self.task_id = self.bar.add_task("", total=None, facts="")
        self.bar.start()

    def close(self) -> None:
        """Clear the display."""
        self.bar.stop()

    def _render(self, completed_count: int, task_count: int, status_text: str) -> None:
        self.bar.update(
            self.task_id,
            description=self.stage,
            completed=completed_count,
            total=task_count or 1,
            facts=status_text,
        )


class ProgressLog(Progress):
    """Prints a line per stage, when compilation starts, and every `_LINE_INTERVAL_S` seconds."""

    def __init__(self, format_memory: Callable[[], str]) -> None:
        super().__init__(format_memory)
        self._printed_states: set[tuple[str, bool]] = set()
        self._printed_time = 0.0

    def _render(self, completed_count: int, task_count: int, status_text: str) -> None:
        state = (self.stage, self.is_compiling)
        if (
            state not in self._printed_states
            or time.monotonic() - self._printed_time > _LINE_INTERVAL_S
        ):
            self._printed_states = {s for s in self._printed_states if s[0] == self.stage} | {state}
            self._printed_time = time.monotonic()
            fraction = f" {100 * completed_count // task_count}%" if task_count else ""
            print(f"{self.stage}{fraction} ({status_text})", file=sys.stderr, flush=True)
