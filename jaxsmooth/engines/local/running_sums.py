"""A local fit with a compact kernel at all of its own data, from running sums of powers.

The kernel is a polynomial, so a window's moments are differences of running sums (Langrené and Warin,
arXiv:1712.00993). Powers are taken from the centre of a cell one bandwidth wide, which keeps them
small. A difference can still cancel, after a spike or in a cluster, so each fit bounds its own
rounding error, and those that it cannot vouch for are left to the tree.
"""

import math
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.dense.kernels import support_edge
from jaxsmooth.engines.local.proxies import Tree, eliminate
from jaxsmooth.support.hardware import unroll
from jaxsmooth.support.numerics import EPS, ratio

_TOLERANCE = 5e-9  # of a bound that overstates the error many times


def fit(tree: Tree, bandwidth: Array) -> tuple[Array, Array, Array]:
    """For each level, shape (leaves, P): its mean y less the fit, its slack, and whether to trust them."""
    kernel, degree, low, high = tree.kernel, tree.degree, tree.low[1], tree.high[1]
    x = jnp.minimum(tree.levels, high)
    w, wy = (column[tree.leaves :].ravel() for column in tree.sums[:2])
    edge = stop_gradient(support_edge(kernel, bandwidth, low, high))
    unit = jnp.minimum(edge, high - low) * (1 + 1e-6)
    cell = jnp.floor((x - low) / unit)
    cuts = _cuts(tree, x, cell, edge)

    def from_centre(step: int) -> Array:
        return (x - (low + (cell + (step + 0.5)) * unit)) / unit

    # The runs lie in the previous cell, in the target's own on either side of it, and in the next.
    steps, sides = [-1, 0, 0, 1], [-1, -1, 1, 1]
    if kernel.power % 2 == 0:
        del steps[2], sides[2], cuts[2]
    fall = -((unit / bandwidth) ** kernel.power)
    terms = {kernel.power * k: math.comb(kernel.exponent, k) * fall**k for k in range(kernel.exponent + 1)}

    def moments(column: Array, count: int) -> list[Array]:
        """Σ column × K × (distance/unit)ʲ over each window, for j below `count`."""
        running = [_running(column * from_centre(0) ** k) for k in range(max(terms) + count)]
        totals = [jnp.zeros_like(x)] * count
        for (start, stop), step, side in zip(pairwise(cuts), steps, sides, strict=True):
            sums = _recentre([sums[stop] - sums[start] for sums in running], from_centre(step))
            for j in range(count):
                totals[j] += sum(c * side**k * sums[j + k] for k, c in terms.items())
        return totals

    left, right = moments(w, 2 * degree + 1), moments(wy, degree + 1)
    lower, pivots = eliminate(jnp.stack([jnp.stack(left[i : i + degree + 1]) for i in range(degree + 1)]))
    orders = range(degree + 1)
    row = [sum(lower[k, j] * ratio(lower[k, 0], pivots[k]) for k in orders) for j in orders]
    value, slack = sum(map(jnp.multiply, row, right)), 1 - w * row[0]

    start, stop = cuts[0], cuts[-1]
    growth = EPS * 4**degree * sum(jnp.abs(c) * 2**k for k, c in terms.items())
    allowed = _TOLERANCE * jnp.min(pivots, 0)
    weights, sizes = _running(w), _running(jnp.abs(wy))
    mean_size = ratio(sizes[stop] - sizes[start], weights[stop] - weights[start])
    trusted = (
        (growth * weights[stop] <= allowed)
        & (growth * sizes[stop] <= allowed * mean_size)
        & (cell[start] >= cell - 1)
        & (cell[stop - 1] <= cell + 1)
        & (cell < 2.0**50)
        & (stop - start > degree + 1)
        & (slack > 0.1)
    )
    results = jnp.where(trusted, ratio(wy, w) - value, 0), jnp.where(trusted, slack, 1), trusted | (w == 0)
    residual, slack, trusted = (array.reshape(-1, tree.points) for array in results)
    return residual, slack, trusted


def _cuts(tree: Tree, x: Array, cell: Array, edge: Array) -> list[Array]:
    """For each level, indices: the starts of its window and its cell, its own, and the two ends."""
    own = jnp.arange(len(x), dtype="int32")
    stop = jnp.minimum(_count_up_to(tree.levels, x + edge), tree.count.astype("int32"))
    # Windows are symmetric, so a window starts after the last one that stops short of its target.
    start = jnp.cumsum(jnp.zeros_like(own).at[stop].add(1, mode="drop", indices_are_sorted=True))
    run = jnp.cumsum(jnp.diff(cell, prepend=cell[:1]) > 0, dtype="int32")
    first = jnp.full(len(x) + 1, len(x), "int32").at[run].min(own, indices_are_sorted=True)
    return [start, jnp.maximum(first[run], start), own, jnp.minimum(first[run + 1], stop), stop]


def _count_up_to(levels: Array, bounds: Array) -> Array:
    """A bisection that keeps one end, and so takes a third of `searchsorted`'s time. It may pass the last."""

    def step(count: Array, stride: Any) -> tuple[Array, None]:
        last = levels.at[count + (stride - 1)].get(mode="clip", wrap_negative_indices=False)
        return count + jnp.where(last <= bounds, stride, 0), None

    strides = 2 ** np.arange(len(levels).bit_length(), dtype="int32")[::-1]
    return jax.lax.scan(step, jnp.zeros(len(bounds), "int32"), strides, unroll=unroll(32))[0]


def _running(values: Array) -> Array:
    return jnp.cumsum(jnp.pad(values, (1, 0)))


def _recentre(sums: list[Array], centre: Array) -> list[Array]:
    """Sums of (u − centre)ᵏ from those of uᵏ."""
    for start in range(1, len(sums)):
        sums = sums[:start] + [high - centre * low for low, high in pairwise(sums[start - 1 :])]
    return sums
