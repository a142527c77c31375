"""A monotone curve, read backwards."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.inputs.arrays import as_floats, is_traced, namespace
from jaxsmooth.inputs.dates import NUMBERS, from_days
from jaxsmooth.inputs.layout import padded_size
from jaxsmooth.inputs.points import read_new_weights
from jaxsmooth.support import checks
from jaxsmooth.support.levels import level_quantiles
from jaxsmooth.support.loops import block_length, map_batch
from jaxsmooth.support.numerics import extremes, ratio
from jaxsmooth.support.programs import compiled

_POINTS = 512  # at equal steps, and as many at quantiles
_SLACK = 1e-9  # of the curve's range: a smaller fall is rounding


class Inverse(NamedTuple):
    """What `fit.inverse` returns, in the units of x. Each has the batch's shape, and then that of y.

    Attributes:
        estimate: Where the curve equals y. It is NaN if that is not within the range of the data.
        lower: The least x at which the band holds y, or −∞ if the data's range sets no such limit.
        upper: The greatest, or +∞.
    """

    estimate: Any
    lower: Any
    upper: Any


def inverse(fit: Any, y: Any, level: float, kind: str | None, weights: Any, sigma: Any) -> Inverse:
    smoother, kind = fit._own_smoother, kind or ("prediction" if fit.family is None else "pointwise")
    if fit.problem.design.x.shape[fit.status.ndim + 1 :] not in ((), (1,)) or (
        smoother.stepwise and not smoother.max_deriv
    ):
        raise TypeError(
            '`inverse` needs a curve in one variable. Fit PSpline(shape="increasing") to it alone.'
        )
    if np.ndim(weights) or np.ndim(sigma):
        raise ValueError("`inverse` takes one number as `weights` or `sigma`. Call it once for each.")
    checks.require_level(level)
    read_new_weights(
        weights, sigma, fit.problem.noise.known and fit.family is None and kind == "prediction", (), 1
    )
    fit._required_spread()
    y = as_floats(y, "y")
    checks.require_result_size("Ask for a part at a time.", curves=fit.status.size, points=y.size)
    flat = namespace(y).pad(y.ravel(), (0, padded_size(y.size) - y.size))
    found, turns = _inverse(fit.in_days, flat, level, weights, sigma, kind)
    if not is_traced(turns) and np.all(turns):
        raise ValueError(
            "The curve turns or is flat, so it has no inverse. If it turns, give a PSpline the `shape` "
            '"increasing" or "decreasing". If it is flat under a shape, the data may run against that.'
        )
    parts = [namespace(own).asarray(own)[..., : y.size].reshape(fit.status.shape + y.shape) for own in found]
    unit = fit.labels.variable().kind
    if unit == NUMBERS or is_traced(parts):
        return Inverse(*jax.device_put(parts))
    return Inverse(*(from_days(np.where(np.isfinite(own), own, np.nan), unit) for own in parts))


@compiled("kind", work=lambda fit, y, *_: fit.status.size * 64 * y.size)
def _inverse(fit: Any, y: Array, level: Array, weights: Any, sigma: Any, kind: str) -> tuple[Inverse, Array]:
    def one(fit: Any) -> tuple[Inverse, Array]:
        def as_points(x: Array) -> Array:
            return x if fit._own_smoother.x_ndim == 1 else x[:, None]

        grid = _grid(stop_gradient(fit.problem.design.levels).ravel())
        curve, *limits = fit._with_band(as_points(grid), 0, level, kind, "auto", weights, sigma)
        sign, size = jnp.sign(curve[-1] - curve[0]), jnp.ptp(curve)
        slack = _SLACK * size + 1e-14 * jnp.max(jnp.abs(curve))
        turns = ~(jnp.max(jax.lax.cummax(sign * curve) - sign * curve) <= slack) | (size <= slack)

        def miss(x: Array) -> Array:
            return sign * (fit.predict(as_points(x)) - y)

        after = jnp.clip(
            jnp.searchsorted(stop_gradient(sign * curve), stop_gradient(sign * y)), 1, len(grid) - 1
        )
        x = _root(miss, grid[after - 1], grid[after])
        inside = (sign * (y - curve[0]) >= -slack) & (sign * (curve[-1] - y) >= -slack)
        below, above = (
            jnp.minimum(*(sign * own for own in limits)),
            jnp.maximum(*(sign * own for own in limits)),
        )
        found = Inverse(
            jnp.where(inside, x, jnp.nan),
            _first_reach(grid, above, sign * y),
            -_first_reach(-grid[::-1], -below[::-1], -sign * y),
        )
        return jax.tree.map(lambda own: jnp.where(turns | jnp.isnan(y), jnp.nan, own), found), turns

    return map_batch(one, fit.status.ndim, fit, block=block_length(64 * (len(y) + _POINTS)))


def _grid(levels: Array) -> Array:
    """Over the range of the data, and finest where they are."""
    known = levels < jnp.inf
    steps = jnp.linspace(*extremes(levels, known), _POINTS)
    return jnp.sort(jnp.append(steps, level_quantiles(levels, jnp.sum(known), _POINTS)))


def _root(miss: Any, low: Array, high: Array) -> Array:
    """Of a rising function, by bisection. It moves with that function."""

    def halve(_: int, ends: tuple) -> tuple:
        middle = (ends[0] + ends[1]) / 2
        is_short = miss(middle) < 0
        return jnp.where(is_short, middle, ends[0]), jnp.where(is_short, ends[1], middle)

    x = stop_gradient(jax.lax.fori_loop(0, 40, halve, (low, high))[1])
    value, slope = jax.jvp(miss, (x,), (jnp.ones_like(x),))
    return x - ratio(jnp.nan_to_num(value - stop_gradient(value)), stop_gradient(slope))


def _first_reach(grid: Array, limit: Array, y: Array) -> Array:
    """The first x at which the limit is as high as y: −∞ if it starts so, and the last x if it never is."""
    after = jnp.searchsorted(jax.lax.cummax(stop_gradient(limit)), stop_gradient(y))
    before, last = jnp.maximum(after - 1, 0), jnp.minimum(after, len(grid) - 1)
    share = ratio(y - limit[before], limit[last] - limit[before])
    return jnp.where(after == 0, -jnp.inf, grid[before] + share * (grid[last] - grid[before]))
