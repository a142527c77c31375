"""Symmetric band matrices with a border. Row j of a band holds A[j, j], A[j, j + 1], and so on.

The steps work on single numbers, so that under `vmap` the batch alone fills the vector lanes.
"""

from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.support.hardware import unroll


class Factor(NamedTuple):
    log_det: Array  # of the band and the border, without its last column
    rest: Array  # the last pivot: what the other columns leave of the last one's squares
    band: list[Array]  # the multipliers of each row
    border: list[Array]  # the eliminated border, over the pivots
    corner: dict[tuple[int, int], Array]  # the multipliers within the corner


def eliminate(a: Array, first: Array, b: Array, second: Array, border: Array, corner: Array) -> Factor:
    """Factor [[a·first + b·second, √a·border], [√a·borderᵀ, corner]]."""
    width, columns = first.shape[1] - 1, border.shape[1]
    last = width + columns  # the unknowns in play are 0 … width in the band, and then the border's
    inner = [*range(width), *range(width + 1, last + 1)]
    pairs = list(combinations_with_replacement(inner, 2))

    def step(state: Any, row: Any) -> tuple[Any, Any]:
        owed, product = state  # what the rows so far have taken from later entries
        entries = [a * one + b * other for one, other in zip(*row[:2], strict=True)] + row[2]
        entries = [entry - owed[0, j] if (0, j) in owed else entry for j, entry in enumerate(entries)]
        inverse = 1 / entries[0]

        def update(i: int, j: int) -> Array:
            i, j = i + (i < width), j + (j < width)
            return entries[i] * inverse * entries[j] + owed.get((i, j), 0)

        following = {pair: update(*pair) for pair in pairs}
        return (following, product * entries[0]), [entry * inverse for entry in entries[1:]]

    start = (dict.fromkeys(pairs, jnp.zeros(())), jnp.ones(()))
    rows = [list(matrix.T) for matrix in (first, second, border)]
    # With two steps to a turn, the loop need not copy its state.
    (owed, product), multipliers = jax.lax.scan(step, start, rows, unroll=2 * unroll(3))

    upper = combinations_with_replacement(range(columns), 2)
    left = {(i, j): corner[i, j] - a * owed[width + 1 + i, width + 1 + j] for i, j in upper}
    log_det, ratios = jnp.log(product), {}
    for k in range(columns - 1):
        log_det += jnp.log(left[k, k])
        for i in range(k + 1, columns):
            ratios[k, i] = left[k, i] / left[k, k]
            for j in range(i, columns):
                left[i, j] -= ratios[k, i] * left[k, j]
    return Factor(log_det, left[columns - 1, columns - 1], multipliers[:width], multipliers[width:], ratios)


def back_substitute(a: Array, factor: Factor) -> tuple[Array, Array]:
    """The least-squares coefficients of the last column: on the rest of the border, and on the band."""
    count = len(factor.border) - 1
    free: dict[int, Array] = {}
    for k in reversed(range(count)):
        free[k] = factor.corner[k, count] - sum(factor.corner[k, j] * free[j] for j in free)
    right = a * (factor.border[count] - sum(factor.border[k] * free[k] for k in free))

    def step(later: list[Array], row: tuple) -> tuple[list[Array], Array]:
        value = row[0] - sum(multiplier * known for multiplier, known in zip(row[1], later, strict=True))
        return [value, *later[:-1]], value

    _, held = jax.lax.scan(step, [jnp.zeros(())] * len(factor.band), (right, factor.band), reverse=True)
    return jnp.stack([free[k] for k in range(count)]), held


def times_band(band: Array, columns: Array) -> Array:
    product = band[:, :1] * columns
    for k in range(1, band.shape[1]):
        beside = band[:-k, k, None]
        above, below = beside * columns[k:], beside * columns[:-k]
        product += jnp.pad(above, ((0, k), (0, 0))) + jnp.pad(below, ((k, 0), (0, 0)))
    return product


def gather_band(shares: Array, forms: Array) -> Array:
    """The band of Σ SᵀFS, where each piece's S and F, along the last axis, start one row further down."""
    # Sums written out fuse into one loop, where a reduction would first store every product.
    terms, rows, width = range(len(shares)), range(shares.shape[1]), shares.shape[1]
    right: Any = sum(forms[:, k, None] * shares[None, k] for k in terms)
    local: Any = sum(shares[k, :, None] * right[k, None] for k in terms)
    diagonals = [sum(jnp.pad(local[i, i + k], (i, width - 1 - i)) for i in rows[: width - k]) for k in rows]
    return jnp.stack(diagonals, axis=1)


def gather_vector(shares: Array, vectors: Array) -> Any:
    """Σ Sᵀv, likewise."""
    local: Any = sum(shares[k] * vectors[k, None] for k in range(len(shares)))
    return sum(jnp.pad(row, (i, len(local) - 1 - i)) for i, row in enumerate(local))
