"""Fitted curves, their derivatives, surfaces and the terms of an additive model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsmooth.inputs.dates import NUMBERS
from jaxsmooth.inputs.labels import Labels
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.plot.axes import CROWD, as_text, name_axis, on_axis, one_axes, panels, plt, scatter
from jaxsmooth.results.tables import own_x
from jaxsmooth.results.terms import TermFit
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.smoothers.terms.additive import Additive
from jaxsmooth.smoothers.terms.tensor import Tensor

_COLOURS = 10  # more curves than Matplotlib has colours are drawn as bare lines


def draw_fit(fit: Fit, ax: Any, deriv: Any, level: float, kind: str | None) -> Any:
    smoother = fit._own_smoother
    if smoother.x_ndim == 1 and fit.status.ndim == 1:
        names = fit.labels.y if len(fit.labels.y) > 1 else range(len(fit.status))
        return draw_several([(fit, len(names))], names, fit.__getitem__, ax, deriv, level, kind)
    fit._require_single("plot")
    if isinstance(smoother, Additive) and not isinstance(ax, plt.Axes):
        axes = panels(ax, len(fit.terms), columns=3)
        for term, panel in zip(fit.terms, axes, strict=False):
            draw_fit(term, panel, deriv, level, kind).set_title(f"df {term.df:.1f}")
        return axes
    ax = one_axes(ax)
    if isinstance(smoother, Tensor):
        _draw_surface(fit, ax, deriv)
    elif smoother.x_ndim == 1:
        _draw_curve(fit, ax, deriv, level, kind)
    elif deriv != 0:
        raise ValueError("This plot shows y against ŷ, which has no derivative. Leave `deriv` out.")
    else:
        _draw_agreement(fit, ax)
    return ax


def draw_several(
    batches: list[tuple[Fit, int]], names: Any, pick: Any, ax: Any, deriv: int, level: float, kind: str | None
) -> Any:
    """The first so many curves of each batch: each with its data and band if few, or else as lines."""
    labels = batches[0][0].labels
    if batches[0][0]._own_smoother.x_ndim != 1:
        raise ValueError("Only curves in one variable share a plot. Pick one with fit[i].")
    ax = one_axes(ax)
    name_axis(ax.yaxis, _quantity(labels, labels.y_name, deriv))
    if len(names) <= _COLOURS:
        lines = [_draw_curve(pick(i), ax, deriv, level, kind, name) for i, name in enumerate(names)]
        ax.legend(handles=lines, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        return ax
    designs = [batch.problem.design for batch, _ in batches]
    ends = [_ends(np.asarray(design.x), np.asarray(design.weights) > 0) for design in designs]
    grid = np.linspace(min(low.min() for low, _ in ends), max(high.max() for _, high in ends), 256)
    x = on_axis(ax.xaxis, grid, labels)
    for (batch, count), (low, high) in zip(batches, ends, strict=True):
        curves = np.where((low <= grid) & (grid <= high), batch.in_days.predict(grid, deriv), np.nan)
        ax.plot(x, curves[:count].T, color="C0", linewidth=0.8, alpha=max(0.05, 3 / len(names) ** 0.5))
    return ax


def _ends(x: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.where(live, x, np.inf).min(-1, keepdims=True), np.where(live, x, -np.inf).max(-1, keepdims=True)


def _quantity(labels: Labels, name: str, deriv: int) -> str:
    if deriv == 0:
        return name
    per = "" if labels.variable().kind == NUMBERS else ", per day" + {1: "", 2: "²"}.get(deriv, f"^{deriv}")
    return {1: "slope", 2: "second derivative"}.get(deriv, f"derivative {deriv}") + f" of {name}{per}"


def _grid(fit: Fit, x: np.ndarray) -> np.ndarray:
    """Quantiles follow the detail where x is dense, and equal steps cross the gaps."""
    detail = 128 if fit._own_smoother.stepwise else np.nan_to_num(fit.df)
    shares = np.linspace(0, 1, 128 if detail <= 20 else 1024 if detail <= 256 else 4096)
    quantiles = np.quantile(x[:: 1 + len(x) // 2**16], shares)
    return np.union1d(quantiles, np.linspace(x.min(), x.max(), len(shares)))


def _period(fit: Fit, column: int) -> Any:
    return fit._own_smoother.period_of(column) if isinstance(fit._own_smoother, BasisSmoother) else None


def _folding(period: Any, x: np.ndarray, axis: Any, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """A map of x on to its first period, if it spans many: too many to see, or for a grid to follow."""
    if period is None or not len(x) or not np.ptp(x) > 3 * period:
        return lambda values: values
    name_axis(axis, f"{name}, folded on one period")
    return lambda values: x.min() + (values - x.min()) % float(period)


def _draw_curve(fit: Fit, ax: Any, deriv: int, level: float, kind: str | None, name: Any = None) -> Any:
    design, plain = fit.problem.design, fit.in_days
    y, weights = map(np.asarray, fit._given)
    live = weights > 0
    x, y = np.asarray(design.x)[live], y[live]
    fold = _folding(_period(fit, 0), x, ax.xaxis, fit.labels.x_names(1)[0])
    ends = np.asarray(design.levels)  # all that a stream keeps. An empty group has none.
    grid = _grid(fit, fold(x) if len(x) else np.where(np.isfinite(ends), ends, np.nan))
    along = on_axis(ax.xaxis, grid, fit.labels)
    label = f"{type(fit._own_smoother).__name__}, df {fit.df:.1f}" if name is None else as_text(name)
    banded = kind is not None and np.isfinite(fit.sigma2)
    curves = plain._with_band(grid, deriv, level, str(kind)) if banded else (plain.predict(grid, deriv),)
    curve, *band = map(np.asarray, curves)  # or Matplotlib would iterate in JAX
    (line,) = ax.plot(along, curve, linewidth=1.8, label=label)
    if band:
        label = f"{100 * level:g}% {kind} band" if name is None else ""
        ax.fill_between(along, *band, color=line.get_color(), alpha=0.25, linewidth=0, label=label)
    quantity = "effect on " * isinstance(fit, TermFit) + fit.labels.y_name
    if isinstance(fit, TermFit) and live.any():  # partial residuals: y less the other terms
        y = np.add(np.asarray(fit.fitted), np.asarray(fit.residuals))[live[: fit.layout.size]]
    if deriv == 0:
        style = {} if name is None else {"color": line.get_color(), "alpha": 0.5}
        scatter(ax, on_axis(ax.xaxis, fold(x), fit.labels), y, **style)
        _mark_set_aside(fit, ax, lambda rows: on_axis(ax.xaxis, fold(own_x(fit)[rows]), fit.labels))
    else:
        ax.axhline(0, color="0.5", linewidth=0.8, zorder=0)
    name_axis(ax.yaxis, _quantity(fit.labels, quantity, deriv))
    return line


def _mark_set_aside(fit: Fit, ax: Any, place: Callable[[np.ndarray], np.ndarray]) -> None:
    if fit.findings.kept is not None and (rows := np.asarray(fit.set_aside)).any():
        y = np.add(np.asarray(fit.fitted), np.asarray(fit.residuals))[rows]
        x, style = place(rows), {"color": "C3", "markersize": 5, "rasterized": len(y) > CROWD}
        low, high = ax.get_ylim()
        above, below = y > high + 2 * (high - low), y < low - 2 * (high - low)  # they would flatten the curve
        ax.plot(x[~above & ~below], y[~above & ~below], "x", label="set aside", **style)
        for far, edge, marker in ((above, 0.98, "^"), (below, 0.02, "v")):
            if far.any():
                ax.plot(x[far], np.full(far.sum(), edge), marker, transform=ax.get_xaxis_transform(), **style)


def _draw_agreement(fit: Fit, ax: Any) -> None:
    """A fit to a matrix x has no one axis, so this shows y against ŷ."""
    live = np.asarray(fit.weights) > 0
    fitted = np.asarray(fit.fitted)[live]
    scatter(ax, fitted, fitted + np.asarray(fit.residuals)[live])
    ends = [fitted.min(), fitted.max()]
    ax.plot(ends, ends, linewidth=1.8, label=f"{type(fit._own_smoother).__name__}, df {fit.df:.1f}")
    _mark_set_aside(fit, ax, lambda rows: np.asarray(fit.fitted)[rows])
    name_axis(ax.xaxis, "fitted")
    name_axis(ax.yaxis, fit.labels.y_name)


def _draw_surface(fit: Fit, ax: Any, deriv: Any) -> None:
    """Contours over the first two variables, with any third at its median."""
    design = fit.problem.design
    live = np.asarray(design.weights) > 0
    x = np.array(design.x)[live] if live.any() else np.array(design.levels).T  # a stream keeps only its ends
    names, axes = fit.labels.x_names(x.shape[1]), (ax.xaxis, ax.yaxis)
    for j, axis in enumerate(axes):
        x[:, j] = _folding(_period(fit, j), x[:, j].copy(), axis, names[j])(x[:, j])
    grid = np.meshgrid(*np.linspace(x.min(axis=0), x.max(axis=0), 64).T[:2])
    held = np.median(x[:, 2:], axis=0)
    heights = np.asarray(fit.in_days.predict(np.stack(np.broadcast_arrays(*grid, *held), axis=-1), deriv))

    def placed(pair: Any) -> list[np.ndarray]:
        return [on_axis(axis, pair[j], fit.labels, j, len(names)) for j, axis in enumerate(axes)]

    title = f"effect on {fit.labels.y_name}" if isinstance(fit, TermFit) else fit.labels.y_name
    title = title if deriv == 0 else f"derivative {deriv} of {title}"
    title += "".join(f" at the median {names[2]}" for _ in held)
    ax.figure.colorbar(ax.contourf(*placed(grid), heights, levels=15), ax=ax, label=as_text(title))
    if len(x) <= CROWD and live.any():
        ax.plot(*placed(x.T), ".", color="white", markersize=2)
