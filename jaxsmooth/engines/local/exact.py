"""Local polynomial fits straight from their definition, a few targets at a time.

It takes O(n) memory and O(n) time for each target. It serves small data, and the derivatives of
larger fits in x, y and the weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.dense import kernels
from jaxsmooth.dense.kernels import Kernel
from jaxsmooth.dense.local import local_rows
from jaxsmooth.seam import Design
from jaxsmooth.support.loops import in_any_curve, map_chunks

TILE = 32
Widths = Callable[[Array], Array]  # the bandwidth at some targets


class AtRows(NamedTuple):
    """A fit at each row of its own data. Rows of weight 0 hold anything finite."""

    fitted: Array
    leverage: Array
    left_out: Array  # the residual of the fit without the row, or +inf


def at_points(design: Design, fit: tuple[Kernel, int, Widths], x: Array, deriv: int, use: Callable) -> Array:
    """use(rows l(x)) for this kernel, degree and bandwidth, and NaN where a window has too few data."""

    def one_tile(x: Array) -> Array:
        window = kernels.window(*fit[:2], fit[2](x[:, None]), design.levels, design.level_count, x[:, None])
        result = use(local_rows(window, design.x, design.weights[None], deriv)[0])
        return jnp.where(window.size.reshape(-1, *[1] * (result.ndim - 1)) > deriv, result, jnp.nan)

    return map_chunks(one_tile, x, TILE)


def at_rows(design: Design, kernel: Kernel, degree: int, widths: Widths, y: Array, tied: Array) -> AtRows:
    """Fit without each row, then put it back: at an isolated x, 1 − Lᵢᵢ would round to 0."""
    weights, everyone, levels = design.weights, jnp.arange(len(y)), (design.levels, design.level_count)

    def one_tile(rows: Array) -> AtRows:
        alone = (weights[rows] > 0) & ~tied[rows]
        x = design.x[rows, None]
        window = kernels.window(kernel, degree, widths(x), *levels, x, skip=alone[:, None])
        others = jnp.where(rows[:, None] == everyone[None], 0, weights[None])
        matrix, gain = local_rows(window, design.x, others, 0)
        left_out = y[rows] - matrix @ y
        odds = weights[rows] * (gain * window.weight_at_target())[:, 0]
        exists = ~alone | (window.size[:, 0] > degree)
        slack = jnp.where(exists, 1 / (1 + odds), 0)
        leverage = jnp.where(exists, odds * slack, 1)
        return AtRows(y[rows] - slack * left_out, leverage, jnp.where(exists, left_out, jnp.inf))

    def unless_padding(rows: Array) -> AtRows:
        blank = AtRows(*[jnp.zeros(len(rows))] * 3)
        return jax.lax.cond(in_any_curve(jnp.any(weights[rows] > 0)), one_tile, lambda _: blank, rows)

    return map_chunks(unless_padding, everyone, TILE)
