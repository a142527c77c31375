"""The panels of factors, their interactions and other terms with no penalty."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from jaxsmooth.inputs.labels import Labels, Variable
from jaxsmooth.results.plot.axes import (
    Options,
    as_text,
    legend,
    name_axis,
    on_axis,
    rug,
    scatter,
)
from jaxsmooth.results.plot.curves import (
    draw_line,
)
from jaxsmooth.results.tables import own_x
from jaxsmooth.support.checks import require_level

_POINTS = 128  # on a line


def level_names(term: Any, column: int) -> Any:
    return term.labels.levels(column, term._own_smoother.codings[column].levels)


def _variables(term: Any) -> list[tuple[Any, np.ndarray]]:
    """What an unpenalised term is a function of, with each one's numbers in every row."""
    if (encoder := term.labels.encoder) is not None:
        return [(own.variable, own.read(encoder.data, strict=False)) for own in encoder.parts[0][0].sources]
    x, codings = own_x(term).reshape(term.layout.size, -1).T, term._own_smoother.codings
    levels = [tuple(level_names(term, j)) if j in codings else None for j in range(len(x))]
    return [
        (replace(term.labels.variable(j), name=name, levels=levels[j]), x[j])
        for j, name in enumerate(term.labels.x_names(len(x)))
    ]


def draw_unpenalized(term: Any, ax: Any, options: Options) -> None:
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

    found, own = term.whole._estimates[0], term.whole.problem.model.unknowns(term.index)
    x, regressors = own_x(term).reshape(term.layout.size, -1)[live], term._own_smoother.regressors
    zeros = np.zeros((len(cells), 1)) if factors else np.mean(regressors(x), axis=0, keepdims=True)
    if factors and len(numbers) == 1:  # each level's line is 0 at its row nearest the middle
        order = np.lexsort((np.abs(numbers[0][1] - numbers[0][1].mean()), cell))
        zeros = regressors(x[order[np.searchsorted(cell[order], np.arange(len(cells)))]])

    critical = scipy.special.stdtrit(min(float(found.freedom), 1e12), (1 + options.level) / 2)

    def at(rows: Any) -> list[np.ndarray]:
        contrasts = regressors(x[rows]) - zeros[cell[rows]]
        estimate, se = contrasts @ found.theta[own], np.linalg.norm(contrasts @ found.whitener[own], axis=1)
        margin = critical * se * found.sigma2**0.5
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
        legend(ax, lines, ", ".join(str(variable.name) for variable, _ in factors))
    else:
        firsts = np.unique(cell, return_index=True)[1]
        _draw_levels(ax, [variable for variable, _ in factors], cells, at(firsts), options)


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
        along = on_axis(ax.xaxis, x[cell == j], labels)
        style = {"color": lines[-1].get_color(), "alpha": 0.35}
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
        own = series == j
        label = ", ".join(str(v.levels[code]) for v, code in zip(factors[1:], codes, strict=True))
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
    legend(ax, points, ", ".join(variable.name for variable in factors[1:]))
