"""SVG line plots for reports. Titles and legends are HTML, so they do not depend on a font."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from vidjax.reporting.images import GRAY, make_data_uri

_MAX_POINT_COUNT = 250
_MAX_MARKER_COUNT = 12
_RC_PARAMS = {"svg.fonttype": "none", "svg.hashsalt": "vidjax", "font.family": "sans-serif"}


class PlotLine(NamedTuple):
    """One line of a plot.

    Attributes:
        name: The legend entry.
        x: The horizontal coordinates, of shape [N].
        y: The vertical coordinates, of shape [N].
        color: A CSS hex color.
        is_dashed: Whether the line is dashed.
    """

    name: str
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    color: str
    is_dashed: bool = False


class Plot(NamedTuple):
    """A rendered plot.

    Attributes:
        title: The text above the plot.
        image_uri: The SVG image, as a data URI.
        lines: The lines, for the legend.
        caption: The text below the plot. May be empty.
    """

    title: str
    image_uri: str
    lines: Sequence[PlotLine]
    caption: str


def make_line_plot(
    title: str,
    lines: Sequence[PlotLine],
    x_label: str = "step",
    caption: str = "",
    is_fraction: bool = False,
) -> Plot:
    """Renders a plot with gray axes on a transparent background, for light and dark pages.

    Args:
        title: The text above the plot.
        lines: The lines to draw.
        x_label: The label of the horizontal axis.
        caption: The text below the plot.
        is_fraction: If True, the vertical axis covers at least [0, 1].
    """
    buffer = io.BytesIO()
    with matplotlib.rc_context(_RC_PARAMS):  # type: ignore[arg-type]
        figure = Figure((3.6, 2.1))
        axes = figure.add_axes((0.16, 0.21, 0.8, 0.72))
        for line in lines:
            marker = "o" if len(line.x) <= _MAX_MARKER_COUNT else ""
            style = marker + ("--" if line.is_dashed else "-")
            x, y = _downsample(line.x), _downsample(line.y)
            axes.plot(x, y, style, color=line.color, linewidth=1.6, markersize=4)
        axes.set_xlim(0, 1.03 * max(max(line.x) for line in lines))
        axes.set_xlabel(x_label, color=GRAY, fontsize=9, labelpad=2)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(colors=GRAY, labelsize=9, length=0)
        axes.spines[:].set_visible(False)
        axes.grid(color=GRAY, alpha=0.25, linewidth=0.6)
        # Include zero. Otherwise a change in the third decimal would fill the plot.
        axes.update_datalim([(0, 0), (0, 1 if is_fraction else 0)])
        axes.autoscale(axis="y")
        figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None})
    image_uri = make_data_uri("svg+xml", buffer.getvalue())
    return Plot(title=title, image_uri=image_uri, lines=lines, caption=caption)


def _downsample(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Reduces a long series to the means of `_MAX_POINT_COUNT` equal chunks."""
    points = np.asarray(values, float)
    if len(points) <= _MAX_POINT_COUNT:
        return points
    return np.array([chunk.mean() for chunk in np.array_split(points, _MAX_POINT_COUNT)])
