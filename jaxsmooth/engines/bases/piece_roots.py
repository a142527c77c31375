"""Square roots of the Gram matrix in each knot interval, which stay accurate on few or huddled x."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.support.hardware import unroll
from jaxsmooth.support.loops import only_if
from jaxsmooth.support.numerics import EPS, ratio
from jaxsmooth.trees import select


def hankel(degree: int) -> np.ndarray:
    return np.add.outer(np.arange(degree + 1), np.arange(degree + 1))


def piece_roots(moments: Array, central: Callable[[Array], Array]) -> Array:
    """For each piece, F with FᵀF the Gram matrix of its terms sᵈ⁻ᵏtᵏ, from their `moments` of degree 2d.

    Where the data huddle inside a piece, those terms are nearly collinear. A second pass then takes
    powers of t − its mean: central(means) sums them.
    """
    degree = moments.shape[1] // 2
    if degree == 0:
        return jnp.sqrt(moments)[:, None]
    # s + t = 1, so these are Σ w s², Σ w st and Σ w t².
    binomials = [math.comb(2 * degree - 2, k) for k in range(2 * degree - 1)]
    ss, st, tt = (moments[:, k : k + len(binomials)] @ np.array(binomials, float) for k in range(3))
    total = ss + 2 * st + tt
    mean = ratio(st + tt, total)
    # The variance of t, over the square of its mean's distance from the nearer end.
    dispersion = ratio(ss * tt - st**2, jnp.minimum(ss + st, st + tt) ** 2)
    inner = ~np.isin(np.arange(len(moments)), [0, len(moments) - 1])
    # Evenly spread data give 1/3, and tied x give rounding error.
    huddled = (dispersion > 1e-13) & (dispersion < 0.1) & inner

    def centred() -> tuple:
        return select(huddled, (central(mean), _powers_of_terms(mean, degree)), plain)

    plain = moments, jnp.broadcast_to(jnp.eye(degree + 1), (len(moments), degree + 1, degree + 1))
    sums, change = only_if(jnp.any(huddled), centred, plain)
    return jax.vmap(_small_root)(sums[:, hankel(degree)]) @ change


def _powers_of_terms(mean: Array, degree: int) -> Array:
    """At [piece, j, k], the coefficient of (t − mean)ʲ in sᵈ⁻ᵏtᵏ."""
    # First in powers of t, and then each of those about the mean.
    orders = range(degree + 1)
    plain = [[(-1) ** (i + k) * math.comb(degree - k, degree - i) for k in orders] for i in orders]
    binomials = np.array([[math.comb(i, j) for i in orders] for j in orders], float)
    exponents: Any = np.maximum(np.subtract.outer(orders, orders).T, 0)
    return (binomials[None] * mean[:, None, None] ** exponents[None]) @ np.array(plain, float)


def _small_root(gram: Array) -> Array:
    """F with FᵀF = gram. A pivoted Cholesky factor needs no LAPACK, and is exactly 0 past the rank."""
    scale = jnp.sqrt(jnp.diag(gram))
    inverse = jnp.where(scale > 0, 1 / scale, 0)

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        pivot = jnp.arange(len(rest)) == jnp.argmax(jnp.diag(rest))
        row, size = jnp.sum(rest, axis=0, where=pivot[:, None]), jnp.max(jnp.diag(rest))
        row = jnp.where(size > 16 * EPS * len(rest), row * jax.lax.rsqrt(size), 0)
        return jnp.where(pivot[:, None] | pivot[None], 0, rest - jnp.outer(row, row)), row

    scaled = gram * jnp.outer(inverse, inverse)
    return jax.lax.scan(eliminate, scaled, length=len(gram), unroll=unroll(4))[1] * scale[None]
