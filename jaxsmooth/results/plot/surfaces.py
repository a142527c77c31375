"""A function of two variables, as contours."""

from typing import Any

import numpy as np
import scipy  # which loads each of its modules when that is first used

from jaxsmooth.results.fit import Fit
from jaxsmooth.results.plot.axes import CROWD, Options, as_text, on_axis, plt
from jaxsmooth.results.plot.curves import folding
from jaxsmooth.results.terms import TermFit

_GRID = 64
_TOO_FAR = 0.1  # from the nearest row, with each axis scaled to 1


def draw_surface(fit: Fit, ax: Any, options: Options, level: int | None = None) -> None:
    """Over the first two variables, with the others at their medians, or the last at a factor's `level`."""
    design, deriv = fit.problem.design, options.deriv
    live = np.asarray(design.weights) > 0
    if level is not None:
        live &= np.asarray(design.x)[:, -1] == level
    x = np.array(design.x)[live] if live.any() else np.array(design.levels).T  # a stream keeps only its ends
    names, axes = fit.labels.x_names(x.shape[1]), (ax.xaxis, ax.yaxis)
    for j, axis in enumerate(axes):
        x[:, j] = folding(fit, j, x[:, j].copy(), axis, names[j])(x[:, j])
    low, high = x[:, :2].min(axis=0), x[:, :2].max(axis=0)
    grid = np.meshgrid(*np.linspace(low, high, _GRID).T)
    held = np.median(x[:, 2:], axis=0)
    heights = np.asarray(fit.in_days.predict(np.stack(np.broadcast_arrays(*grid, *held), axis=-1), deriv))

    seen = heights
    if live.any():
        cells = np.unique(
            np.rint((x[:, :2] - low) / np.where(high > low, high - low, 1) * 4 * _GRID) @ [1, 1j]
        )
        steps = np.stack(np.meshgrid(*[np.linspace(0, 1, _GRID)] * 2), axis=-1)
        distances = scipy.spatial.KDTree(np.column_stack([cells.real, cells.imag]) / (4 * _GRID)).query(
            steps
        )[0]
        heights, seen = np.ma.masked_where(distances > _TOO_FAR, heights), heights[distances < 1.5 / _GRID]
    # Even a short extrapolation can run wild, so the colours span the surface beside the data alone.
    levels = plt.MaxNLocator(15).tick_values(seen.min(), seen.max())
    extend = ["neither", "min", "max", "both"][
        int(heights.min() < levels[0]) + 2 * int(heights.max() > levels[-1])
    ]

    def placed(pair: Any) -> list[np.ndarray]:
        return [on_axis(axis, pair[j], fit.labels, j, len(names)) for j, axis in enumerate(axes)]

    title = f"effect on {fit.labels.y_name}" if isinstance(fit, TermFit) else fit.labels.y_name
    title = title if deriv == 0 else f"derivative {deriv} of {title}"
    title += "".join(f" at the median {name}" for name in names[2 : len(names) - (level is not None)])
    contours = ax.contourf(*placed(grid), heights, **{"levels": levels, "extend": extend} | options.contours)
    ax.figure.colorbar(contours, ax=ax, label=as_text(title))
    if len(x) <= CROWD and live.any() and (options.residuals or options.rug):
        ax.plot(*placed(x.T), ".", color="white", markeredgecolor="0.2", markeredgewidth=0.3, markersize=3.5)
