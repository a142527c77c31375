"""Roughness penalties as matrices: the penalty on coefficients c is cᵀPc."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxsmooth import basis, linalg
from jaxsmooth.status import Status, flag
from jaxsmooth.support.checks import MAX_DEGREE, definition, require_count, require_result_size
from jaxsmooth.support.numerics import EPS, gauss_legendre

MAX_ADAPTIVE = 100  # penalties


@definition("degree", "order")
def derivative(knots: ArrayLike, bounds: basis.Bounds, degree: int = 3, order: int | None = None) -> Array:
    """The exact ∫(f⁽ᵒʳᵈᵉʳ⁾)² over the bounds, for `basis.bspline`. `order` defaults to min(2, degree)."""
    root = derivative_root(knots, bounds, degree, min(2, degree) if order is None else order)
    return root.T @ root


@definition("degree", "order")
def periodic(knots: ArrayLike, bounds: basis.Bounds, degree: int = 3, order: int | None = None) -> Array:
    """The same integral over one period, for `basis.periodic`."""
    root = derivative_root(knots, bounds, degree, min(2, degree) if order is None else order, basis.periodic)
    return root.T @ root


def derivative_root(
    knots: ArrayLike, bounds: basis.Bounds, degree: int, order: int, columns: Callable = basis.bspline
) -> Array:
    """E with EᵀE the derivative penalty, by Gauss–Legendre quadrature in each interval."""
    require_count(degree, "degree", 0, MAX_DEGREE)
    require_count(order, "order", 0)
    if order > degree:
        raise ValueError(f"`order` {order} is above `degree` {degree}, so the penalty is 0. Lower `order`.")
    breaks = basis.knot_sequence(knots, bounds, 0)
    breaks -= breaks[0]  # nodes placed among timestamps would be rounded
    x, weights = gauss_legendre(breaks, degree - order + 1)
    values = columns(x, breaks[1:-1], (breaks[0], breaks[-1]), degree, order)
    return jnp.sqrt(weights)[:, None] * values


@definition("size", "order")
def difference(size: int, order: int = 2) -> Array:
    """Eilers and Marx's sum of squared differences among `size` coefficients."""
    require_count(order, "order", 0, MAX_DEGREE)
    require_count(size, "size", order + 1, basis.MAX_COLUMNS)
    root = jnp.diff(jnp.eye(size), order, axis=0)
    return root.T @ root


@definition("count", "degree")
def ridge(count: int, degree: int = 3) -> Array:
    """The sum of the squared knot coefficients of `basis.truncated`, which has `count` knots."""
    require_count(count, "count", 0, basis.MAX_COLUMNS)
    require_count(degree, "degree", 0, MAX_DEGREE)
    return jnp.diag((jnp.arange(degree + 1 + count) > degree).astype(float))


def tensor(penalties: Sequence[ArrayLike], integrals: Sequence[ArrayLike]) -> list[Array]:
    """Each margin's penalty, integrated over the other margins, for `basis.row_products`.

    `integrals` holds each margin's ∫bᵢbⱼ, which is its `derivative` or `periodic` penalty of order 0.
    """
    size = math.prod(np.shape(own)[0] for own in penalties)
    require_result_size("Give each margin fewer knots.", penalties=len(penalties), rows=size, columns=size)
    return [reduce(jnp.kron, [*integrals[:j], own, *integrals[j + 1 :]]) for j, own in enumerate(penalties)]  # type: ignore[misc]


def adaptive(knots: ArrayLike, bounds: basis.Bounds, count: int = 5) -> list[Array]:
    """`count` penalties for the cubic `basis.bspline`, with Σ λⱼPⱼ = ∫λ(x)f″² by the trapezoid rule.

    The rule uses the knots and bounds. λ(x) is a quadratic spline in their rank, with evenly spaced
    knots and the λⱼ as its B-spline coefficients.
    """
    bends = basis.bspline(basis.knot_sequence(knots, bounds, 0), knots, bounds, deriv=2)
    return [bends.T @ (row[:, None] * bends) for row in adaptive_weights(knots, bounds, count)]


def adaptive_weights(knots: ArrayLike, bounds: basis.Bounds, count: int) -> Array:
    """Each of those penalties' weights on f″² at the knots and bounds."""
    require_count(count, "count", 3, MAX_ADAPTIVE)
    ends = basis.knot_sequence(knots, bounds, 1)
    place = jnp.minimum(np.arange(len(ends) - 2) / jnp.sum(ends[1:] < ends[-1]), 1)
    shares = basis.bspline(place, count - 3, (0.0, 1.0), degree=2).T
    return jnp.where(shares > 1e-9, shares, 0) * (ends[2:] - ends[:-2])[None] / 2


class Separated(NamedTuple):
    """A penalty in coordinates θ, with c = Zθ, whose first `nullity` entries it leaves free."""

    coordinates: Array  # Z
    penalty: Array  # ZᵀPZ, exactly 0 in its first `nullity` rows and columns
    nullity: Array
    status: Array


def split(penalty: Array, rank: int | None) -> Separated:
    """Separate the null space, so that no λ is large enough to leak rounding error into it."""
    size = len(penalty)
    fixed = stop_gradient(penalty)
    finite = jnp.all(jnp.isfinite(fixed))
    fixed = jnp.where(finite, fixed, jnp.eye(size))
    diagonal = jnp.abs(jnp.diag(fixed))
    scale = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    scaled = fixed * jnp.outer(scale, scale)
    values, vectors = linalg.eigh(scaled)
    rounding = 4 * size * EPS * values[-1]
    nullity = jnp.sum(values <= rounding) if rank is None else jnp.asarray(size - rank)
    free = jnp.arange(size) < nullity

    valid = finite & (jnp.max(jnp.abs(scaled - scaled.T)) < 1e-6) & (values[0] >= -1e-6 * values[-1])
    misranked = jnp.any(jnp.where(free, values > 1e-6 * values[-1], values <= EPS * values[-1]))
    status = jnp.maximum(flag(~valid, Status.BAD_PENALTY), flag(misranked, Status.BAD_RANK))

    coordinates = scale[:, None] * vectors
    change = penalty - stop_gradient(penalty)  # zero, but it carries the derivative
    moved = coordinates.T @ (change + change.T) @ coordinates / 2
    return Separated(coordinates, jnp.diag(jnp.where(free, 0, values)) + moved, nullity, status)
