"""Finer bases for the splines whose size was left open, while their residuals show that they need them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.penalized.misfit import CLEAR_MISFIT
from jaxsmooth.inputs.arrays import is_traced
from jaxsmooth.inputs.sharded import everywhere
from jaxsmooth.results.fit import Fit
from jaxsmooth.seam import Design, Problem, Smoother
from jaxsmooth.seam.problem import each_row
from jaxsmooth.search.criteria import gcv
from jaxsmooth.status import FIRST_FAILURE, Status
from jaxsmooth.support.levels import count_levels
from jaxsmooth.support.numerics import ratio
from jaxsmooth.support.programs import compiled

FitWith = Callable[[Smoother], Fit]


def grown(fit_with: FitWith, smoother: Any) -> tuple[Smoother, Fit]:
    """The smoother and its fit, on finer bases where they help. Batches and traced fits have fixed shapes."""
    fit = fit_with(smoother)
    tried: list[int] = []
    if fit.choice.misfits is None or fit.status.ndim or is_traced(fit.status):
        return smoother, fit
    while np.asarray(fit.status) != Status.OK:
        scores = _misfits(fit)
        scores[tried] = 0
        column = int(np.argmax(scores))
        if not scores[column] > CLEAR_MISFIT:
            break
        tried.append(column)
        ladder = smoother.finer(column, int(_distinct_x(fit.problem.design)[column]))
        smoother, fit = _first_to_fit(fit_with, ladder, fit, column) or (smoother, fit)
    return smoother, fit


@compiled()
def _distinct_x(design: Design) -> Array:
    """The number of distinct values in each column."""
    return count_levels(jnp.atleast_2d(design.with_all_levels().levels))


def _misfits(fit: Fit) -> np.ndarray:
    return np.where(np.asarray(fit.status) < FIRST_FAILURE, everywhere(fit.choice.misfits), np.nan)


def _first_to_fit(fit_with: FitWith, ladder: list, coarse: Fit, column: int) -> tuple[Smoother, Fit] | None:
    """The first basis that leaves uncorrelated residuals, unless it would only follow correlated noise."""
    if not ladder:
        return None

    def fits(fit: Fit) -> bool:
        return bool(_misfits(fit)[column] <= CLEAR_MISFIT)

    finest = fit_with(ladder[-1])  # each size compiles, and this one alone can rule out the rest
    gain = float(coarse._read(gcv)) / float(finest._read(gcv))
    # Fitting a random walk, GCV falls in proportion to the number of intervals, which starts at 31. A gain
    # of twice that is signal, even if the residuals stay correlated, as they do with hardly any noise.
    beyond_noise = 2 * (1 + (finest.problem.df_limits()[1] - coarse.problem.df_limits()[1]) / 31)
    if not fits(finest):
        return (ladder[-1], finest) if gain > beyond_noise else None
    # Many knots can absorb mild correlation, but they predict such noise less well than its neighbours do.
    if gain <= coarse._read(_neighbours_gain, jax.device_put(column)) and gain <= beyond_noise:
        return None
    others = ((smoother, fit_with(smoother)) for smoother in ladder[:-1])
    return next((pair for pair in others if fits(pair[1])), (ladder[-1], finest))


def _neighbours_gain(problem: Problem, value: Array, column: Array) -> Array:
    """By what factor the RSS falls if the residuals at the two neighbouring x predict those at each."""
    weights = problem.design.weights
    x = jnp.where(weights > 0, problem.design.x.reshape(len(weights), -1)[:, column], jnp.inf)
    level = jnp.unique(x, return_inverse=True, size=len(x))[1]
    residuals = problem.y - each_row(type(problem).fitted, problem, value)
    sums, totals = (jax.ops.segment_sum(part, level, len(x)) for part in (weights * residuals, weights))
    errors = jnp.pad(ratio(sums, jnp.sqrt(totals)), 1)
    beside = jnp.where(totals > 0, errors[:-2] + errors[2:], 0)
    return 1 / (1 - (errors[1:-1] @ beside) ** 2 / (beside @ beside) / (weights @ residuals**2))
