"""SVG line charts. The page renders the legends, so that names in any script remain text."""

import io
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# Okabe and Ito's colorblind-safe palette.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")


@dataclass
class Line:
    """A series of points: `x` [N] and `y` [N]."""

    name: str
    x: ArrayLike
    y: ArrayLike
    color: str
    dashed: bool = False
    marker: str | None = None  # of matplotlib


@dataclass
class Chart:
    """A rendered chart, with its lines for the legend."""

    title: str
    lines: Sequence[Line]
    image_url: str  # a data URL


def get_color(index: int) -> str:
    """Return the hexadecimal color of the series `index`; the palette repeats."""
    return COLORS[index % len(COLORS)]


def render_line_chart(
    title: str, lines: Sequence[Line], x_label: str, y_label: str, *, is_percentage: bool = False
) -> Chart:
    """Plot `lines`. With `is_percentage`, y values from 0 to 1 are shown as 0 to 100%."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(4.6, 3.2))
    axes = figure.add_axes((0.15, 0.15, 0.82, 0.82), xlabel=x_label, ylabel=y_label)
    for line in lines:
        marker = "." if x_label == "Epoch" and np.size(line.x) <= 20 else line.marker
        axes.plot(line.x, line.y, color=line.color, linestyle="--" if line.dashed else "-", marker=marker)
    if x_label == "Epoch":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if not any(np.any(line.x) for line in lines):
        axes.set_xlim(-0.02, 1)
    if is_percentage:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(title, lines, f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}")
