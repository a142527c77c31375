"""The figure that suits a fit, and a panel for each kind of term."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy

from jaxsmooth.results.fit import Fit
from jaxsmooth.results.plot.axes import (
    COLOURS,
    Options,
    as_text,
    legend,
    name_axis,
    on_axis,
    one_axes,
    panels,
    plt,
    rug,
    scatter,
)
from jaxsmooth.results.plot.centiles import draw_chart
from jaxsmooth.results.plot.curves import (
    curve_grid,
    draw_agreement,
    draw_curve,
    draw_line,
    draw_several,
    estimates,
    folding,
    quantity,
)
from jaxsmooth.results.plot.surfaces import draw_surface
from jaxsmooth.results.plot.unpenalized import draw_unpenalized, level_names
from jaxsmooth.results.tables import own_x
from jaxsmooth.results.terms import TermFit
from jaxsmooth.smoothers.terms.additive import Additive
from jaxsmooth.smoothers.terms.by import By
from jaxsmooth.smoothers.terms.linear import Linear
from jaxsmooth.smoothers.terms.random import Random
from jaxsmooth.smoothers.terms.tensor import Tensor

Panel = tuple[str, Callable[[Any, Options], Any]]  # a title, and what draws it


def draw_fit(fit: Fit, ax: Any, options: Options) -> Any:
    smoother = fit._own_smoother
    if fit._is_chart:
        return draw_chart(fit, ax, options)
    if smoother.x_ndim == 1 and fit.status.ndim == 1:
        names = fit.labels.y if len(fit.labels.y) > 1 else range(len(fit.status))
        return draw_several([(fit, len(names))], names, fit.__getitem__, ax, options)
    fit._require_single("plot")
    is_whole = isinstance(smoother, Additive) and not isinstance(ax, plt.Axes)
    parts = [panel for own in (fit.terms if is_whole else [fit]) for panel in _panels(own)]
    if not is_whole and len(parts) == 1:
        parts[0][1](ax := one_axes(ax), options)
        return ax
    axes = panels(ax, len(parts), columns=2 if len(parts) == 4 else 3)
    for (title, draw), panel in zip(parts, axes, strict=False):
        draw(panel, options)
        panel.set_title(as_text(title), fontsize="medium", wrap=True)
    return axes


def _panels(fit: Any) -> list[Panel]:
    term: Any = fit._own_smoother
    title = fit.name + f", df {float(fit.df):.1f}" * bool(term.lams) if isinstance(fit, TermFit) else ""
    inner = term.term if isinstance(term, By) else term
    if isinstance(inner, Tensor) and isinstance(term, By) and term.levels:
        levels = enumerate(level_names(fit, term.width - 1))
        return [(f"{fit.name}[{name}]", partial(draw_surface, fit, level=j)) for j, name in levels]
    draw: Callable = draw_curve if term.x_ndim == 1 else draw_agreement
    if isinstance(inner, Tensor):
        draw = draw_surface
    elif isinstance(term, Random):
        draw = _draw_effects
    elif isinstance(fit, TermFit) and not term.lams and not isinstance(term, Linear):
        draw = draw_unpenalized
    elif isinstance(term, By):
        draw = _draw_varying
    return [(title, partial(draw, fit))]


def _live_rows(term: TermFit, options: Options) -> tuple[np.ndarray, np.ndarray | None]:
    """Which rows count, and their partial residuals if those are to be drawn."""
    live = np.asarray(term.weights) > 0
    wanted = options.residuals and options.deriv == 0
    return live, np.add(np.asarray(term.fitted), np.asarray(term.residuals))[live] if wanted else None


def _draw_varying(term: Any, ax: Any, options: Options) -> None:
    """Each level's curve over its own range, or the curve that a number multiplies."""
    is_factor, names = bool(term._own_smoother.levels), term.labels.x_names(2)
    live, partial_residuals = _live_rows(term, options._replace(residuals=options.residuals and is_factor))
    x, by = own_x(term)[live].T
    x, by = folding(term, 0, x, ax.xaxis, names[0])(x), by if is_factor else np.ones(len(x))
    codes = np.unique(by)
    grids = [curve_grid(x[by == code], float(term.df) / len(codes)) for code in codes]
    points = np.column_stack([np.concatenate(grids), np.repeat(codes, list(map(len, grids)))])
    curves = estimates(term, points, options._replace(kind=options.kind if len(codes) <= COLOURS else None))
    lines = []
    for j, code in enumerate(codes):
        own, rows = points[:, 1] == code, by == code
        label = as_text(level_names(term, 1)[int(code)]) if is_factor else ""
        along = on_axis(ax.xaxis, points[own, 0], term.labels, 0, 2)
        lines.append(draw_line(ax, along, [curve[own] for curve in curves], options.line(j, label=label)))
        along, colour = on_axis(ax.xaxis, x[rows], term.labels, 0, 2), lines[-1].get_color()
        if partial_residuals is not None:
            scatter(ax, along, partial_residuals[rows], color=colour, alpha=0.35)
        if options.rug:
            rug(ax, along, colour)
    legend(ax, lines, names[1])
    effect = f"effect on {term.labels.y_name}" + f"\nper unit of {names[1]}" * (not is_factor)
    name_axis(ax.yaxis, quantity(term.labels, effect, options.deriv))


def _draw_effects(term: Any, ax: Any, options: Options) -> None:
    """The predicted effects against normal quantiles."""
    codes = own_x(term).reshape(term.layout.size, -1)[np.asarray(term.weights) > 0, 0]
    effects = np.sort(np.asarray(term.coef)[np.unique(codes).astype(int)])
    expected = scipy.special.ndtri((np.arange(len(effects)) + 0.5) / len(effects))
    (line,) = ax.plot(expected[[0, -1]], expected[[0, -1]] * effects.std(), **options.line(0, linewidth=1))
    scatter(ax, expected, effects, color=line.get_color(), markersize=6)
    name_axis(ax.xaxis, "normal quantile")
    per = f"\nper unit of {term.labels.x_names(2)[1]}" if term._own_smoother.slope else ""
    name_axis(ax.yaxis, f"effect on {term.labels.y_name}{per}")
