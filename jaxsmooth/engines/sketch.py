"""Two weighted points that stand in for each run of rows, wherever the curve is nearly straight there.

They are the nodes of the Gauss rule for the run's weights, with heights on its least-squares line. So
every line has the same RSS on them as on the run, up to a constant. Only a search uses them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.support.numerics import ratio, sum_each


class Sketch(NamedTuple):
    x: Array  # (runs, 2), as are the next two
    weights: Array
    y: Array
    squares: Array  # (runs,): that constant
    stiffness: Array  # (runs,): a spline bends within the run once λ falls below this


def in_equal_runs(x: Array, weights: Array, y: Array, length: int) -> Sketch:
    """From ascending x."""
    padding = (0, -len(x) % length)
    x, weights, y = jnp.pad(x, padding, mode="edge"), jnp.pad(weights, padding), jnp.pad(y, padding)
    x, weights, y = (values.reshape(-1, length) for values in (x, weights, y))
    return _sketch(x, weights, y, (x[:, 0], x[:, -1]), lambda *t: sum_each(*t, axis=1), lambda a: a[:, None])


def in_given_runs(x: Array, weights: Array, y: Array, run: Array, count: int) -> Sketch:
    """The same, where `run` numbers them in order."""
    firsts = jnp.searchsorted(run, jnp.arange(count + 1))
    ends = x[jnp.minimum(firsts[:-1], len(x) - 1)], x[firsts[1:] - 1]

    def sums(*terms: Array) -> list[Array]:
        return [jax.ops.segment_sum(term, run, count, indices_are_sorted=True) for term in terms]

    return _sketch(x, weights, y, ends, sums, lambda own: own[run])


def _sketch(x: Array, w: Array, y: Array, ends: tuple, sums: Callable, at_rows: Callable) -> Sketch:
    first, last = ends
    total, offset, level = sums(w, w * (x - at_rows(first)), w * y)
    centre, level = first + ratio(offset, total), ratio(level, total)
    x, y = x - at_rows(centre), y - at_rows(level)
    spread, product, cubes = sums(w * x**2, w * x * y, w * x**3)
    slope, skew = ratio(product, spread), ratio(cubes, 2 * spread)
    reach = jnp.sqrt(skew**2 + ratio(spread, total))
    nodes, lean = (skew - reach, skew + reach), ratio(skew, 2 * reach)
    distances = jnp.minimum(*(jnp.abs(x - at_rows(node)) for node in nodes))
    return Sketch(
        jnp.stack([jnp.clip(centre + node, first, last) for node in nodes], 1),
        jnp.stack([total * jnp.clip(0.5 + share, 0, 1) for share in (lean, -lean)], 1),
        jnp.stack([level + slope * node for node in nodes], 1),
        *sums(w * (y - at_rows(slope) * x) ** 2, w * distances**3),
    )
