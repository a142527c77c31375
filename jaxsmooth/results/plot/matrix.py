"""The smoother matrix L, and its rows."""

from typing import Any

import numpy as np

from jaxsmooth.inputs.frames import read_new_x
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.plot.axes import name_axis, on_axis, one_axes
from jaxsmooth.results.tables import own_x

_MOST_ROWS = 1024  # a figure has no more pixels than this


def _ordered(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """The rows that count, in order of x if that is one variable, and their x."""
    x = own_x(fit)
    rows = np.flatnonzero(np.asarray(fit.weights) > 0)
    rows = rows[np.argsort(x[rows], kind="stable")] if x.ndim == 1 else rows
    return rows, x[rows]


def draw_matrix(fit: Fit, ax: Any) -> Any:
    fit._require_single("plot_matrix")
    rows, x = _ordered(fit)
    step = -(-len(rows) // _MOST_ROWS)
    matrix = np.asarray(fit.in_days.matrix(x[::step]))[:, rows]
    # The few large entries at the ends would wash out the rest.
    ax, limit, end = one_axes(ax), np.nanquantile(np.abs(matrix).max(axis=1), 0.95), len(rows) - 0.5
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit, extent=(-0.5, end, end, -0.5))
    ax.figure.colorbar(image, ax=ax, label="entry of L", extend="max")
    order = f", in order of {fit.labels.x_names(1)[0]}" * (x.ndim == 1)
    name_axis(ax.xaxis, f"observation{order}")
    name_axis(ax.yaxis, "fitted value")
    return ax


def draw_rows(fit: Fit, ax: Any, at: Any) -> Any:
    fit._require_single("plot_rows")
    rows, x = _ordered(fit)
    if x.ndim != 1:
        raise ValueError("`plot_rows` needs one variable. Use plot_matrix, or a term of an additive model.")
    points = np.linspace(x[0], x[-1], 5) if at is None else np.ravel(read_new_x(at, fit.labels, False, "at"))
    weights = np.asarray(fit.in_days.matrix(points))[:, rows]
    ax = one_axes(ax)
    along, marks = (on_axis(ax.xaxis, values, fit.labels) for values in (x, points))
    for mark, row in zip(marks, weights, strict=True):
        (line,) = ax.plot(along, row, marker="." * (len(x) <= 200), markersize=4, linewidth=1)
        ax.axvline(mark, color=line.get_color(), linestyle=":", linewidth=1)
    name_axis(ax.yaxis, "weight in the estimate")
    return ax
