"""Residual diagnostics."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from jaxsmooth.core.read import at_rows
from jaxsmooth.families.predictive import chances_around
from jaxsmooth.results.family import FamilyFit
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.plot.axes import name_axis, on_axis, one_axes, panels, plt, scatter
from jaxsmooth.results.quantiles import QuantileFit
from jaxsmooth.results.tables import own_x
from jaxsmooth.results.terms import TermFit
from jaxsmooth.seam import Problem
from jaxsmooth.support.checks import require_name

_KINDS = ("x", "fitted", "qq", "acf")


def draw_residuals(fit: Fit, ax: Any, kind: str | None) -> Any:
    fit._require_single("plot_residuals")
    whole = fit.whole if isinstance(fit, TermFit) else fit
    kinds = [own for own in _KINDS if own != "qq" or not isinstance(fit, QuantileFit)]
    if kind is not None:
        require_name(kind, "kind", kinds)
    residuals, name = _residuals_of(whole)
    used = np.isfinite(residuals)
    if not (fit.sigma2 > 0 and used.any()):
        raise ValueError("This fit leaves no residuals to check. Smooth more, or add data.")
    residuals = residuals[used]
    x, fitted = own_x(fit)[used], np.asarray(fit.fitted)[used]

    def draw(kind: str, ax: Any) -> Any:
        if kind == "qq":
            return _draw_quantiles(ax, residuals, name)
        if kind == "acf":
            ordered = residuals[np.argsort(x, kind="stable")] if x.ndim == 1 else residuals
            return _draw_correlations(ax, ordered, "x" if x.ndim == 1 else "row")
        if kind == "x" and x.ndim == 1:
            along = on_axis(ax.xaxis, x, fit.labels)
        else:  # a matrix x has no one axis
            along = fitted if kind == "fitted" else np.flatnonzero(used)
            name_axis(ax.xaxis, "fitted" if kind == "fitted" else "row")
        scatter(ax, along, residuals)
        ax.axhline(0, linewidth=1)
        name_axis(ax.yaxis, name)
        return ax

    if kind is not None or isinstance(ax, plt.Axes):
        return draw(kind or _KINDS[0], one_axes(ax))
    axes = panels(ax, len(kinds), columns=2 if len(kinds) == 4 else 3)
    for each, panel in zip(kinds, axes, strict=False):
        draw(each, panel)
    return axes


def _residuals_of(fit: Fit) -> tuple[np.ndarray, str]:
    """Standard normal if the model is right. A family's are randomised, and a quantile's are its scores."""
    if isinstance(fit, FamilyFit) and (ends := fit._read_solved(chances_around)) is not None:
        lower, upper = (np.asarray(fit.layout.restore(end)) for end in ends)
        chances = lower + np.random.default_rng(0).uniform(size=len(lower)) * (upper - lower)
        return np.where(
            np.asarray(fit.weights) > 0, ndtri(np.clip(chances, 1e-16, 1 - 1e-16)), np.nan
        ), "quantile residual"
    if isinstance(fit, QuantileFit):
        level, residuals = (
            float(fit.family.level),
            np.where(np.asarray(fit.weights) > 0, fit.residuals, np.nan),
        )
        return (level - np.heaviside(-residuals, 0.5)) / np.sqrt(level * (1 - level)), "side of the curve"
    with np.errstate(all="ignore"):
        scale = np.sqrt(fit._spread.sigma2)
        return np.asarray(fit.layout.restore(fit._read(_standardised))) / scale, "standardised residual"


def _standardised(problem: Problem, value: Array) -> Array:
    """At σ = 1, what is independent if the model of the errors is right. NaN for rows that tell nothing."""
    design, residuals = problem.design, problem.y - at_rows(problem, value, "fitted")
    if design.correlation is not None:
        return jnp.where(design.weights > 0, design.correlation.whiten(residuals), jnp.nan)
    slack = 1 - at_rows(problem, value, "leverage")
    return jnp.where(
        (design.weights > 0) & (slack > 1e-10), residuals * jnp.sqrt(design.weights / slack), jnp.nan
    )


def _draw_quantiles(ax: Any, residuals: np.ndarray, name: str) -> Any:
    n = len(residuals)
    tail = np.geomspace(1, (n + 1) / 2, 2000).astype(int) - 1  # every extreme, and a sample of the middle
    ranks = np.union1d(tail, n - 1 - tail)
    expected = ndtri((ranks + 0.5) / n)
    scatter(ax, expected, np.sort(residuals)[ranks], markersize=5)
    ax.plot(expected[[0, -1]], expected[[0, -1]], linewidth=1)
    name_axis(ax.xaxis, "normal quantile")
    name_axis(ax.yaxis, name)
    return ax


def _draw_correlations(ax: Any, residuals: np.ndarray, order: str) -> Any:
    n, centred = len(residuals), residuals - residuals.mean()
    lags = np.arange(1, min(30, n // 4) + 2)
    ax.vlines(lags, 0, [centred[lag:] @ centred[:-lag] / (centred @ centred) for lag in lags], color="0.3")
    ax.axhspan(-1.96 / np.sqrt(n), 1.96 / np.sqrt(n), alpha=0.25, linewidth=0)
    ax.axhline(0, linewidth=1)
    name_axis(ax.xaxis, f"lag, in order of {order}")
    name_axis(ax.yaxis, "autocorrelation")
    return ax
