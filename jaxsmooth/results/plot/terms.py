"""The figure that suits a fit, and a panel for each kind of term."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy

from jaxsmooth.inputs.labels import Labels, Variable
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.plot.axes import (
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
from jaxsmooth.results.plot.curves import (
    COLOURS,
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
from jaxsmooth.results.summary import estimates_of
from jaxsmooth.results.tables import own_x
from jaxsmooth.results.terms import TermFit
from jaxsmooth.smoothers.terms.additive import Additive
from jaxsmooth.smoothers.terms.by import By
from jaxsmooth.smoothers.terms.linear import Linear
from jaxsmooth.smoothers.terms.random import Random
from jaxsmooth.smoothers.terms.tensor import Tensor
from jaxsmooth.support.checks import require_level

Panel = tuple[str, Callable[[Any, Options], Any]]  # a title, and what draws it
_POINTS = 128  # on the line of an unpenalised term


def draw_fit(fit: Fit, ax: Any, options: Options) -> Any:
    smoother = fit._own_smoother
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
        levels = enumerate(_level_names(fit, term.width - 1))
        return [(f"{fit.name}[{name}]", partial(draw_surface, fit, level=j)) for j, name in levels]
    draw: Callable = draw_curve if term.x_ndim == 1 else draw_agreement
    if isinstance(inner, Tensor):
        draw = draw_surface
    elif isinstance(term, Random):
        draw = _draw_effects
    elif isinstance(fit, TermFit) and not term.lams and not isinstance(term, Linear):
        draw = _draw_unpenalized
    elif isinstance(term, By):
        draw = _draw_varying
    return [(title, partial(draw, fit))]


def _level_names(term: Any, column: int) -> Any:
    return term.labels.variable(column).levels or range(term._own_smoother.codings[column].levels)


def _live_rows(term: TermFit, options: Options) -> tuple[np.ndarray, np.ndarray | None]:
    """Which rows count, and their partial residuals if those are to be drawn."""
    live = np.asarray(term.weights) > 0
    wanted = options.residuals and options.deriv == 0
    return live, np.add(np.asarray(term.fitted), np.asarray(term.residuals))[live] if wanted else None


def _legend(ax: Any, lines: list, title: str) -> None:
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


def _draw_varying(term: Any, ax: Any, options: Options) -> None:
    """Each level's curve over its own range, or the curve that a number multiplies."""
    is_factor, names = bool(term._own_smoother.levels), term.labels.x_names(2)
    live, partial_residuals = _live_rows(term, options._replace(residuals=options.residuals and is_factor))
    x, by = own_x(term)[live].T
    x, by = folding(term, 0, x, ax.xaxis, names[0])(x), by if is_factor else np.ones(len(x))
    codes = np.unique(by)
    grids = [curve_grid(x[by == code], float(term.df) / len(codes)) for code in codes]
    points = np.column_stack([np.concatenate(grids), np.repeat(codes, list(map(len, grids)))])
    curves, lines = (
        estimates(term, points, options._replace(kind=options.kind if len(codes) <= COLOURS else None)),
        [],
    )
    for j, code in enumerate(codes):
        own, rows = points[:, 1] == code, by == code
        label = as_text(_level_names(term, 1)[int(code)]) if is_factor else ""
        along = on_axis(ax.xaxis, points[own, 0], term.labels, 0, 2)
        lines.append(draw_line(ax, along, [curve[own] for curve in curves], options.line(j, label=label)))
        along, colour = on_axis(ax.xaxis, x[rows], term.labels, 0, 2), lines[-1].get_color()
        if partial_residuals is not None:
            scatter(ax, along, partial_residuals[rows], color=colour, alpha=0.35)
        if options.rug:
            rug(ax, along, colour)
    _legend(ax, lines, names[1])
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


def _variables(term: Any) -> list[tuple[Any, np.ndarray]]:
    """What an unpenalised term is a function of, with each one's numbers in every row."""
    if (encoder := term.labels.encoder) is not None:
        return [(own.variable, own.read(encoder.data, strict=False)) for own in encoder.parts[0][0].sources]
    x, codings = own_x(term).reshape(term.layout.size, -1).T, term._own_smoother.codings
    levels = [tuple(_level_names(term, j)) if j in codings else None for j in range(len(x))]
    return [
        (replace(term.labels.variable(j), name=name, levels=levels[j]), x[j])
        for j, name in enumerate(term.labels.x_names(len(x)))
    ]


def _draw_unpenalized(term: Any, ax: Any, options: Options) -> None:
    """The term at rows of the data, ± t × se. A factor's first level is 0, and a line is centred."""
    if options.deriv != 0:
        raise ValueError(
            f"The term {term.name} has no derivative. Plot the others: fit.terms[…].plot(deriv=…)."
        )
    require_level(options.level)
    live = np.asarray(term.weights) > 0
    variables = [(variable, values[live]) for variable, values in _variables(term)]
    factors, numbers = (
        [own for own in variables if (own[0].levels is None) == kind] for kind in (False, True)
    )
    codes = np.stack([values for _, values in factors] or [np.zeros(live.sum())]).astype(int)
    flat, cell = np.unique(np.ravel_multi_index(tuple(codes), codes.max(axis=1) + 1), return_inverse=True)
    cells = np.transpose(np.unravel_index(flat, codes.max(axis=1) + 1))
    names = [
        ", ".join(str(v.levels[code]) for (v, _), code in zip(factors, own, strict=False)) for own in cells
    ]

    found, own = estimates_of(term.whole)[0], term.whole.problem.model.unknowns(term.index)
    x, regressors = own_x(term).reshape(term.layout.size, -1)[live], term._own_smoother.regressors
    zeros = np.zeros((len(cells), 1)) if factors else np.mean(regressors(x), axis=0, keepdims=True)
    if factors and len(numbers) == 1:  # each level's line is 0 at its row nearest the middle
        order = np.lexsort((np.abs(numbers[0][1] - numbers[0][1].mean()), cell))
        zeros = regressors(x[order[np.searchsorted(cell[order], np.arange(len(cells)))]])

    def at(rows: Any) -> list[np.ndarray]:
        contrasts = regressors(x[rows]) - zeros[cell[rows]]
        estimate, se = contrasts @ found.theta[own], np.linalg.norm(contrasts @ found.whitener[own], axis=1)
        margin = (
            scipy.special.stdtrit(min(float(found.freedom), 1e12), (1 + options.level) / 2)
            * se
            * found.sigma2**0.5
        )
        return [estimate] if options.kind is None else [estimate, estimate - margin, estimate + margin]

    effect = f"effect on {term.labels.y_name}"
    if len(numbers) > 1:
        rows = np.arange(0, len(x), 1 + len(x) // 4096)
        pair = [
            on_axis(axis, v[rows], Labels((own,)))
            for axis, (own, v) in zip((ax.xaxis, ax.yaxis), numbers, strict=False)
        ]
        points = ax.scatter(*pair, c=at(rows)[0], s=8, cmap=options.contours.get("cmap"))
        ax.figure.colorbar(points, ax=ax, label=as_text(effect))
        return
    name_axis(ax.yaxis, effect)
    if numbers:
        residuals = np.asarray(term.residuals)[live] + at(slice(None))[0] if options.residuals else None
        lines = _draw_lines(ax, *numbers[0], cell, names, at, residuals, options)
        _legend(ax, lines, ", ".join(str(variable.name) for variable, _ in factors))
    else:
        _draw_levels(
            ax,
            [variable for variable, _ in factors],
            cells,
            at(np.unique(cell, return_index=True)[1]),
            options,
        )


def _draw_lines(
    ax: Any,
    variable: Variable,
    x: np.ndarray,
    cell: np.ndarray,
    names: list[str],
    at: Callable,
    residuals: Any,
    options: Options,
) -> list:
    picked, labels, lines = [], Labels((variable,)), []
    for j in range(len(names)):
        rows = np.flatnonzero(cell == j)
        distinct, first = np.unique(x[rows], return_index=True)
        spread = np.searchsorted(distinct, np.linspace(distinct[0], distinct[-1], _POINTS))
        picked.append(rows[first[np.unique(spread)]])
    curves = np.split(np.array(at(np.concatenate(picked))), np.cumsum(list(map(len, picked)))[:-1], axis=1)
    for j, (rows, own) in enumerate(zip(picked, curves, strict=True)):
        lines.append(
            draw_line(ax, on_axis(ax.xaxis, x[rows], labels), own, options.line(j, label=as_text(names[j])))
        )
        along, style = (
            on_axis(ax.xaxis, x[cell == j], labels),
            {"color": lines[-1].get_color(), "alpha": 0.35},
        )
        if residuals is not None:
            scatter(ax, along, residuals[cell == j], **style if len(names) > 1 else {})
        if options.rug:
            rug(ax, along, lines[-1].get_color())
    return lines


def _draw_levels(
    ax: Any, factors: list[Any], cells: np.ndarray, values: list[np.ndarray], options: Options
) -> None:
    """The first factor runs along the axis, and the others' levels stand side by side."""
    others, series = np.unique(cells[:, 1:], axis=0, return_inverse=True)
    points = []
    for j, codes in enumerate(others):
        own, label = (
            series == j,
            ", ".join(str(v.levels[code]) for v, code in zip(factors[1:], codes, strict=True)),
        )
        along = cells[own, 0] + 0.6 * ((j + 0.5) / len(others) - 0.5)
        style = options.line(j, label=as_text(label), marker="o", markersize=5) | {"linestyle": "none"}
        points += ax.plot(along, values[0][own], **style)
        if len(values) > 1:
            ax.vlines(along, values[1][own], values[2][own], color=points[-1].get_color())
    names = [as_text(level) for level in factors[0].levels]
    step, style = 1 + len(names) // 36, {}
    if len(names) > 10:
        style = {"rotation": 90, "fontsize": "small" if len(names) <= 20 else "xx-small"}
    elif max(map(len, names)) * len(names) > 36:
        style = {"rotation": 25, "ha": "right", "rotation_mode": "anchor", "fontsize": "small"}
    ax.set_xticks(range(0, len(names), step), names[::step], **style)
    ax.set_xlim(-0.5, len(names) - 0.5)
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    name_axis(ax.xaxis, factors[0].name)
    _legend(ax, points, ", ".join(variable.name for variable in factors[1:]))
