"""A local polynomial fit at all of its own data.

A Gaussian fit is smooth across a node that is narrow beside the bandwidth. There it is evaluated at
the proxies alone, checked by its last Chebyshev coefficients, and interpolated. Sums over such a
node are sums over its proxies, so a score costs nothing in n. A node that fails the check is split.
Leaves are fitted point by point, each without its own level: at an isolated x, 1 − Lᵢᵢ rounds to 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines import local_sums
from jaxsmooth.engines.proxies import Tree, chebyshev_transform, mean, span
from jaxsmooth.kernels import Kernel

T = TypeVar("T")
_TOLERANCE = 2e-9  # of the last two coefficients, which overstate the error some twenty times
_LEAVES_AT_A_TIME = 128
_TOP = 4096
TILES = 16


class Leaves(NamedTuple):
    """The fit at each level of some leaves."""

    number: Array  # (G,), counted from 0, and out of range for an unused slot
    residual: Array  # (G, P): the level's mean y less the fit
    slack: Array  # (G, P): 1 less the level's total leverage


class Pieces(NamedTuple):
    """The fit at the proxies of some nodes, across which it is smooth."""

    nodes: Array  # (G,)
    value: Array  # (G, P)
    gain: Array  # (G, P): the leverage of a unit weight


def by_level(tree: Tree, kernel: Kernel, degree: int, bandwidth: Array) -> tuple[Array, Array]:
    """The residual and the slack of every level."""

    def store(arrays: tuple, leaves: Leaves) -> tuple:
        return tuple(a.at[leaves.number].set(b, mode="drop") for a, b in zip(arrays, leaves[1:], strict=True))

    residual, slack = _sweep(tree, kernel, degree, bandwidth, store, (jnp.zeros_like(tree.within),) * 2)
    return residual.ravel(), slack.ravel()


def rss_and_df(tree: Tree, kernel: Kernel, degree: int, bandwidth: Array) -> Array:
    def add_leaves(totals: Array, leaves: Leaves) -> Array:
        w, within = _leaf_sums(tree, leaves)
        df = jnp.sum(jnp.where(w > 0, 1 - leaves.slack, 0))
        return totals + jnp.stack([jnp.sum(within + w * leaves.residual**2), df])

    def sum_pieces(pieces: Pieces) -> tuple[Array, Array]:
        squares, safe = _squared_residuals(tree, pieces)
        return jnp.stack([squares.sum(1), jnp.sum(tree.sums[0][pieces.nodes] * pieces.gain, 1)], 1), safe

    return _sweep(tree, kernel, degree, bandwidth, add_leaves, jnp.zeros(2), sum_pieces)


def cv(tree: Tree, kernel: Kernel, degree: int, bandwidth: Array, weight: Array) -> Array:
    """The leave-one-out sum of squares, where every row has the same `weight`."""

    def add_leaves(total: Array, leaves: Leaves) -> Array:
        w, within = _leaf_sums(tree, leaves)
        slack = jnp.where(w > 0, leaves.slack + (1 - leaves.slack) * mean(w, w - weight), 1)
        within = jnp.where(w > weight, within, 0)
        squares = mean(slack, mean(slack, within)) + w * mean(slack, leaves.residual) ** 2
        return total + jnp.sum(jnp.where(slack > 0, squares, jnp.inf))

    def sum_pieces(pieces: Pieces) -> tuple[Array, Array]:
        squares, safe = _squared_residuals(tree, pieces)
        return jnp.sum(squares / (1 - weight * pieces.gain) ** 2, 1), safe

    return _sweep(tree, kernel, degree, bandwidth, add_leaves, jnp.zeros(()), sum_pieces)


def _leaf_sums(tree: Tree, leaves: Leaves) -> tuple[Array, Array]:
    w = tree.sums[0].at[tree.leaves + leaves.number].get(mode="fill", fill_value=0)
    return w, tree.within.at[leaves.number].get(mode="fill", fill_value=0)


def _squared_residuals(tree: Tree, pieces: Pieces) -> tuple[Array, Array]:
    """The proxies of w(y − ŷ)², and whether they keep enough digits."""
    w, wy, squares = (column[pieces.nodes] for column in tree.sums)
    centre = mean(w.sum(1), wy.sum(1))[:, None]
    value = pieces.value - centre
    residual = squares - value * (2 * (wy - centre * w) - value * w)
    return residual, residual.sum(1) >= 1e-3 * squares.sum(1)


def _sweep(
    tree: Tree,
    kernel: Kernel,
    degree: int,
    bandwidth: Array,
    visit: Callable[[Any, Leaves], Any],
    start: Any,
    sum_pieces: Callable[[Pieces], tuple[Array, Array]] | None = None,
) -> Any:
    """Fold `visit` over the leaves, except those of the nodes that `sum_pieces` can add at once."""
    tiles = TILES if not kernel.compact else 4 * TILES

    def one_batch(state: tuple) -> tuple:
        queue, tail, head, result = state
        slots = head + jnp.arange(tiles)
        active = slots < tail
        nodes = jnp.where(active, queue[slots], tree.leaves)
        is_leaf = nodes >= tree.leaves
        base, offset = tree.positions(nodes)
        base, offset = jnp.where(is_leaf[None], offset.T, base[None]), jnp.where(is_leaf[None], 0, offset.T)
        tried = active & (is_leaf | _is_narrow(tree, nodes, bandwidth))
        own = (nodes[None] - tree.leaves) * tree.points + jnp.arange(tree.points, dtype="int32")[:, None]
        fit = local_sums.fit(
            tree,
            kernel,
            degree,
            bandwidth,
            base,
            offset,
            active=tried,
            index=jnp.minimum(own, tree.count.astype("int32") - 1) if kernel.compact else None,
            skip=is_leaf[None],
        )
        value, gain = fit.value.T, fit.gain.T

        w, wy = tree.sums[0][nodes], tree.sums[1][nodes]
        slack = jnp.where(degree < fit.size.T, 1 / (1 + jnp.abs(w) * gain), 0)
        index = jnp.where(active & is_leaf, nodes - tree.leaves, tree.leaves)
        result = visit(result, Leaves(index, slack * (mean(w, wy) - value), slack))
        head = jnp.minimum(head + tiles, tail)
        if kernel.compact:
            return queue, tail, head, result

        pieces = Pieces(nodes, value, gain)
        smooth = tried & ~is_leaf & _is_smooth(tree, pieces)
        pending = smooth
        if sum_pieces is not None:
            sums, safe = sum_pieces(pieces)
            result += jnp.sum(jnp.where((smooth & safe).reshape(-1, *[1] * (sums.ndim - 1)), sums, 0), 0)
            pending &= ~safe
        result = _interpolate(tree, pieces, pending, visit, result)

        children = (2 * nodes[:, None] + jnp.arange(2, dtype=nodes.dtype)[None]).ravel()
        split = jnp.repeat(active & ~is_leaf & ~smooth, 2) & _holds_data(tree, children)
        slots = jnp.where(split, tail + jnp.cumsum(split) - 1, len(queue))
        return queue.at[slots].set(children, mode="drop"), tail + split.sum(), head, result

    state = *_first_nodes(tree, kernel, bandwidth), jnp.array(0), start
    return jax.lax.while_loop(lambda state: state[2] < state[1], one_batch, state)[-1]


def _first_nodes(tree: Tree, kernel: Kernel, bandwidth: Array) -> tuple[Array, Array]:
    """A queue with room for every node, and its length. It starts with nodes that cover the data."""
    nodes = jnp.arange(2 * tree.leaves, dtype="int32")
    if kernel.compact:
        return nodes + tree.leaves, -(-tree.count.astype(int) // tree.points)
    # Testing only the top of a large tree keeps the cost apart from n. The sweep splits the rest.
    top = nodes[:_TOP]
    narrow = _is_narrow(tree, top, bandwidth) & (top > 0)
    first = (narrow | (2 * top >= len(top))) & ~narrow[top // 2] & _holds_data(tree, jnp.maximum(top, 1))
    return nodes.at[jnp.where(first, jnp.cumsum(first) - 1, len(nodes))].set(top, mode="drop"), first.sum()


def _is_narrow(tree: Tree, nodes: Array, bandwidth: Array) -> Array:
    return tree.high[nodes] - tree.low[nodes] <= local_sums.MAX_WIDTH * bandwidth


def _holds_data(tree: Tree, nodes: Array) -> Array:
    return span(tree, nodes)[0] * tree.points < tree.count


def _is_smooth(tree: Tree, pieces: Pieces) -> Array:
    last_two = chebyshev_transform(tree.points)[-2:].T
    value_error, gain_error = (jnp.abs(a @ last_two).sum(1) for a in (pieces.value, pieces.gain))
    w, _, squares = (column[pieces.nodes].sum(1) for column in tree.sums)
    scale = jnp.abs(pieces.value).min(1) + jnp.sqrt(jnp.abs(mean(w, squares)))
    # A level with nearly all the leverage needs its left-out fit, which only a leaf gives.
    modest = tree.heaviest[pieces.nodes] * pieces.gain.max(1) < 0.5
    return (value_error <= _TOLERANCE * scale) & (gain_error <= _TOLERANCE * pieces.gain.min(1)) & modest


def _interpolate(tree: Tree, pieces: Pieces, wanted: Array, visit: Callable[[T, Leaves], T], result: T) -> T:
    """Visit every leaf below the `wanted` pieces."""
    first, count = span(tree, pieces.nodes)
    ends = jnp.cumsum(jnp.where(wanted, count, 0))
    expansions = [a @ chebyshev_transform(tree.points).T for a in (pieces.value, pieces.gain)]
    block = min(_LEAVES_AT_A_TIME, tree.leaves)

    def one_block(step: Array, result: T) -> T:
        slots = step * block + jnp.arange(block)
        piece = jnp.minimum(jnp.searchsorted(ends, slots, "right", method="compare_all"), len(ends) - 1)
        index = jnp.where(slots < ends[-1], first[piece] + count[piece] + slots - ends[piece], tree.leaves)
        nodes = tree.leaves + jnp.minimum(index, tree.leaves - 1)
        u = jnp.clip(tree.to_unit(pieces.nodes[piece], *tree.positions(nodes)), -1, 1)
        value, gain = (_clenshaw(series[piece], u) for series in expansions)
        w, wy = tree.sums[0][nodes], tree.sums[1][nodes]
        return visit(result, Leaves(index, mean(w, wy) - value, 1 - w * gain))

    return jax.lax.fori_loop(0, -(-ends[-1] // block), one_block, result)


def _clenshaw(series: Array, u: Array) -> Array:
    """Each row's Chebyshev series at the same row of u."""
    this = after = jnp.zeros_like(u)
    for k in range(series.shape[1] - 1, 0, -1):
        this, after = series[:, k, None] + 2 * u * this - after, this
    return series[:, :1] + u * this - after
