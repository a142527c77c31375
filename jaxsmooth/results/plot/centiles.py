"""The chart of several quantiles."""

from typing import Any

import numpy as np

from jaxsmooth.results.plot.axes import (
    COLOURS,
    Options,
    as_text,
    name_axis,
    on_axis,
    one_axes,
    panels,
    plt,
    rug,
    scatter,
)
from jaxsmooth.results.plot.curves import curve_grid, draw_line, estimates, quantity

_MOST_PANELS = 12


def draw_chart(fit: Any, ax: Any, options: Options) -> Any:
    """Along the model's one variable, with a panel for each combination of any factors."""
    first, is_matrix = fit[0], fit._own_smoother.x_ndim == 2
    y, weights = map(np.asarray, first._given)
    x, y = np.asarray(first.problem.design.x).reshape(len(y), -1)[weights > 0], y[weights > 0]
    codings = getattr(fit._own_smoother, "codings", {})
    factors = [j for j, coding in sorted(codings.items()) if coding.levels]
    numbers = [j for j in range(x.shape[1]) if j not in factors]
    groups, group = np.unique(x[:, factors], axis=0, return_inverse=True)
    if not numbers or np.ptp(x[:, numbers], axis=1).any() or len(groups) > _MOST_PANELS:
        raise ValueError("A chart has one variable, and perhaps a few groups. Pick a level: fit[i].plot().")

    axes = panels(ax, len(groups), columns=3) if factors else [one_axes(ax)]
    for panel in axes[1 : len(groups)] if ax is None else ():
        panel.sharey(axes[0])
    names, levels = fit.labels.x_names(x.shape[1]), np.asarray(fit.family.level)
    colours = plt.colormaps["viridis"](np.linspace(0, 0.85, len(levels)))
    options = options._replace(kind=options.kind if len(levels) <= COLOURS else None)
    for g, panel in enumerate(axes[: len(groups)]):
        own = x[group == g, numbers[0]]
        grid = curve_grid(own, float(np.nanmax(fit.df)))
        points = np.repeat(grid[:, None], x.shape[1], axis=1)
        points[:, factors] = groups[g]
        curves = np.array(estimates(fit, points if is_matrix else grid, options))
        along, own = (
            on_axis(panel.xaxis, values, fit.labels, numbers[0], x.shape[1]) for values in (grid, own)
        )
        for rank, i in reversed(list(enumerate(np.argsort(levels)))):
            style = options.line(i, color=colours[rank], label=f"{100 * levels[i]:g}%", linewidth=1.4)
            draw_line(panel, along, curves[:, i], style)
        if options.residuals and options.deriv == 0:
            scatter(panel, own, y[group == g])
        if options.rug:
            rug(panel, own, "0.5")
        name_axis(panel.yaxis, quantity(fit.labels, fit.labels.y_name, options.deriv))
        codes = zip(factors, groups[g].astype(int), strict=True)
        title = (f"{names[j]} = {fit.labels.levels(j, codings[j].levels)[code]}" for j, code in codes)
        if factors:
            panel.set_title(as_text(", ".join(dict.fromkeys(title))), fontsize="medium")
    if len(levels) <= COLOURS:
        axes[len(groups) - 1].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return axes if factors else axes[0]
