"""A small tree that scores wide compact windows for a large one, with a `sketch` of each narrow cell of x.

Its error comes from the cells that a window's edge cuts. Levels in sparse places keep cells of their own.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.local import proxies
from jaxsmooth.engines.sketch import in_given_runs
from jaxsmooth.engines.spacing import width_for_df
from jaxsmooth.seam import Design
from jaxsmooth.support.levels import level_of_rows, sorted_levels
from jaxsmooth.support.numerics import ratio

_MOST = 4096  # cells
_GROWTH = 1.17  # of their width, until there are no more
_CROWD = 32  # levels on either side
SCANNING, REFINING = 16, 32  # the least bandwidths, in cells


class Cells(NamedTuple):
    tree: proxies.Tree
    least: Array  # the bandwidth from which it serves


def cells_of(tree: proxies.Tree, design: Design) -> Cells:
    size, x = len(design.levels), jnp.minimum(design.levels, tree.high[1])
    w, wy = (column[tree.leaves :].ravel()[:size] for column in tree.sums[:2])
    around = jnp.pad(x, _CROWD, mode="edge")

    def widen(state: tuple) -> tuple:
        width = _GROWTH * state[0]
        sparse = (around[2 * _CROWD :] - around[: -2 * _CROWD] > SCANNING * width) & (w > 0)
        # An x on an edge, as on an even grid, must fall on the same side of it in any units.
        cell = jnp.floor((x - x[0]) / width + 1e-3)
        return width, jnp.cumsum(jnp.pad((jnp.diff(cell) > 0) | sparse[1:], (1, 0)), dtype="int32")

    start = width_for_df(design, jnp.asarray(0.98 * _MOST)) / _GROWTH, jnp.full(size, _MOST, "int32")
    width, run = jax.lax.while_loop(
        lambda s: (s[1][-1] >= _MOST) & (s[0] > 0) & (s[0] < jnp.inf), widen, start
    )
    points = in_given_runs(x, w, ratio(wy, w), run, _MOST)
    squares = points.squares + jax.ops.segment_sum(tree.within.ravel()[:size], run, _MOST)

    x, w, live = points.x.ravel(), points.weights.ravel(), points.weights.ravel() > 0
    level = level_of_rows(x, live)
    fewer = Design.of(jnp, x, w, sorted_levels(x, live), jnp.sum(live))
    small = proxies.build(fewer, level, points.y.ravel(), tree.kernel, tree.degree, tree.points)
    # As if the rows were tied at the heavier point, which CV then knows to hold several.
    heavier = level[2 * jnp.arange(_MOST) + jnp.argmax(points.weights, axis=1)]
    within = jax.ops.segment_sum(squares, heavier, small.within.size).reshape(small.within.shape)
    return Cells(replace(small, within=within), jnp.where(run[-1] < _MOST, SCANNING * width, jnp.inf))
