"""What the figures share: axes, users' text, dates and crowds of points."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxsmooth.inputs.dates import DATES, DURATIONS, from_days
from jaxsmooth.inputs.labels import Labels
from jaxsmooth.support.optional import load

plt = load("matplotlib.pyplot", extra="plot")
CROWD = 5000  # more points than this are drawn as pixels
COLOURS = 10  # more curves than Matplotlib has colours are drawn as bare lines
_OF_CONTOURS = ("cmap", "levels", "norm", "vmin", "vmax")


class Options(NamedTuple):
    """Those of `Fit.plot`."""

    deriv: Any = 0
    level: float = 0.95
    kind: str | None = "pointwise"
    residuals: bool = True
    rug: bool = False
    style: Mapping[str, Any] = MappingProxyType({})

    def line(self, index: int, **defaults: Any) -> dict[str, Any]:
        """The style of one of the lines in a panel."""
        own = {
            k: v[index % len(v)] if isinstance(v, list) else v
            for k, v in self.style.items()
            if k not in _OF_CONTOURS
        }
        return (
            {"linewidth": 1.8}
            | defaults
            | load("matplotlib.cbook", extra="plot").normalize_kwargs(own, plt.Line2D)
        )

    @property
    def contours(self) -> dict[str, Any]:
        return {name: value for name, value in self.style.items() if name in _OF_CONTOURS}


def one_axes(ax: Any) -> Any:
    if ax is not None and not isinstance(ax, plt.Axes):
        raise TypeError(f"`ax` must be one Matplotlib Axes, not a {type(ax).__name__}.")
    return plt.subplots(figsize=(6.4, 4), layout="constrained")[1] if ax is None else ax


def panels(axes: Any, count: int, columns: int) -> np.ndarray:
    if axes is None:
        rows, columns = -(-count // columns), min(count, columns)
        figure = plt.figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, j + 1) for j in range(count)]
    if np.size(axes) < count:
        raise ValueError(f"`ax` holds {np.size(axes)} axes. Give one for each of the {count} panels.")
    return np.ravel(axes)


def as_text(name: Any) -> str:
    """Text that Matplotlib neither reads as mathematics nor, for a leading _, drops from a legend."""
    text = str(name).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def name_axis(axis: Any, text: str) -> None:
    """Label an axis, unless the user has."""
    if not axis.get_label_text():
        axis.set_label_text(text.replace("$", r"\$"))


def on_axis(axis: Any, values: Any, labels: Labels, column: int = 0, count: int = 1) -> np.ndarray:
    """Values of one column of x as the axis takes them, which this names and, for dates, formats."""
    variable = labels.variable(column)
    name_axis(axis, labels.x_names(count)[column] + " (days)" * (variable.kind == DURATIONS))
    if variable.kind != DATES:
        return np.asarray(values)
    dates = load("matplotlib.dates", extra="plot")
    if not axis.have_units():
        axis.axis_date(variable.zone)
        locator = dates.AutoDateLocator(variable.zone, minticks=3, maxticks=7)
        axis.set_major_locator(locator)
        axis.set_major_formatter(dates.ConciseDateFormatter(locator, variable.zone))
    return from_days(np.asarray(values), DATES)


def scatter(ax: Any, x: Any, y: Any, **style: Any) -> None:
    crowded = len(x) > CROWD
    style = {"color": "0.7" if crowded else "0.5", "markersize": 5 if len(x) <= 500 else 3} | style
    ax.plot(x, y, "," if crowded else ".", markeredgewidth=0, rasterized=crowded, zorder=0.9, **style)


def rug(ax: Any, x: np.ndarray, colour: Any) -> None:
    x = np.unique(x)
    style = {"color": colour, "markersize": 12, "markeredgewidth": 0.6, "rasterized": len(x) > CROWD}
    ax.plot(x, np.zeros(len(x)), "|", transform=ax.get_xaxis_transform(), **style)


def legend(ax: Any, lines: list, title: str) -> None:
    if 1 < len(lines) <= COLOURS:
        size = "small" if len(lines) <= 3 else "x-small"
        ax.set_ymargin(0.05 * len(lines))  # room for it
        ax.legend(
            handles=lines,
            title=as_text(title),
            frameon=False,
            fontsize=size,
            title_fontsize=size,
            ncols=1 + len(lines) // 4,
        )
