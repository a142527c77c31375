"""Arithmetic that keeps its derivatives right at the edges."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

EPS = float(np.finfo("float64").eps)


def ratio(top: Array | float, bottom: Array) -> Array:
    """top / bottom, and 0 unless the bottom is positive. Masking it twice guards against NaN gradients."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)


def roots_of(weights: Array) -> Array:
    """√w, with a derivative of 0 at weight 0."""
    return jnp.where(weights > 0, jnp.sqrt(jnp.where(weights > 0, weights, 1)), 0)


def clamp(x: Array, lower: Array, upper: Array) -> Array:
    """`jnp.clip`, which would halve the derivative at a bound, where the least and the greatest x lie."""
    return jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))


def without(array: Array, mask: Array) -> Array:
    """The array with its masked values set to 0, but with all its derivatives."""
    return array - stop_gradient(jnp.where(mask, array, 0))


def gauss_legendre(breaks: Array, count: int) -> tuple[Array, Array]:
    """The nodes and weights of the rule with `count` points between each pair of breaks."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    half = jnp.diff(breaks)[:, None] / 2
    return (breaks[:-1, None] + half * (nodes[None] + 1)).ravel(), (half * weights[None]).ravel()


def extremes(values: Array, where: Array) -> tuple[Array, Array]:
    """The least and the greatest along the first axis, among the entries that count."""
    return jnp.min(values, 0, where=where, initial=jnp.inf), jnp.max(values, 0, where=where, initial=-jnp.inf)


def sum_each(*terms: Array, axis: int = 0) -> tuple[Array, ...]:
    """Each one's sum, in a single pass that stores none of them. It has no reverse-mode derivative."""
    return jax.lax.reduce(terms, (0.0,) * len(terms), lambda a, b: tuple(map(jnp.add, a, b)), (axis,))


def rough_order(values: Array) -> Array:
    """`argsort` in a quarter of the time, by sorting integers whose last bits hold the index.

    So values that differ only in those bits may be out of order.
    """
    bits, mask = stop_gradient(values).view("int64"), 2 ** len(values).bit_length() - 1
    keys = jnp.where(bits < 0, bits ^ np.iinfo("int64").max, bits)
    return jax.lax.sort(keys & ~mask | jnp.arange(len(values)), is_stable=False) & mask
