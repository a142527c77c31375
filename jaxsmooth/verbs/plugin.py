"""The direct plug-in bandwidth of Ruppert, Sheather and Wand (1995)."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.core.read import read
from jaxsmooth.inputs import arrays
from jaxsmooth.seam import Design, Problem
from jaxsmooth.seam.problem import with_y
from jaxsmooth.smoothers.local import LocalPolynomial
from jaxsmooth.smoothers.projection import Polynomial, Regressogram
from jaxsmooth.support.levels import opens_level
from jaxsmooth.support.numerics import ratio
from jaxsmooth.verbs.fit import prepare

_TRIM = 0.01  # of the rows, at each end
_MARGIN = 0.05  # of the range, at each end, where the curvature is too noisy to use
_MAX_BLOCKS, _ROWS_PER_BLOCK = 5, 20
_MAX_POINTS = 4096
_ROUGHNESS = 1 / (2 * math.sqrt(math.pi))  # ∫K² for the Gaussian


def plugin_bandwidth(x: ArrayLike, y: ArrayLike) -> Array:
    """A Gaussian bandwidth for a local linear fit, from estimates of the terms of its asymptotic risk.

    It is h = (∫K² σ² (b − a) / (n θ))^⅕, where θ is the mean of r″². Quartics in blocks give pilot
    bandwidths, a local cubic then gives θ, and a local line σ². Like `dpill` in R's KernSmooth it leaves
    out the outer 1% of x at each end, but it does not bin.

    Where the edge of a block falls in a run of tied x, the two blocks share each of those rows, so their
    order does not matter. `dpill` splits them in the order given.

    Args:
        x: Shape (n,), in any order.
        y: Shape (n,), or (…, n) for a bandwidth for each curve. NaN leaves a row out.

    Raises:
        ValueError: If the rule has no answer. Under `jit`, or for some curves of a batch, it is NaN.
    """
    rows_only = Regressogram()  # of the smoothers that sort, it prepares the least
    h = read(_bandwidth, prepare(x, y, rows_only), np.ones(()))
    if not arrays.is_traced(h) and np.isnan(h).all():
        raise ValueError(
            "The plug-in rule needs at least 6 rows, 5 distinct x and some noise in y. "
            "Let jaxsmooth.fit(x, y, LocalPolynomial()) choose the bandwidth."
        )
    return h


def _bandwidth(problem: Problem, _: Array) -> Array:
    design, y = problem.design, problem.y
    cut = jnp.floor(_TRIM * design.n)
    n = design.n - 2 * cut
    kept = design.with_weights(_ranked(design, cut, cut + n))
    low, high = kept.levels[0], kept.levels[kept.level_count - 1]
    points, shares = _sample(kept, n)

    # With x in units of its range, high derivatives neither overflow nor underflow.
    rss, noise, theta24 = _blocked_quartics(design, y, cut, n, high - low)
    usable = (n > 5) & (kept.level_count >= 5) & (rss > 1e4 * problem.rounding)
    factor = jnp.where(theta24 < 0, 3 / 4, 15 / 8) * _ROUGHNESS
    pilot = (high - low) * (factor * noise / (jnp.abs(theta24) * n)) ** (1 / 7)
    curvature = with_y(LocalPolynomial(degree=3).prepare(kept), y).curve(pilot)(points, 2) * (high - low) ** 2
    inner = jnp.minimum(points - low, high - points) >= _MARGIN * (high - low) * (1 - 1e-6)
    theta22 = jnp.sum(shares * curvature**2, where=inner)

    constant = 4 * (1 / 2 + 2 * math.sqrt(2) - 4 / 3 * math.sqrt(3)) / math.sqrt(2 * math.pi)
    pilot = (high - low) * (constant * (noise / (theta22 * n)) ** 2) ** (1 / 9)
    line = with_y(LocalPolynomial().prepare(kept), y)
    totals = line.totals(pilot)
    noise = totals.rss / (n - 2 * totals.df + n * shares @ line.variance(pilot, points, 0))
    h = (high - low) * (_ROUGHNESS * noise / (theta22 * n)) ** (1 / 5)
    return jnp.where(usable & (h > 0) & (h < jnp.inf), h, jnp.nan)


def _ranked(design: Design, first: Array, end: Array) -> Array:
    """Each row's share in the ranks from `first` to `end`. Tied rows hold their ranks in common."""
    level = jnp.maximum(jnp.cumsum(opens_level(design.x, design.weights > 0)) - 1, 0)
    counts = jax.ops.segment_sum(design.weights, level, len(level), indices_are_sorted=True)
    last = jnp.cumsum(counts)
    inside = jnp.clip(last, first, end) - jnp.clip(last - counts, first, end)
    return design.weights * ratio(inside, counts)[level]


def _sample(design: Design, n: Array) -> tuple[Array, Array]:
    """Points, and shares that sum to 1, for the mean of a smooth function over the rows."""
    if len(design.x) <= _MAX_POINTS:
        return jnp.where(design.weights > 0, design.x, design.levels[0]), design.weights / n
    ranks = n * (jnp.arange(_MAX_POINTS) + 0.5) / _MAX_POINTS
    rows = jnp.searchsorted(jnp.cumsum(design.weights), ranks)
    return design.x[rows], jnp.full(_MAX_POINTS, 1 / _MAX_POINTS)


def _blocked_quartics(design: Design, y: Array, first: Array, n: Array, unit: Array) -> tuple[Array, ...]:
    """The RSS, σ² and the mean of r″r⁗, at the count of blocks with the least Mallows' Cp."""
    counts = np.arange(1, _MAX_BLOCKS + 1)
    blocks = np.array([(count, block) for count in counts for block in range(count)])

    def one_block(place: Array) -> Array:
        count, block = place
        start = first + block * (n // count)
        end = jnp.where(block == count - 1, first + n, start + n // count)
        part = replace(design, weights=_ranked(design, start, end))
        quartic = with_y(Polynomial(max_degree=4).prepare(part), y)
        curve, x = quartic.curve(jnp.array(4.0)), design.x
        products = (curve(x, 2) * unit**2) * (curve(x, 4) * unit**4)
        return jnp.stack([quartic.response.rss, jnp.sum(part.weights * products, where=part.weights > 0) / n])

    rss, theta24 = jax.ops.segment_sum(jax.lax.map(one_block, blocks), blocks[:, 0] - 1, _MAX_BLOCKS).T
    most = jnp.clip(n // _ROWS_PER_BLOCK, 1, _MAX_BLOCKS).astype(int)
    cp = rss / rss[most - 1] * (n - 5 * most) + 10 * counts
    best = jnp.argmin(jnp.where(counts <= most, cp, jnp.inf))
    return rss[best], rss[best] / (n - 5 * (best + 1)), theta24[best]
