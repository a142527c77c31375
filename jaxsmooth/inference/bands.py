"""Standard errors, bands and plausible curves.

Bands and draws share one model of the estimate's error, built on the seam's `debiased` fit. That fit's
sampling error stands for the noise and the usual bias together. Its distance from the estimate adds the
bias that these data show, as at a peak.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import gammainc

from jaxsmooth.inference.noise import estimate_noise
from jaxsmooth.seam import Problem, block_size
from jaxsmooth.search import criteria
from jaxsmooth.search.implicit import follow_root
from jaxsmooth.support.loops import block_length, map_blocks
from jaxsmooth.support.numerics import ratio

Deriv = Any  # an order, or for a surface a tuple of them
_BIAS_SHARE = 0.2  # of the variance of a smooth part. The bias does not follow the noise function
_MAXIMA = 2000  # simulated, for a simultaneous band in several variables
# A double-exponential rule for integrals of exp(−u) × a function that may be infinite at u = 0.
_STEPS = np.arange(-4.25, 3.8, 1 / 8)
_NODES = np.exp(_STEPS - np.exp(-_STEPS))
_WEIGHTS = (1 + np.exp(-_STEPS)) * _NODES * np.exp(-_NODES)


class Spread(NamedTuple):
    """The numbers that a summary and every band read. One program finds them, so the others need not."""

    curve_df: Array
    df: Array
    rss: Array
    sigma2: Array
    freedom: Array  # of the estimate of σ²


def spread_of(problem: Problem, value: Array) -> Spread:
    totals = problem.totals(value)
    own = problem.curve_df(value, totals.df)
    return Spread(own, totals.df, totals.rss, *criteria.noise_variance(problem, totals))


class _Error(NamedTuple):
    """The estimate at some points, and its error if σ² were known."""

    estimate: Array
    variance: Array
    draw: Callable[[Array], Array]  # from a key
    new_variance: Callable[[], Array]  # of a new observation of weight 1
    freedom: Array  # of the estimate of σ²
    df: Callable[[], Array]  # of the debiased fit
    confined: Callable[[Array, Array], Array] | None  # from a key and a factor on the error: the curve itself


def predict(problem: Problem, value: Array, x: Array, deriv: Deriv) -> Array:
    return problem.curve(value)(x, deriv)


def standard_error(problem: Problem, value: Array, spread: Spread, x: Array, deriv: Deriv) -> Array:
    return jnp.sqrt(spread.sigma2 * problem.variance(value, x, deriv))


def noise_sd(problem: Problem, value: Array, spread: Spread, x: Array) -> Array:
    noise, _ = estimate_noise(problem, value, True)
    scale = problem.noise.scale(spread, problem.n)
    return jnp.sqrt(scale.sigma2 * scale.adjust(noise.at(x, noise.factors)))


def error_of(problem: Problem, value: Array, spread: Spread, x: Array, deriv: Deriv, varying: bool) -> _Error:
    sigma2, freedom, adjust = problem.noise.scale(spread, problem.n)
    noise, factors = estimate_noise(problem, value, varying)
    if factors is not None:
        factors = adjust(factors)
        factors += _BIAS_SHARE * (1 - problem.df_limits()[0] / spread.df) * (1 - factors)
    bends = problem.smoother.penalized and x.ndim == 1 and deriv == 0 and problem.design.x.size
    estimate, bend = (
        _with_bend(problem, value, x) if bends else (problem.curve(value)(x, deriv), jnp.zeros(len(x)))
    )
    debiased, its_value = problem.debiased(value, deriv)
    # About half of the squared distance is noise, which the sampling error has counted.
    bias = math.sqrt(0.5) * (debiased.curve(its_value)(x, deriv) - estimate)
    sampling = debiased.sampling_error(its_value, factors)

    variance = sigma2 * sampling.variance(x, deriv) + bias**2
    if bends:
        # No row vouches for a bend inside a gap. The posterior variance bounds the doubt about it.
        room = sigma2 * problem.variance(value, x, 0) - variance
        bend *= jax.lax.rsqrt(1 + ratio(bend**2, jnp.maximum(room, 1e-9 * variance)))

    def draw(key: Array) -> Array:
        noise_key, bias_key = jax.random.split(key)
        shifts = jax.random.normal(bias_key, (2,)) @ jnp.stack([bias, bend])
        return jnp.sqrt(sigma2) * sampling.draw(noise_key, x, deriv) + shifts

    def new_variance() -> Array:
        return sigma2 * adjust(noise.at(x, noise.factors * noise.margins))

    # A search that ends at its roughest fit leaves a tenth of the rows free. On a handful, t would explode.
    freedom = jnp.maximum(freedom, jnp.minimum(1.5, 20 * freedom / problem.n))
    return _Error(
        estimate,
        variance + bend**2,
        draw,
        new_variance,
        freedom,
        lambda: spread_of(debiased, its_value).curve_df,
        sampling.confined and (lambda key, factor: sampling.confined(key, factor * sigma2**0.5)(x, deriv)),
    )


def _with_bend(problem: Problem, value: Array, x: Array) -> tuple[Array, Array]:
    """The curve, and its distance from its chord between the data on either side of each point."""
    design = problem.design.with_all_levels()
    after = jnp.searchsorted(design.levels, x)
    left, right = design.levels[jnp.clip(jnp.stack([after - 1, after]), 0, design.level_count - 1)]
    low, middle, high = problem.curve(value)(jnp.concatenate([left, x, right]), 0).reshape(3, -1)
    return middle, jnp.where(left < right, middle - low - (high - low) * ratio(x - left, right - left), 0)


def band(
    problem: Problem,
    value: Array,
    spread: Spread,
    x: Array,
    weights: Array,
    level: Array,
    kind: str,
    deriv: Deriv,
    varying: bool,
) -> tuple[Array, Array, Array]:
    """The estimate and its two limits at k points. `weights` are those of new observations there."""
    error = error_of(problem, value, spread, x, deriv, varying)
    variance = error.variance + error.new_variance() / weights if kind == "prediction" else error.variance
    sd = jnp.where(variance <= 0, 0, jnp.sqrt(jnp.where(variance <= 0, 1, variance)))
    if kind != "simultaneous":
        critical = _critical_value(_crossing_chance, 1 - level, error.freedom, 0.0)
    elif x.ndim == 1:
        # Rice's count, for an error with df equally strong frequencies and one more for the ends.
        df = error.df()
        frequencies = jnp.clip(2 * (df - 1), 0, df + 1)  # a single df has one shape
        crossings = frequencies * math.sqrt((2 * deriv + 1) / (2 * deriv + 3))
        critical = _critical_value(_crossing_chance, 1 - level, error.freedom, crossings)
    else:
        keys, block = jax.random.split(jax.random.key(0), _MAXIMA), block_length(8 * len(x))
        maxima = map_blocks(lambda key: jnp.max(ratio(jnp.abs(error.draw(key)), sd)), keys, block)
        critical = _critical_value(_simulated_chance, 1 - level, error.freedom, maxima)
        # Where the errors move as one, chance could put it under the pointwise value.
        critical = jnp.maximum(critical, _critical_value(_crossing_chance, 1 - level, error.freedom, 0.0))
    return error.estimate, error.estimate - critical * sd, error.estimate + critical * sd


def _crossing_chance(c: Array, freedom: Array, crossings: Array) -> Array:
    """A bound on the chance that Student's t, moving along a curve, is anywhere beyond ±c.

    In r = ν/2 log(1 + t²/ν), the density is exp(−r)/√(1 − exp(−2r/ν)). `betainc` is far dearer to compile.
    """
    r = freedom / 2 * jnp.log1p(c**2 / freedom)
    beyond, whole = (
        jax.lax.rsqrt(-jnp.expm1(-2 * (start + _NODES) / freedom)) @ _WEIGHTS for start in (r, 0)
    )
    return jnp.exp(-r) * (beyond / whole + crossings)


def _simulated_chance(c: Array, freedom: Array, maxima: Array) -> Array:
    """The chance that one of these maxima passes c, once it is divided by σ̂/σ."""
    return jnp.mean(gammainc(freedom / 2, freedom / 2 * (maxima / c) ** 2))


def _critical_value(
    chance: Callable[..., Array], alpha: Array, freedom: Array, shape: Array | float
) -> Array:
    """The c at which chance(c, freedom, shape) is alpha."""

    def miss(log_c: Array, *args: Any) -> Array:
        return chance(jnp.exp(log_c), *args[1:]) - args[0]

    def solve(freedom: Array) -> Array:
        args = alpha, freedom, shape

        def halve(step: int, log_c: Array) -> Array:
            return log_c + jnp.where(miss(log_c, *stop_gradient(args)) > 0, 16.0, -16.0) * 0.5**step

        return follow_root(miss, jax.lax.fori_loop(0, 48, halve, jnp.array(16.0)), args)

    # `gammainc` is slow above 10⁴ degrees of freedom. So log c is taken as linear in
    # 1/freedom, through two close points.
    nodes = jnp.maximum(stop_gradient(1 / freedom), 1e-4) * np.array([1, 1.001])
    first, second = jax.vmap(solve)(1 / nodes)
    log_c = first + (second - first) * (1 / freedom - nodes[0]) / (nodes[1] - nodes[0])
    return jnp.where((alpha > 0) & (alpha < 1), jnp.exp(log_c), jnp.nan)


def draws(
    problem: Problem,
    value: Array,
    spread: Spread,
    place: Array,
    x: Array,
    key: Array,
    count: int,
    deriv: Deriv,
    varying: bool,
) -> Array:
    """Curves from the distribution behind the bands, of shape (count, k), for this place in a batch."""
    error = error_of(problem, value, spread, x, deriv, varying)
    scale_key, curve_key = jax.random.split(jax.random.fold_in(key, place))
    block = max(1, min(block_size(problem) // 8, block_length(len(x))))
    curve = error.confined or (lambda key, factor: error.estimate + factor * error.draw(key))
    factors = jnp.ones(count)
    if not problem.noise.known:
        factors = jnp.sqrt(error.freedom / jax.random.chisquare(scale_key, error.freedom, (count,)))
    return map_blocks(lambda item: curve(*item), (jax.random.split(curve_key, count), factors), block)
