"""Spline bases as dense matrices, and their knots.

Every basis continues as a straight line beyond its bounds.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxsmooth.support.checks import MAX_DEGREE, definition, require_count, require_result_size
from jaxsmooth.support.levels import distinct_levels, level_quantiles
from jaxsmooth.support.numerics import clamp, ratio

MAX_COLUMNS = 10**4  # a penalty on so many has as many entries as a dense matrix may
Bounds = ArrayLike | tuple[ArrayLike, ArrayLike]
_FEWER = "Use fewer knots, or take the points a part at a time."


@definition("count")
def quantile_knots(x: ArrayLike, count: int, weights: ArrayLike | None = None) -> Array:
    """Type-7 quantiles j/(count + 1) of the distinct x, leaving out NaN and rows of weight 0."""
    require_count(count, "count", 0, MAX_COLUMNS)
    x = jnp.asarray(x, float)
    live = ~jnp.isnan(x) if weights is None else ~jnp.isnan(x) & (jnp.asarray(weights) > 0)
    return level_quantiles(*distinct_levels(x, live), count)


def knot_sequence(knots: ArrayLike, bounds: Bounds, degree: int) -> Array:
    """Interior knots with both bounds repeated, as B-splines need them."""
    require_count(degree, "degree", 0, MAX_DEGREE)
    lower, upper = jnp.asarray(bounds, float)
    ends = jnp.ones(degree + 1)
    return jnp.concatenate([lower * ends, jnp.asarray(knots, float), upper * ends])


def even_sequence(count: int, bounds: Bounds, degree: int) -> Array:
    """`count` equally spaced interior knots, with the spacing continued past both bounds."""
    require_count(count, "knots", 0, MAX_COLUMNS)
    require_count(degree, "degree", 0, MAX_DEGREE)
    lower, upper = jnp.asarray(bounds, float)
    steps = np.arange(-degree, count + degree + 2)
    return jnp.where(steps == count + 1, upper, lower + (upper - lower) * (steps / (count + 1)))


def cyclic_sequence(knots: ArrayLike, bounds: Bounds, degree: int) -> Array:
    """Interior knots and bounds, continued past both bounds as if they repeated."""
    require_count(degree, "degree", 0, MAX_DEGREE)
    breaks = knot_sequence(knots, bounds, 0)
    turns, index = np.divmod(np.arange(-degree, len(breaks) + degree), len(breaks) - 1)
    sequence = breaks[index] + turns * (breaks[-1] - breaks[0])
    return sequence.at[degree + len(breaks) - 1].set(breaks[-1])


def wrap(x: Array, bounds: Bounds) -> Array:
    """x moved by whole periods to lie inside the bounds."""
    lower, upper = jnp.asarray(bounds, float)
    moved = x - jnp.floor((x - lower) / (upper - lower)) * (upper - lower)
    # Rounding can leave it just outside. Clipping the value alone keeps its derivative.
    return stop_gradient(jnp.clip(moved, lower, upper)) + (moved - stop_gradient(moved))


def row_products(left: Array, right: Array) -> Array:
    """Every product of a column of one basis matrix with a column of another: the basis of a surface."""
    require_result_size(_FEWER, points=len(left), functions=left.shape[1] * right.shape[1])
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)


def evaluate(x: Array, sequence: Array, degree: int, deriv: int) -> Array:
    """All B-splines of a full knot sequence, or a derivative, for x inside the bounds (Cox–de Boor)."""
    require_result_size(_FEWER, points=len(x), functions=len(sequence) - degree - 1)
    left, right, upper = sequence[None, :-1], sequence[None, 1:], sequence[-degree - 1]
    x = x[:, None]
    values = jnp.where(x < upper, (left <= x) & (x < right), (left < x) & (x <= right)).astype(float)
    for k in range(1, degree + 1):
        scaled = values * ratio(1.0, sequence[k:] - sequence[:-k])[None]
        if k > degree - deriv:
            values = k * (scaled[:, :-1] - scaled[:, 1:])
        else:
            values = (x - sequence[None, : -k - 1]) * scaled[:, :-1]
            values += (sequence[None, k + 1 :] - x) * scaled[:, 1:]
    return values if deriv <= degree else jnp.zeros_like(values)


def bspline(x: ArrayLike, knots: ArrayLike, bounds: Bounds, degree: int = 3, deriv: int = 0) -> Array:
    """The B-spline basis at x, or its derivative: shape (n, K + degree + 1) for K interior knots.

    `knots` is an array, or a count for Eilers and Marx's equally spaced basis.
    """
    if isinstance(knots, int | np.integer):
        return _bspline(x, even_sequence(int(knots), bounds, degree), degree, deriv)
    return _bspline(x, knot_sequence(knots, bounds, degree), degree, deriv)


@definition("degree", "deriv")
def _bspline(x: ArrayLike, sequence: Array, degree: int, deriv: int) -> Array:
    require_count(deriv, "deriv", 0)
    inside, beyond = _split(x, (sequence[degree], sequence[-degree - 1]))
    values, slopes = (evaluate(inside, sequence, degree, order) for order in (deriv, 1))
    values = _continue(values, slopes, beyond, deriv)
    return jnp.where(jnp.all(jnp.diff(sequence) >= 0), values, jnp.nan)


@definition("degree", "deriv")
def periodic(x: ArrayLike, knots: ArrayLike, bounds: Bounds, degree: int = 3, deriv: int = 0) -> Array:
    """B-splines that repeat beyond the bounds, or a derivative: shape (n, K + 1) for K interior knots."""
    x = wrap(jnp.atleast_1d(jnp.asarray(x, float)), bounds)
    values = evaluate(x, cyclic_sequence(knots, bounds, degree), degree, deriv)
    cycle = values.shape[1] - degree
    return values @ np.eye(cycle)[np.arange(cycle + degree) % cycle]


@definition("degree", "deriv")
def truncated(x: ArrayLike, knots: ArrayLike, bounds: Bounds, degree: int = 3, deriv: int = 0) -> Array:
    """The columns 1, x, …, xᵈ, (x − κ₁)₊ᵈ, …, or their derivatives: shape (n, degree + 1 + K)."""
    require_count(degree, "degree", 0, MAX_DEGREE)
    require_count(deriv, "deriv", 0)
    inside, beyond = _split(x, bounds)
    require_result_size(_FEWER, points=len(inside), functions=jnp.size(knots) + degree + 1)
    past = inside[:, None] - jnp.asarray(knots, float)[None]

    def columns(order: int) -> Array:
        def power(base: Array, exponent: int) -> Array:
            return math.perm(exponent, order) * jax.lax.integer_pow(base, max(exponent - order, 0))

        polynomials = [power(inside, exponent) for exponent in range(degree + 1)]
        return jnp.column_stack([*polynomials, jnp.where(past >= 0, power(past, degree), 0)])

    return _continue(columns(deriv), columns(1), beyond, deriv)


def _split(x: ArrayLike, bounds: Bounds) -> tuple[Array, Array]:
    """The nearest point inside the bounds, and the signed distance from it."""
    x = jnp.atleast_1d(jnp.asarray(x, float))
    lower, upper = jnp.asarray(bounds, float)
    inside = clamp(x, lower, upper)
    # XLA may compute x twice and round it two ways, so x − inside alone need not be 0 inside.
    return inside, jnp.where((lower <= x) & (x <= upper), 0, x - inside)[:, None]


def _continue(values: Array, slopes: Array, beyond: Array, deriv: int) -> Array:
    if deriv == 0:
        return values + beyond * slopes
    return jnp.where(jnp.isnan(beyond), jnp.nan, values if deriv == 1 else values * (beyond == 0))
