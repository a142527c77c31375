"""Two weighted points that stand in for each run of 32 rows, wherever the curve is nearly straight there.

They are the nodes of the Gauss rule for the run's weights, with heights on its least-squares line. So
every line has the same RSS on them as on the run, up to a constant. Only a search uses them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsmooth.support.numerics import ratio, sum_each

RUN = 32


class Sketch(NamedTuple):
    x: Array
    weights: Array
    y: Array
    squares: Array  # that constant, over all runs
    stiffness: Array  # a curve bends within a run once λ falls below this


def sketch(x: Array, weights: Array, y: Array) -> Sketch:
    """From ascending x."""
    padding = (0, -len(x) % RUN)
    x, weights, y = jnp.pad(x, padding, mode="edge"), jnp.pad(weights, padding), jnp.pad(y, padding)
    x, weights, y = (values.reshape(-1, RUN) for values in (x, weights, y))
    first, last = x[:, :1], x[:, -1:]

    def sums(*terms: Array | float) -> list[Array]:
        return [part[:, None] for part in sum_each(*(weights * term for term in terms), axis=1)]

    total, offset, level = sums(1, x - first, y)
    centre, level = first + ratio(offset, total), ratio(level, total)
    x, y = x - centre, y - level
    spread, product, cubes = sums(x**2, x * y, x**3)
    slope, skew = ratio(product, spread), ratio(cubes, 2 * spread)
    reach = jnp.sqrt(skew**2 + ratio(spread, total))
    nodes = skew + jnp.hstack([-reach, reach])
    lean = ratio(skew, 2 * reach)
    distances = jnp.minimum(jnp.abs(x - nodes[:, :1]), jnp.abs(x - nodes[:, 1:]))
    squares, stiffness = sums((y - slope * x) ** 2, distances**3)
    return Sketch(
        x=jnp.clip(centre + nodes, first, last).ravel(),
        weights=(total * jnp.clip(0.5 + jnp.hstack([lean, -lean]), 0, 1)).ravel(),
        y=(level + slope * nodes).ravel(),
        squares=jnp.sum(squares),
        stiffness=jnp.max(stiffness),
    )
