"""Two weighted points that stand in for each run of 64 rows, wherever the curve is nearly straight there.

They are the nodes of the Gauss rule for the run's weights, with heights on its least-squares line. So
every line has the same RSS on them as on the run, up to a constant. Only a scan uses them, to find
which values deserve an exact score.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsmooth.support.numerics import ratio

RUN = 64


class Sketch(NamedTuple):
    x: Array
    weights: Array
    y: Array
    squares: Array  # that constant, over all runs
    stiffness: Array  # a curve bends within a run once λ falls below this


def sketch(x: Array, weights: Array, y: Array) -> Sketch:
    """From ascending x, of a length that is a multiple of `RUN`."""
    x, weights, y = (values.reshape(-1, RUN) for values in (x, weights, y))
    first, last = x[:, :1], x[:, -1:]
    total = weights.sum(axis=1, keepdims=True)

    def mean(values: Array) -> Array:
        return ratio(jnp.sum(weights * values, axis=1, keepdims=True), total)

    centre, level = first + mean(x - first), mean(y)
    x, y = x - centre, y - level
    variance = mean(x**2)
    slope, skew = ratio(mean(x * y), variance), ratio(mean(x**3), 2 * variance)
    reach = jnp.sqrt(skew**2 + variance)
    nodes = skew + jnp.hstack([-reach, reach])
    lean = ratio(skew, 2 * reach)
    distances = jnp.minimum(jnp.abs(x - nodes[:, :1]), jnp.abs(x - nodes[:, 1:]))
    return Sketch(
        x=jnp.clip(centre + nodes, first, last).ravel(),
        weights=(total * jnp.clip(0.5 + jnp.hstack([lean, -lean]), 0, 1)).ravel(),
        y=(level + slope * nodes).ravel(),
        squares=jnp.sum(weights * (y - slope * x) ** 2),
        stiffness=jnp.max(total * mean(distances**3)),
    )
