"""Smoother matrices of kernel-weighted least squares."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.dense import kernels
from jaxsmooth.dense.scores import weights_or_ones
from jaxsmooth.support.checks import MAX_DEGREE, definition, require_count, require_matrix_size
from jaxsmooth.support.levels import distinct_levels


@definition("degree", "kernel", "deriv")
def local_polynomial(
    x: ArrayLike,
    bandwidth: ArrayLike,
    degree: int = 1,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    x_new: ArrayLike | None = None,
    deriv: int = 0,
) -> Array:
    """The rows l(t)ᵀ = k! eₖᵀ(XᵀWX)⁻¹XᵀW at each t of `x_new`, or L itself.

    X holds the powers of xᵢ − t, W the weights wᵢK((xᵢ − t)/h), and k is `deriv`. A window with too
    few distinct x uses the highest degree that it supports. A row is NaN where that is below k.
    """
    require_count(degree, "degree", 0, MAX_DEGREE)
    require_count(deriv, "deriv", 0)
    if deriv > degree:
        raise ValueError(f"`deriv` is {deriv}, above the degree. Use `degree={deriv}` or more.")
    x, weights, targets = arrays(x, weights, x_new)
    bandwidth = jnp.asarray(bandwidth, float)
    levels, count = distinct_levels(x, weights > 0)
    window = kernels.window(kernels.named(kernel), degree, bandwidth, levels, count, targets[:, None])
    rows, _ = local_rows(window, x, weights[None], deriv)
    return jnp.where((window.size > deriv) & (bandwidth > 0) & jnp.isfinite(window.base), rows, jnp.nan)


@definition("degree", "deriv")
def loess(
    x: ArrayLike,
    span: ArrayLike,
    degree: int = 2,
    weights: ArrayLike | None = None,
    x_new: ArrayLike | None = None,
    deriv: int = 0,
) -> Array:
    """`local_polynomial` with a tricube that reaches from each t to its ⌊n × span + 10⁻⁵⌋-th nearest row."""
    x, weights, targets = arrays(x, weights, x_new)
    distances = jnp.sort(jnp.where(weights[None] > 0, jnp.abs(x[None] - targets[:, None]), jnp.inf), axis=1)
    reach = distances[:, rows_in_span(jnp.sum(weights > 0), span) - 1, None]
    rows = local_polynomial(x, reach, degree, "tricube", weights, targets, deriv)
    return jnp.where((jnp.asarray(span) > 0) & (jnp.asarray(span) <= 1), rows, jnp.nan)


def rows_in_span(n: Array, span: ArrayLike) -> Array:
    """R's count, kept from 1 to n."""
    return jnp.maximum(jnp.floor(n * jnp.minimum(span, 1) + 1e-5), 1).astype("int32")


@definition("kernel")
def nadaraya_watson(
    x: ArrayLike,
    bandwidth: ArrayLike,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    x_new: ArrayLike | None = None,
) -> Array:
    """lᵢ(t) ∝ wᵢK((xᵢ − t)/h)."""
    return local_polynomial(x, bandwidth, 0, kernel, weights, x_new)


@definition()
def local_average(
    x: ArrayLike, bandwidth: ArrayLike, weights: ArrayLike | None = None, x_new: ArrayLike | None = None
) -> Array:
    """lᵢ(t) ∝ wᵢ where |xᵢ − t| ≤ h."""
    return local_polynomial(x, bandwidth, 0, "boxcar", weights, x_new)


def arrays(x: ArrayLike, weights: ArrayLike | None, x_new: ArrayLike | None) -> tuple[Array, Array, Array]:
    """Float data, with weight 0 where x is missing, and the targets of the rows."""
    x = jnp.asarray(x, float)
    targets = x if x_new is None else jnp.atleast_1d(jnp.asarray(x_new, float))
    if x.ndim != 1 or targets.ndim != 1:
        raise ValueError(f"`x` and `x_new` must be vectors, not of shapes {x.shape} and {targets.shape}.")
    require_matrix_size(len(targets), len(x))
    weights = jnp.where(jnp.isnan(x), 0, weights_or_ones(weights, len(x)))
    return jnp.where(jnp.isnan(x), jnp.nanmin(x), x), weights, targets


def local_rows(window: kernels.Window, x: Array, weights: Array, deriv: int) -> tuple[Array, Array]:
    """The rows for a column of k windows, shape (k, n), and k!² eₖᵀ(XᵀWX)⁻¹eₖ, shape (k, 1).

    The basis is made orthogonal under each window's weights, which solves the normal equations
    without squaring their condition number.
    """
    weights = weights * window.weight(x[None])
    done: list[tuple[Array, Array, Array]] = []
    columns = zip(window.basis(x[None]), window.basis_at_target(deriv), strict=True)
    for k, (column, at_target) in enumerate(columns):
        # The second sweep removes what rounding left of the first.
        for earlier, earlier_at_target, inverse_norm in 2 * done:
            overlap = jnp.sum(weights * earlier * column, 1, keepdims=True) * inverse_norm
            column, at_target = column - overlap * earlier, at_target - overlap * earlier_at_target
        norm = jnp.sum(weights * column**2, 1, keepdims=True)
        used = (k < window.size) & (norm != 0)
        done.append((column, at_target, jnp.where(used, 1 / jnp.where(used, norm, 1), 0)))
    rows = weights * sum(column * (at_target * inverse_norm) for column, at_target, inverse_norm in done)
    return rows, jnp.asarray(sum(at_target**2 * inverse_norm for _, at_target, inverse_norm in done))
