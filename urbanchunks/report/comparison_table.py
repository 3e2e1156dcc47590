"""The table of a comparison, which the terminal and the report share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from urbanchunks.formatting import format_number

# With 3 timings each, two equally fast methods rank one way round by chance once in 20.
MIN_REPEATS_TO_RANK = 3

type Json = Mapping[str, Any]  # a comparison or one of its runs, as in `compare.json`


class ComparisonColumn(NamedTuple):
    """One figure of every run."""

    heading: str
    key: str  # of the run, or of its `quality`
    format_value: Callable[[Any], str] = format_number
    direction: str = ""  # "lower" or "higher", whichever is better

    @property
    def is_text(self) -> bool:
        """Whether the column is left-aligned."""
        return self.format_value is str

    def get_value(self, run: Json) -> Any:
        """Return this column's value for `run`, or None if it does not apply."""
        return run.get(self.key, run["quality"].get(self.key))

    def format_cell(self, run: Json) -> str:
        """Return this column's text for `run`."""
        value = self.get_value(run)
        return "-" if value is None else self.format_value(value)


_COLUMNS = (
    ComparisonColumn("Method", "method", str),
    ComparisonColumn("k", "k"),
    ComparisonColumn("m", "m"),
    ComparisonColumn("Seconds", "seconds", "{:.2f}".format),
    ComparisonColumn("CPU", "cpu_percent", "{:.0f}%".format),
    ComparisonColumn("Memory", "peak_memory_bytes", lambda size: f"{size / 1e6:,.0f} MB"),
    ComparisonColumn("Iterations", "iterations"),
    ComparisonColumn("Outcome", "outcome", str),
    ComparisonColumn("Sum of squares", "sum_of_squares", direction="lower"),
    ComparisonColumn("Silhouette", "simplified_silhouette", direction="higher"),
    ComparisonColumn("Davies-Bouldin", "davies_bouldin", direction="lower"),
    ComparisonColumn("Agreement", "seed_agreement", "{:.2f}".format, "higher"),
    ComparisonColumn("Least agreement", "least_seed_agreement", "{:.2f}".format, "higher"),
)


def select_columns(comparison: Json) -> list[ComparisonColumn]:
    """Return the columns that have a value for some run."""
    runs = comparison["runs"]
    return [c for c in _COLUMNS if any(c.get_value(run) is not None for run in runs)]


def list_footnotes(comparison: Json) -> list[str]:
    """Return the sentences that say how to read the table."""
    repeat_count, seed_count = comparison["repeats"], comparison["seeds"]
    footnotes = [
        "The indices measure fit, not accuracy, and the sum of squares tends to fall as k rises.",
        f"Times are medians of {repeat_count}. A method is fastest only if it converged, and all "
        "its times are below all the others'."
        if repeat_count >= MIN_REPEATS_TO_RANK
        else f"No method is called fastest, since that takes at least {MIN_REPEATS_TO_RANK} "
        f"repeats, and there {'was' if repeat_count == 1 else 'were'} {repeat_count}.",
    ]
    if seed_count > 1:
        footnotes.append(
            f"Agreement is the mean adjusted Rand index between the labels of {seed_count} seeds: "
            "1 is the same clusters every time."
        )
    return footnotes
