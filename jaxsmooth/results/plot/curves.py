"""Fitted curves and their derivatives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsmooth.inputs.dates import NUMBERS
from jaxsmooth.inputs.labels import Labels
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.plot.axes import (
    COLOURS,
    CROWD,
    Options,
    as_text,
    name_axis,
    on_axis,
    one_axes,
    rug,
    scatter,
)
from jaxsmooth.results.tables import own_x
from jaxsmooth.results.terms import TermFit
from jaxsmooth.smoothers.modelled import BasisSmoother


def draw_several(batches: list[tuple[Fit, int]], names: Any, pick: Any, ax: Any, options: Options) -> Any:
    """The first so many curves of each batch: each with its data and band if few, or else as lines."""
    labels, deriv = batches[0][0].labels, options.deriv
    if batches[0][0]._own_smoother.x_ndim != 1:
        raise ValueError("Only curves in one variable share a plot. Pick one with fit[i].")
    ax = one_axes(ax)
    name_axis(ax.yaxis, quantity(labels, labels.y_name, deriv))
    if len(names) <= COLOURS:
        lines = [draw_curve(pick(i), ax, options, name, i) for i, name in enumerate(names)]
        ax.legend(handles=lines, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        return ax
    designs = [batch.problem.design for batch, _ in batches]
    ends = [_ends(np.asarray(design.x), np.asarray(design.weights) > 0) for design in designs]
    grid = np.linspace(min(low.min() for low, _ in ends), max(high.max() for _, high in ends), 256)
    x = on_axis(ax.xaxis, grid, labels)
    for (batch, count), (low, high) in zip(batches, ends, strict=True):
        curves = np.where((low <= grid) & (grid <= high), batch.in_days.predict(grid, deriv), np.nan)
        style = options.line(0, color="C0", linewidth=0.8, alpha=max(0.05, 3 / len(names) ** 0.5))
        ax.plot(x, curves[:count].T, **style)
    return ax


def _ends(x: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.where(live, x, np.inf).min(-1, keepdims=True), np.where(live, x, -np.inf).max(-1, keepdims=True)


def quantity(labels: Labels, name: str, deriv: int) -> str:
    if deriv == 0:
        return name
    per = "" if labels.variable().kind == NUMBERS else ", per day" + {1: "", 2: "²"}.get(deriv, f"^{deriv}")
    return {1: "slope", 2: "second derivative"}.get(deriv, f"derivative {deriv}") + f" of {name}{per}"


def curve_grid(x: np.ndarray, df: float) -> np.ndarray:
    """Quantiles follow the detail where x is dense, and equal steps cross the gaps."""
    shares = np.linspace(0, 1, 128 if df <= 20 else 1024 if df <= 256 else 4096)
    quantiles = np.quantile(x[:: 1 + len(x) // 2**16], shares)
    return np.union1d(quantiles, np.linspace(x.min(), x.max(), len(shares)))


def folding(fit: Fit, column: int, x: np.ndarray, axis: Any, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """A map of x on to its first period, if it spans many: too many to see, or for a grid to follow."""
    period = fit._own_smoother.period_of(column) if isinstance(fit._own_smoother, BasisSmoother) else None
    if period is None or not len(x) or not np.ptp(x) > 3 * period:
        return lambda values: values
    name_axis(axis, f"{name}, folded on one period")
    return lambda values: x.min() + (values - x.min()) % float(period)


def estimates(fit: Fit, x: np.ndarray, options: Options) -> list[np.ndarray]:
    """The curve and any band, in NumPy, since Matplotlib would iterate in JAX."""
    plain, (deriv, level, kind, *_) = fit.in_days, options
    banded = kind is not None and np.isfinite(fit.sigma2).any()
    curves = plain._plotted_band(x, deriv, level, str(kind)) if banded else (plain.predict(x, deriv),)
    return list(map(np.asarray, curves))


def draw_line(ax: Any, x: np.ndarray, curves: Any, style: dict[str, Any], band_label: str = "") -> Any:
    (line,) = ax.plot(x, curves[0], **style)
    if len(curves) > 1:
        ax.fill_between(x, *curves[1:], color=line.get_color(), alpha=0.25, linewidth=0, label=band_label)
    return line


def draw_curve(fit: Fit, ax: Any, options: Options, name: Any = None, index: int = 0) -> Any:
    """A `name` and an `index` make it one of several."""
    design, (deriv, level, kind, *_) = fit.problem.design, options
    (y, y_name), live = fit._shown, np.asarray(fit._given[1]) > 0
    x, y = np.asarray(design.x)[live], y[live]
    fold = folding(fit, 0, x, ax.xaxis, fit.labels.x_names(1)[0])
    ends = np.asarray(design.levels)  # all that a stream keeps. An empty group has none.
    detail = 128 if fit._own_smoother.stepwise else float(np.nan_to_num(fit.df))
    grid = curve_grid(fold(x) if len(x) else np.where(np.isfinite(ends), ends, np.nan), detail)
    along = on_axis(ax.xaxis, grid, fit.labels)
    label = f"{type(fit._own_smoother).__name__}, df {fit.df:.1f}" if name is None else as_text(name)
    band_label = f"{100 * level:g}% {kind} band" if name is None else ""
    band_label += ", for a typical row" * (name is None and kind == "prediction" and fit.family is not None)
    curves = estimates(fit, grid, options)
    if fit.family is not None and deriv == 0 and name is None:
        curves = _within_view(ax, curves, np.nanmax(np.append(y, curves[0])))
    line = draw_line(ax, along, curves, options.line(index, label=label), band_label)
    if deriv != 0:
        ax.axhline(0, color="0.5", linewidth=0.8, zorder=0)
    elif options.residuals:
        if isinstance(fit, TermFit) and live.any():  # partial residuals: y less the other terms
            y = np.add(np.asarray(fit.fitted), np.asarray(fit.residuals))[live[: fit.layout.size]]
        style = {} if name is None else {"color": line.get_color(), "alpha": 0.5}
        scatter(ax, on_axis(ax.xaxis, fold(x), fit.labels), y, **style)
        _mark_set_aside(fit, ax, lambda rows: on_axis(ax.xaxis, fold(own_x(fit)[rows]), fit.labels))
    if options.rug:
        rug(ax, on_axis(ax.xaxis, fold(x), fit.labels), line.get_color())
    name_axis(ax.yaxis, quantity(fit.labels, "effect on " * isinstance(fit, TermFit) + y_name, deriv))
    return line


def _within_view(ax: Any, curves: list[np.ndarray], top: float) -> list[np.ndarray]:
    """Over a run of zeros a band can soar. It then runs off the axes, and leaves the data visible."""
    if not (np.nanmin(curves) >= 0 and np.nanmax(curves) > 5 * top > 0):
        return curves
    ax.set_ylim(-0.05 * top, 1.5 * top)
    return [np.minimum(curve, 5 * top) for curve in curves]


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


def draw_agreement(fit: Fit, ax: Any, options: Options) -> None:
    """A fit to a matrix x has no one axis, so this shows y against ŷ."""
    if options.deriv != 0:
        raise ValueError("This plot shows y against ŷ, which has no derivative. Leave `deriv` out.")
    live = np.asarray(fit.weights) > 0
    fitted = np.asarray(fit.fitted)[live]
    scatter(ax, fitted, fitted + np.asarray(fit.residuals)[live])
    ends = [fitted.min(), fitted.max()]
    ax.plot(ends, ends, **options.line(0, label=f"{type(fit._own_smoother).__name__}, df {fit.df:.1f}"))
    _mark_set_aside(fit, ax, lambda rows: np.asarray(fit.fitted)[rows])
    name_axis(ax.xaxis, "fitted")
    name_axis(ax.yaxis, fit.labels.y_name)
