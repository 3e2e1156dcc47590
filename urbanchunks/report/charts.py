"""Line charts and scatter plots, laid out here and drawn as SVG by the report's templates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ChartPoint = tuple[float, float]
Tick = tuple[float, str]

_MAX_LINE_POINTS = 120  # per line: about one for every three pixels
_LINE_CHART_SIZE, _SCATTER_PLOT_SIZE = (380, 220), (640, 440)  # width and height
# Margins, with room for the tick labels.
_MARGIN_LEFT = 58
_MARGIN_RIGHT = 14
_MARGIN_TOP = 10
_MARGIN_BOTTOM = 40


class LineSeries(NamedTuple):
    """One series. Points with no value are left out."""

    name: str
    colour: str
    x: Sequence[float]
    y: Sequence[float | None]
    is_dashed: bool = False
    failed_x: Sequence[float] = ()  # of points that are drawn as crosses, and not joined


class ScatterSeries(NamedTuple):
    """Dots of one colour."""

    annotation: str  # drawn at the centre of the points
    name: str
    colour: str
    points: np.ndarray  # (n, 2)


class ChartAxis(NamedTuple):
    """Tick values, and the pixel positions of the first and last."""

    tick_values: list[float]
    start: int
    end: int

    def to_pixels(self, values: Sequence[float] | np.ndarray) -> list[float]:
        """Return the positions of these values."""
        ends = self.tick_values[0], self.tick_values[-1]
        return np.interp(np.asarray(values), ends, (self.start, self.end)).round(1).tolist()

    @property
    def ticks(self) -> list[Tick]:
        """Each tick's pixel position and label."""
        return list(
            zip(
                self.to_pixels(self.tick_values), _format_tick_labels(self.tick_values), strict=True
            )
        )


@dataclass(frozen=True)
class ChartFrame:
    """A chart's size and axes."""

    width: int
    height: int
    x: ChartAxis
    y: ChartAxis
    x_title: str

    @classmethod
    def from_ticks(
        cls, size: tuple[int, int], x_ticks: list[float], y_ticks: list[float], x_title: str
    ) -> ChartFrame:
        """Return the frame with these ticks."""
        width, height = size
        x = ChartAxis(x_ticks, _MARGIN_LEFT, width - _MARGIN_RIGHT)
        y = ChartAxis(y_ticks, height - _MARGIN_BOTTOM, _MARGIN_TOP)
        return cls(width, height, x, y, x_title)

    def to_pixels(self, points: np.ndarray) -> list[ChartPoint]:
        """Return (n, 2) values in SVG coordinates."""
        return list(
            zip(self.x.to_pixels(points[:, 0]), self.y.to_pixels(points[:, 1]), strict=True)
        )


@dataclass(frozen=True)
class LineChart:
    """Lines in SVG coordinates."""

    title: str
    frame: ChartFrame
    lines: list[tuple[LineSeries, list[ChartPoint]]]
    crosses: list[tuple[LineSeries, ChartPoint]]
    has_legend: bool


@dataclass(frozen=True)
class ScatterPlot:
    """Dots in SVG coordinates."""

    y_title: str
    frame: ChartFrame
    series: list[tuple[ScatterSeries, list[ChartPoint]]]
    annotations: list[tuple[ScatterSeries, ChartPoint]]


def _compute_ticks(low: float, high: float, *, is_integer: bool = False) -> list[float]:
    """Return round numbers that span the range."""
    if high - low <= 1e-9 * abs(high):
        low, high = low - (abs(low) * 0.05 or 1), high + (abs(high) * 0.05 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next((power * n for n in (1, 2, 5) if power * n * 5 >= high - low), power * 10)
    step = max(step, 1) if is_integer else step
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _format_tick_labels(ticks: list[float]) -> list[str]:
    """Return the shortest labels that distinguish the ticks exactly."""
    max_magnitude = max(map(abs, ticks))
    units = ((1, ""), (1e3, "k"), (1e6, "M"), (1e9, "G"), (1e12, "T"))
    choices = [
        [f"{tick / unit:.7g}{suffix if tick else ''}" for tick in ticks]
        for unit, suffix in units
        if unit == 1 or max_magnitude >= 10 * unit
    ]
    return min(choices, key=lambda texts: max(map(len, texts)))


def _sample_points(line: LineSeries) -> np.ndarray:
    """Return (n, 2) of the line's finite points, evenly spaced and including the highest."""
    points = np.column_stack([line.x, np.array(line.y, float)])
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) <= _MAX_LINE_POINTS:
        return points
    indices = np.linspace(0, len(points) - 1, _MAX_LINE_POINTS).astype(int)
    return points[np.union1d(indices, [points[:, 1].argmax()])]


def build_line_chart(
    title: str,
    x_title: str,
    lines: list[LineSeries],
    *,
    includes_zero: bool = True,
    has_integer_x: bool = False,
) -> LineChart | None:
    """Lay out a chart, or return None if it has nothing to show."""
    sampled = ((line, _sample_points(line)) for line in lines)
    series = [(line, p, np.isin(p[:, 0], line.failed_x)) for line, p in sampled if len(p)]
    if not series:
        return None
    x, y = np.concatenate([points for _, points, _ in series]).T
    if len(valid_y := np.concatenate([p[~is_failed, 1] for _, p, is_failed in series])):
        y = valid_y  # a collapsed fit's index can be thousands of times the others
    x_ticks = _compute_ticks(x.min(), x.max(), is_integer=has_integer_x)
    y_ticks = _compute_ticks(min(y.min(), 0) if includes_zero else y.min(), y.max())
    frame = ChartFrame.from_ticks(_LINE_CHART_SIZE, x_ticks, y_ticks, x_title)
    pixel_lines = [(line, frame.to_pixels(p[~is_failed])) for line, p, is_failed in series]
    crosses = [(line, xy) for line, p, is_failed in series for xy in frame.to_pixels(p[is_failed])]
    return LineChart(title, frame, pixel_lines, crosses, len(lines) > 1)


def build_scatter_plot(
    x_title: str, y_title: str, series: list[ScatterSeries], *, is_annotated: bool
) -> ScatterPlot:
    """Lay out groups of dots, which must not be empty."""
    x_ticks, y_ticks = (
        _compute_ticks(v.min(), v.max()) for v in np.concatenate([g.points for g in series]).T
    )
    frame = ChartFrame.from_ticks(_SCATTER_PLOT_SIZE, x_ticks, y_ticks, x_title)
    medians = frame.to_pixels(np.array([np.median(group.points, axis=0) for group in series]))
    return ScatterPlot(
        y_title,
        frame,
        [(group, frame.to_pixels(group.points)) for group in series],
        list(zip(series, medians, strict=True)) if is_annotated else [],
    )
