"""Work on the rows a chunk at a time, so that no n × K array is ever held."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth import linalg
from jaxsmooth.engines.penalized.spectral import Basis
from jaxsmooth.seam import Design

ENTRIES = 2**19  # in the widest array of a chunk, which then fits a cache


def _starts(n: int, width: int) -> tuple[int, Array]:
    """The size of equal chunks, and where they would start if the last could overhang."""
    count = -(-n // max(ENTRIES // width, 1024))
    size = min(-(-n // (64 * count)) * 64, n)  # whole vectors
    return size, jnp.arange(0, n, size)


def fold_chunks(
    add: Callable[[Any, Array, Array], Any], total: Any, x: Array, weights: Array, width: int
) -> Any:
    """Update the total with add(total, x, weights) for each chunk. `width` is its entries per row."""
    size, starts = _starts(len(x), width)
    if len(starts) == 1:
        return add(total, x, weights)

    @jax.checkpoint  # or reverse mode would keep every chunk
    def step(total: Any, start: Array) -> tuple[Any, None]:
        # The last chunk slides back to fit, and gives weight 0 to the rows that it repeats.
        fresh = jnp.arange(size) >= start + size - len(x)
        rows, shares = (jax.lax.dynamic_slice_in_dim(array, start, size) for array in (x, weights))
        return add(total, rows, jnp.where(fresh, shares, 0)), None

    return jax.lax.scan(step, total, starts)[0]


def map_chunks(function: Callable[[Array], Array], x: Array, width: int) -> Array:
    """function(x), for a function that gives one number for each row."""
    size, starts = _starts(len(x), width)
    if len(starts) == 1:
        return function(x)
    parts = jax.lax.map(
        jax.checkpoint(lambda at: function(jax.lax.dynamic_slice_in_dim(x, at, size))), starts
    )
    return jnp.concatenate([parts[:-1].ravel(), parts[-1, parts.size - len(x) :]])


class Chunked(Basis):
    """A basis that forms its dense rows a chunk at a time."""

    @property
    def size(self) -> int:
        raise NotImplementedError

    def root(self, design: Design) -> Array:
        def add(upper: Array, x: Array, weights: Array) -> Array:
            return linalg.qr_upper(jnp.vstack([jnp.sqrt(weights)[:, None] * self.rows(x, 0), upper]))

        return fold_chunks(add, jnp.zeros((self.size, self.size)), design.x, design.weights, self.size)

    def gram(self, design: Design, directions: Array) -> Array:
        def add(total: Array, x: Array, weights: Array) -> Array:
            rows = self.rows(x, 0) @ directions
            return total + rows.T @ (weights[:, None] * rows)

        return fold_chunks(add, jnp.zeros((directions.shape[1],) * 2), design.x, design.weights, self.size)

    def squares(self, x: Array, directions: Array, variances: Array, deriv: int) -> Array:
        return map_chunks(lambda x: (self.rows(x, deriv) @ directions) ** 2 @ variances, x, self.size)
