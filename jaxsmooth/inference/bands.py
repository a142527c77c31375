"""Standard errors, bands and plausible curves.

A band is centre ± critical value × s.d. The seam's `debiased` fit gives the centre and the variance.
That variance is scaled by the noise function, and on small data averaged over the posterior of λ.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import betainc

from jaxsmooth.inference.noise import estimate_noise
from jaxsmooth.inference.posterior import Prior, tabulate
from jaxsmooth.seam import Problem, block_size
from jaxsmooth.search import criteria
from jaxsmooth.support.loops import block_length, map_blocks

Deriv = Any  # an order, or for a surface a tuple of them
# Uncertainty about λ matters on small data only, and costs a fit for each quantile of its posterior.
_AVERAGED_ROWS = 1024
_QUANTILES = (np.arange(17) + 0.5) / 17
_FREEDOM = np.geomspace(1e4, 0.25, 64)  # the degrees of freedom at which critical values are tabulated


class Options(NamedTuple):
    deriv: Deriv
    tuned: bool  # whether a criterion chose the value
    varying: bool  # whether the noise may change with x


def standard_error(problem: Problem, value: Array, x: Array, deriv: Deriv) -> Array:
    return jnp.sqrt(criteria.sigma2(problem, value) * problem.variance(value, x, deriv))


def noise_sd(problem: Problem, value: Array, x: Array) -> Array:
    return jnp.sqrt(criteria.sigma2(problem, value) * estimate_noise(problem, value, True).at(x)[0])


def _is_averaged(problem: Problem, options: Options) -> bool:
    one_lam = problem.smoother.penalized and not problem.smoother.value_shape
    small = len(problem.design.weights) <= _AVERAGED_ROWS  # a stream holds none, and so counts as small
    return options.tuned and one_lam and small and problem.noise.pooled is None


def _sigma2(problem: Problem, value: Array, averaged: bool) -> tuple[Array, Array]:
    """σ² and its degrees of freedom. Among the posterior's λ, which may all but interpolate, it is REML's."""
    if not averaged or problem.noise.known:
        return criteria.noise_variance(problem, value)
    freedom = problem.n - problem.df_limits()[0]
    return problem.likelihood(value)[0] / freedom, freedom  # type: ignore[operator]


def band(
    problem: Problem, value: Array, x: Array, weights: Array, level: Array, kind: str, options: Options
) -> tuple[Array, Array]:
    """The lower and upper limits at k points. `weights` are those of new observations there."""
    averaged = _is_averaged(problem, options)

    def at_value(value: Array) -> tuple[Array, ...]:
        debiased, its_value, df = problem.debiased(value, options.deriv)
        sigma2, freedom = _sigma2(problem, value, averaged)
        variance = sigma2 * debiased.variance(its_value, x, options.deriv)
        return debiased.curve(its_value)(x, options.deriv), variance, sigma2, freedom, df

    if averaged:
        values = jnp.exp(tabulate(problem, Prior(), passes=2).quantile(_QUANTILES))
        found = map_blocks(at_value, jnp.append(value, values), block_length(len(x) // 2))
        centre = found[0][0]
        variance = jnp.mean(found[1][1:] + (found[0][1:] - centre[None]) ** 2, axis=0)
        sigma2, freedom, df = (jnp.mean(part[1:]) for part in found[2:])
    else:
        centre, variance, sigma2, freedom, df = at_value(value)

    factor, log_variance = estimate_noise(problem, value, options.varying).at(x)
    if kind == "prediction":
        variance += sigma2 / weights
    table = _critical_values(1 - level, df if kind == "simultaneous" else None, options.deriv, x.ndim == 1)
    # Satterthwaite: an estimate whose log has the variance v acts like a χ² on 2/v degrees of freedom.
    critical = jnp.exp(jnp.interp(1 / freedom + log_variance / 2, 1 / _FREEDOM, table, left="extrapolate"))
    half_width = critical * jnp.sqrt(factor * variance)
    return centre - half_width, centre + half_width


def _critical_values(alpha: Array, df: Array | None, deriv: Deriv, is_curve: bool) -> Array:
    """The log of the value that the standardised error exceeds with chance alpha, at each `_FREEDOM`.

    With `df`, that is anywhere in the range of the data.
    """

    def chance(c: Array) -> Array:
        share = _FREEDOM / (_FREEDOM + c**2)
        if df is not None and not is_curve:  # Scheffé's bound
            return betainc(_FREEDOM / 2, jnp.maximum(stop_gradient(df), 1) / 2, share)
        pointwise = betainc(_FREEDOM / 2, 0.5, share)
        if df is None:
            return pointwise
        # Rice's count of crossings, for an error with df equally strong frequencies.
        crossings = jnp.maximum(df - 1, 0) * math.sqrt((2 * deriv + 1) / (2 * deriv + 3))
        return pointwise + crossings * share ** (_FREEDOM / 2)

    def halve(step: int, log_c: Array) -> Array:
        return log_c + jnp.where(chance(jnp.exp(log_c)) > alpha, 16.0, -16.0) * 0.5**step

    log_c = jax.lax.fori_loop(0, 36, halve, jnp.full(len(_FREEDOM), 16.0))
    return jnp.where((alpha > 0) & (alpha < 1), log_c, jnp.nan)


def draws(problem: Problem, value: Array, x: Array, key: Array, count: int, options: Options) -> Array:
    """Curves from the distribution behind the bands, of shape (count, k)."""
    averaged = _is_averaged(problem, options)
    # Mixing in the data gives the curves of a batch draws of their own.
    key = jax.random.fold_in(key, jnp.float32(jnp.sum(problem.y)).view(jnp.uint32))
    value_key, key = jax.random.split(key)
    values = jnp.broadcast_to(value, (count, *value.shape))
    if averaged:
        shares = jax.random.uniform(value_key, (count,))
        values = jnp.exp(tabulate(problem, Prior(), passes=2).quantile(shares))
    factor, _ = estimate_noise(problem, value, options.varying).at(x)

    def draw(item: tuple[Array, Array]) -> Array:
        scale_key, curve_key = jax.random.split(item[0])
        own = item[1] if averaged else value
        debiased, its_value, _ = problem.debiased(own, options.deriv)
        sigma2, freedom = _sigma2(problem, own, averaged)
        if not problem.noise.known:
            sigma2 *= freedom / jax.random.chisquare(scale_key, freedom)
        error = debiased.draw_error(curve_key, its_value, x, options.deriv)
        return debiased.curve(its_value)(x, options.deriv) + jnp.sqrt(sigma2 * factor) * error

    return map_blocks(draw, (jax.random.split(key, count), values), max(1, block_size(problem) // 8))
