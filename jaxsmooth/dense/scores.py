"""Scores of any smoother matrix. Rows of weight 0 are left out."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.support.checks import definition
from jaxsmooth.support.numerics import EPS


def weights_or_ones(weights: ArrayLike | None, size: int) -> Array:
    """Weights as floats, with NaN in place of a negative one."""
    if weights is None:
        return jnp.ones(size)
    weights = jnp.asarray(weights, float)
    return jnp.where(weights < 0, jnp.nan, weights)


@definition()
def df(matrix: Array, weights: ArrayLike | None = None) -> Array:
    """tr L."""
    return jnp.sum(jnp.where(weights_or_ones(weights, len(matrix)) == 0, 0, jnp.diag(matrix)))


@definition()
def rss(matrix: Array, y: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Σ wᵢ(yᵢ − ŷᵢ)²."""
    weights = weights_or_ones(weights, len(matrix))
    return weights @ _residuals(matrix, y, weights) ** 2


@definition()
def cv(matrix: Array, y: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Σ wᵢ((yᵢ − ŷᵢ)/(1 − Lᵢᵢ))², and +∞ if some Lᵢᵢ is 1."""
    weights = weights_or_ones(weights, len(matrix))
    slack = jnp.where(weights == 0, 1, 1 - jnp.diag(matrix))
    score = weights @ (_residuals(matrix, y, weights) / slack) ** 2
    return jnp.where(jnp.any(jnp.abs(slack) <= 1e3 * EPS), jnp.inf, score)


@definition()
def gcv(matrix: Array, y: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """RSS / (1 − df/n)², and +∞ at df = n."""
    slack = 1 - df(matrix, weights) / jnp.sum(weights_or_ones(weights, len(matrix)) > 0)
    return jnp.where(slack <= 1e3 * EPS, jnp.inf, rss(matrix, y, weights) / slack**2)


def _residuals(matrix: Array, y: ArrayLike, weights: Array) -> Array:
    y = jnp.where(weights == 0, 0, jnp.asarray(y, float))
    return jnp.where(weights == 0, 0, y - matrix @ y)
