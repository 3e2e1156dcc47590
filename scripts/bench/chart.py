"""The chart of time against objective, as SVG."""

import math
from html import escape

_WIDTH, _HEIGHT = 720, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 700, 40, 330  # the plot's edges
_LINE_HEIGHT = 15


def render_objective_chart(title: str, points: dict[str, tuple[float, float]]) -> str:
    """Plot `points`, which map a fit's name to (seconds, relative objective difference)."""
    durations, differences = zip(*points.values(), strict=True)
    min_exponent, max_exponent = (
        math.floor(math.log10(min(durations))),
        math.ceil(math.log10(max(durations)) + 1e-9),
    )
    extent = max(max(differences) - min(differences), 1e-4)
    unit = 10 ** math.floor(math.log10(extent / 5))
    step = next(unit * n for n in (2, 5, 10) if unit * n >= extent / 5)
    low, high = math.floor(min(differences) / step - 0.3), math.ceil(max(differences) / step + 0.1)

    def to_x(seconds: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log10(seconds) - min_exponent) / (
            max_exponent - min_exponent
        )

    def to_y(difference: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (difference / step - low) / (high - low)

    parts = [
        _render_text(
            _LEFT, 22, f"{title}: objective against ours. Down and left is better.", "start"
        )
    ]
    for power in range(min_exponent, max_exponent + 1):
        position = to_x(10**power)
        parts += [
            _render_gridline(position, _TOP, position, _BOTTOM),
            _render_text(position, _BOTTOM + 18, f"{10**power:g}", "middle"),
        ]
    for count in range(low, high + 1):
        position, label = to_y(count * step), f"{100 * count * step:+.3g}%" if count else "0"
        parts += [
            _render_gridline(_LEFT, position, _RIGHT, position),
            _render_text(_LEFT - 8, position + 4, label, "end"),
        ]
    parts.append(
        _render_text(_WIDTH / 2, _HEIGHT - 10, "Seconds to fit and label, log scale", "middle")
    )
    label_positions: list[tuple[float, float]] = []
    for name, (seconds, difference) in points.items():
        left, top = to_x(seconds), to_y(difference)
        colour = "#0072b2" if name.startswith("urbanchunks") else "#d55e00"
        parts.append(f'<circle cx="{left:.1f}" cy="{top:.1f}" r="5" fill="{colour}"/>')
        baseline = top + (_LINE_HEIGHT if not label_positions else -_LINE_HEIGHT / 2)
        while any(
            abs(baseline - b) < _LINE_HEIGHT and abs(left - a) < _WIDTH / 4
            for a, b in label_positions
        ):
            baseline -= _LINE_HEIGHT / 3
        label_positions.append((left, baseline))
        is_right_aligned = left > _WIDTH * 0.65
        parts.append(
            _render_text(
                left + (-9 if is_right_aligned else 9),
                baseline,
                name,
                "end" if is_right_aligned else "start",
            )
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'width="{_WIDTH}" font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _render_text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _render_gridline(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="#ddd"/>'
