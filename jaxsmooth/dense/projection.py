"""Smoother matrices of least-squares projections."""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxsmooth import linalg
from jaxsmooth.dense.kernels import edge_tolerance
from jaxsmooth.dense.local import arrays
from jaxsmooth.support.checks import definition, require_count
from jaxsmooth.support.levels import distinct_levels

MAX_POLYNOMIAL_DEGREE = 100


def require_max_degree(max_degree: int) -> None:
    require_count(max_degree, "max_degree", 0, MAX_POLYNOMIAL_DEGREE, "Use a spline for more df.")


@definition("max_degree")
def polynomial(
    x: ArrayLike,
    degree: ArrayLike,
    weights: ArrayLike | None = None,
    x_new: ArrayLike | None = None,
    max_degree: int = 20,
) -> Array:
    """L = B(BᵀWB)⁻¹BᵀW for a basis B of the polynomials of that degree, or its rows at `x_new`.

    B holds Chebyshev's polynomials over the range of x. L is NaN unless the degree is a whole number,
    at most `max_degree` and below the number of distinct x.
    """
    require_max_degree(max_degree)
    x, weights, targets = arrays(x, weights, x_new)
    distinct, count = distinct_levels(x, weights > 0)
    low, high = stop_gradient((distinct[0], distinct[count - 1]))
    kept = jnp.arange(max_degree + 1) <= degree

    def basis(x: Array) -> Array:
        u = 2 * (x - low) / jnp.where(high > low, high - low, 1) - 1
        columns = [jnp.ones_like(u), u]
        while len(columns) <= max_degree:
            columns.append(2 * u * columns[-1] - columns[-2])
        return jnp.where(kept[None], jnp.stack(columns[: max_degree + 1], 1), 0)

    root = jnp.where(weights == 0, 0, jnp.sqrt(jnp.where(weights == 0, 1, weights)))
    # A unit row stands in for each degree left out, so that the shapes need not depend on the degree.
    q, r = linalg.qr(jnp.vstack([root[:, None] * basis(x), jnp.diag(1.0 - kept)]))
    rows = basis(targets) @ linalg.solve_triangular(r, q[: len(x)].T * root[None])
    return jnp.where((jnp.sum(kept) == jnp.add(degree, 1)) & (kept[0] & (degree < count)), rows, jnp.nan)


@definition()
def regressogram(
    x: ArrayLike,
    bins: ArrayLike,
    bounds: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    x_new: ArrayLike | None = None,
) -> Array:
    """lᵢ(t) ∝ wᵢ where xᵢ shares t's bin. A row is NaN in an empty bin and beyond the bounds."""
    x, weights, targets = arrays(x, weights, x_new)
    distinct, count = distinct_levels(x, weights > 0)
    bounds = jnp.stack([distinct[0], distinct[count - 1]]) if bounds is None else jnp.asarray(bounds, float)
    index = bin_index(targets, bins, bounds)[:, None]
    rows = jnp.where(index == bin_index(x, bins, bounds)[None], weights[None], 0)
    total = rows.sum(1, keepdims=True)
    valid = (total > 0) & (index >= 0) & (index < bins) & (jnp.round(bins) == bins)
    return jnp.where(valid, rows / jnp.where(valid, total, 1), jnp.nan)


def bin_index(x: Array, bins: ArrayLike, bounds: Array) -> Array:
    """The bin of each x, from 0, with edges closed up to rounding. It is −1 below, and `bins` above."""
    x, bins, (low, high) = stop_gradient((x, jnp.asarray(bins, float), bounds))
    tolerance = edge_tolerance(low, high)
    index = jnp.clip(jnp.floor((x - low + tolerance) / (high - low) * bins), -1, bins - 1)
    return jnp.where(x - high > tolerance, bins, index)
