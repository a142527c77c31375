"""A binary tree over sorted data, in which a few weighted points stand in for each run of them.

If g is a polynomial of degree below P, then Σ wᵢg(xᵢ) over a run equals Σ Wⱼg(cⱼ) over P Chebyshev
points cⱼ of its interval, with Wⱼ = Σ wᵢℓⱼ(xᵢ) for the Lagrange polynomials ℓⱼ. So these proxies are
exact for a polynomial kernel, and converge faster than geometrically for the Gaussian. A run follows
the data, so a gap costs nothing, and a sum never meets a y from outside its run.
"""

from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.dense.kernels import Kernel
from jaxsmooth.seam import Design
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import pytree, select, static

MAX_WIDTH = 2.0  # proxies are then good to about 1e-11; the error grows as the width to the 16th
_BLOCK = 256  # nodes built at a time, which keeps the work in cache
_MIN_PIVOT = 1e-3


@pytree
class Tree:
    """A heap: node 1 is the root and node i has children 2i and 2i + 1. Leaves hold the data."""

    kernel: Kernel = static()  # with the degree, the local fit that it serves
    degree: int = static()
    levels: Array  # (leaves × P,): the distinct x, then +inf
    count: Array
    within: Array  # (leaves, P): Σ w(y − ȳ)² among the rows tied at each level
    low: Array  # (2 × leaves,)
    high: Array
    heaviest: Array  # (2 × leaves,): the largest weight of a level
    usable: Array  # (2 × leaves,): the node if `_is_determined`, or else its left child's entry
    sums: tuple[Array, ...]  # (2 × leaves, P): of w, wy and w(y − the node's mean)²
    max_width: Array  # of a node that stands in for its data, in Gaussian bandwidths

    @property
    def leaves(self) -> int:
        return len(self.within)

    @property
    def points(self) -> int:
        return self.within.shape[1]

    @property
    def height(self) -> int:
        return self.leaves.bit_length() - 1

    def positions(self, nodes: Array) -> tuple[Array, Array]:
        """The bases, shape (G,), and the offsets, shape (G, P), of the nodes' points."""
        is_leaf, low, high = nodes >= self.leaves, self.low[nodes], self.high[nodes]
        data = self.levels.reshape(-1, self.points)[jnp.maximum(nodes - self.leaves, 0)]
        proxies = (high - low)[:, None] * ((1 + chebyshev_points(self.points)) / 2)[None]
        return select(is_leaf, (jnp.zeros_like(low), jnp.minimum(data, high[:, None])), (low, proxies))

    def leaf_of(self, x: Array) -> Array:
        """The first leaf that reaches x, or the last with data. Wide steps make for few of them."""
        x, node = jnp.minimum(x, self.high[1]), jnp.ones(x.shape, "int32")
        for step in np.diff(np.r_[0 : self.height : 4, self.height]).tolist():
            below = (node << step)[..., None] + np.arange(2**step, dtype="int32").reshape(*[1] * x.ndim, -1)
            node = (node << step) + jnp.sum(self.high[below] < x[..., None], -1, dtype="int32")
        return node - self.leaves

    def to_unit(self, nodes: Array, base: Array, offset: Array) -> Array:
        """Map each node's interval to [−1, 1]."""
        low, width = self.low[nodes], self.high[nodes] - self.low[nodes]
        return (offset + (base - low)[:, None]) * (2 / jnp.where(width > 0, width, 1))[:, None] - 1


def chebyshev_points(count: int) -> np.ndarray:
    return np.polynomial.chebyshev.chebpts1(count)


def chebyshev_transform(count: int) -> np.ndarray:
    """The matrix from values at the Chebyshev points to Chebyshev coefficients."""
    return np.linalg.inv(np.polynomial.chebyshev.chebvander(chebyshev_points(count), count - 1))


def eliminate(gram: Array) -> tuple[Array, Array]:
    """The unit lower triangular E and the pivots D with EGEᵀ = D, over the two leading axes."""
    size = len(gram)
    identity = jnp.eye(size).reshape(size, size, *[1] * (gram.ndim - 2))
    rows = list(jnp.concatenate([gram, jnp.broadcast_to(identity, gram.shape)], 1))
    pivots = []
    for k in range(size):
        # A pivot below rounding is noise, but still a step towards a better basis.
        pivots.append(jnp.maximum(rows[k][k], 1e-15 * jnp.abs(gram[k, k])))
        rows[k + 1 :] = [row - ratio(row[k], pivots[k])[None] * rows[k] for row in rows[k + 1 :]]
    return jnp.stack(rows)[:, size:], jnp.stack(pivots)


def build(design: Design, level: Array, y: Array, kernel: Kernel, degree: int, points: int) -> Tree:
    """With so many `points` to a node. `level` gives each row's index in the design's levels."""
    levels, count, weights = design.levels, design.level_count, design.weights
    leaves = max(2, 1 << (-(-len(levels) // points) - 1).bit_length())
    levels = jnp.pad(levels, (0, leaves * points - len(levels)), constant_values=jnp.inf)

    def by_level(values: Array) -> Array:
        return jax.ops.segment_sum(values, level, len(levels), indices_are_sorted=True).reshape(-1, points)

    w, wy = by_level(weights), by_level(weights * y)
    within = by_level(weights * (y - ratio(wy, w).ravel()[level]) ** 2)
    squares = within + w * (ratio(wy, w) - ratio(wy.sum(1), w.sum(1))[:, None]) ** 2

    first, size = span(leaves, jnp.maximum(jnp.arange(2 * leaves), 1))
    tree = Tree(
        kernel=kernel,
        degree=degree,
        levels=levels,
        count=count,
        within=within,
        max_width=jnp.array(MAX_WIDTH),
        low=levels[jnp.minimum(first * points, count - 1)],
        high=levels[jnp.minimum((first + size) * points, count) - 1],
        heaviest=_upwards(jnp.maximum, w.max(1)),
        usable=jnp.arange(2 * leaves, dtype="int32"),
        sums=tuple(jnp.pad(column, ((leaves, 0), (0, 0))) for column in (w, wy, squares)),
    )
    # Blocks run from the bottom row upwards. The top block holds several rows, so it runs once for each.
    block = min(_BLOCK if on_cpu() else leaves, max(2, leaves // 4))
    starts = np.r_[np.arange(leaves - block, 0, -block), np.zeros(block.bit_length() - 1, int)]

    def children(sums: tuple, start: Array) -> list[Array]:
        return [jax.lax.dynamic_slice_in_dim(column, 2 * start, 2 * block) for column in sums]

    # Carrying the next block's children keeps XLA from copying the whole heap at every step.
    def merge_block(state: tuple, step: tuple) -> tuple[tuple, None]:
        (sums, below), (start, following) = state, step
        merged = _merge(tree, start + jnp.arange(block), *below)
        sums = jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, start, 0), sums, merged)
        return (sums, children(sums, following)), None

    first_state = tree.sums, children(tree.sums, starts[0])
    (sums, _), _ = jax.lax.scan(merge_block, first_state, (starts, np.roll(starts, -1)))
    determined = _is_determined(sums[0][:leaves], degree)
    usable = _upwards(lambda left, _: jnp.where(determined, tree.usable[:leaves], left), tree.usable[leaves:])
    return replace(tree, sums=sums, usable=usable)


def span(leaves: int, nodes: Array) -> tuple[Array, Array]:
    """The first leaf below each node, counted from 0, and the number of them."""
    height = jax.lax.clz(nodes) - jax.lax.clz(jnp.asarray(leaves, nodes.dtype))
    return (nodes << height) - leaves, jnp.ones_like(nodes) << height


def _upwards(combine: Callable[[Array, Array], Array], leaves: Array) -> Array:
    """The heap with these leaves in which the nodes are combine(left children, right children)."""

    def raise_one_row(_: Array, heap: Array) -> Array:
        return jnp.concatenate([combine(heap[::2], heap[1::2]), leaves])

    return jax.lax.fori_loop(0, len(leaves).bit_length(), raise_one_row, jnp.tile(leaves, 2))


def _merge(tree: Tree, parents: Array, w: Array, wy: Array, squares: Array) -> tuple[Array, ...]:
    """The parents' proxies, from the sums of their children."""
    children = (2 * parents[:, None] + jnp.arange(2)[None]).ravel()
    own = ratio(wy.sum(1), w.sum(1))[:, None]
    shift = own - jnp.repeat(ratio(*(a.reshape(len(parents), -1).sum(1) for a in (wy, w))), 2)[:, None]
    squares = squares + shift * (2 * (wy - own * w) + shift * w)

    u = tree.to_unit(children // 2, *tree.positions(children)).reshape(len(parents), -1).T
    polynomials = _products(jnp, u, tree.points)
    to_proxies = np.linalg.inv(_products(np, chebyshev_points(tree.points), tree.points)).T

    def transfer(column: Array) -> Array:
        column = column.reshape(len(parents), -1).T
        # Written out, a sum vectorises several times better than XLA's own reduction.
        moments = sum(polynomials[:, i] * column[i, None] for i in range(len(u)))
        return jnp.einsum("kg,kp->gp", moments, to_proxies)

    return transfer(w), transfer(wy), transfer(squares)


def _products(xp: ModuleType, u: Any, count: int) -> Any:
    """A basis along a new first axis: for degree k, the product of T₁, T₂, T₄, … by the bits of k.

    It is nearly as well conditioned as Chebyshev's own, and needs no long recurrence.
    """
    basis = [xp.ones_like(u)]
    while len(basis) < count:
        basis, u = basis + [lower * u for lower in basis], 2 * u * u - 1
    return xp.stack(basis[:count])


def _is_determined(weights: Array, degree: int) -> Array:
    """Whether each node's own data determine a polynomial of that degree all over its interval.

    Errors are small beside the polynomial's largest value on the interval. They are not small beside
    its values on the data if those huddle in a corner, as they do next to one far x.
    """
    basis = np.polynomial.chebyshev.chebvander(chebyshev_points(weights.shape[1]), degree).T
    _, pivots = eliminate(jnp.einsum("ijp,np->ijn", basis[:, None] * basis[None], weights))
    return jnp.min(pivots, 0) >= _MIN_PIVOT * pivots[0]
