"""A local polynomial fit at all of its own data.

A Gaussian fit is smooth across a node that is narrow beside the bandwidth. There it is evaluated at
the proxies alone, checked by its last Chebyshev coefficients, and interpolated. Sums over such a
node are sums over its proxies, so a score costs nothing in n. A node that fails the check is split.
Leaves are fitted point by point, each without its own level: at an isolated x, 1 − Lᵢᵢ rounds to 0.
A compact kernel's fit has kinks, so it takes running sums, and leaves where those lose digits.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.local import running_sums, walk
from jaxsmooth.engines.local.proxies import MAX_WIDTH, Tree, chebyshev_transform, span
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.loops import only_if
from jaxsmooth.support.numerics import ratio
from jaxsmooth.support.programs import in_haste

T = TypeVar("T")
_TOLERANCE = 2e-9  # of the last two coefficients, which overstate the error some twenty times
_LEAVES_AT_A_TIME = 128
_TOP = 4096
_FEW_LEVELS = 8191  # slots, which hold up to 4,096 rows


class Leaves(NamedTuple):
    """The fit at each level of some leaves."""

    number: Array  # (G,), counted from 0, and out of range for an unused slot
    residual: Array  # (G, P): the level's mean y less the fit
    slack: Array  # (G, P): 1 less the level's total leverage
    in_turn: bool = False  # whether slot i holds leaf i or is unused, which spares a search for its sums


class NodeFits(NamedTuple):
    """The fit at the proxies of some nodes, across which it is smooth."""

    nodes: Array  # (G,)
    value: Array  # (G, P)
    gain: Array  # (G, P): the leverage of a unit weight


Visit = Callable[[T, Leaves], T]
AddNodes = Callable[[T, NodeFits, Array], tuple[T, Array]]


@jax.jit  # here and below, so that a search traces it just once
def by_level(tree: Tree, bandwidth: Array) -> tuple[Array, Array]:
    """The residual and the slack of every level."""
    return _sweep(tree, bandwidth, _store, (jnp.zeros_like(tree.within),) * 2)


@jax.jit
def rss_and_df(tree: Tree, bandwidth: Array) -> Array:
    def add_leaves(totals: Array, leaves: Leaves) -> Array:
        w, within = _leaf_sums(tree, leaves)
        df = jnp.sum(jnp.where(w > 0, 1 - leaves.slack, 0))
        return totals + jnp.stack([jnp.sum(within + w * leaves.residual**2), df])

    def add_nodes(totals: Array, fits: NodeFits, wanted: Array) -> tuple[Array, Array]:
        squares, added = _squared_residuals(tree, fits, wanted)
        terms = squares, tree.sums[0][fits.nodes] * fits.gain
        return totals + jnp.stack([jnp.sum(term, where=added[:, None]) for term in terms]), added

    return _sweep(tree, bandwidth, add_leaves, jnp.zeros(2), add_nodes)


@jax.jit
def cv(tree: Tree, bandwidth: Array, weight: Array) -> tuple[Array, tuple]:
    """The leave-one-out sum of squares, if every row has this `weight`. If it is 0, `by_level` instead.

    One sweep serves both cases, because a second would double the time to compile.
    """

    def add_leaves(state: tuple, leaves: Leaves) -> tuple:
        w, within = _leaf_sums(tree, leaves)
        slack = jnp.where(w > 0, leaves.slack + (1 - leaves.slack) * ratio(w - weight, w), 1)
        within = jnp.where(w > weight, within, 0)
        squares = ratio(ratio(within, slack), slack) + w * ratio(leaves.residual, slack) ** 2
        return state[0] + jnp.sum(jnp.where(slack > 0, squares, jnp.inf)), _store(state[1], leaves)

    def add_nodes(state: tuple, fits: NodeFits, wanted: Array) -> tuple[tuple, Array]:
        squares, added = _squared_residuals(tree, fits, wanted & (weight > 0))
        slack = jnp.where(added[:, None], 1 - weight * fits.gain, 1)
        return (state[0] + jnp.sum(squares / slack**2, where=added[:, None]), state[1]), added

    start = jnp.zeros(()), (jnp.zeros_like(tree.within),) * 2
    return _sweep(tree, bandwidth, add_leaves, start, add_nodes)


def _store(arrays: tuple, leaves: Leaves) -> tuple:
    return tuple(a.at[leaves.number].set(b, mode="drop") for a, b in zip(arrays, leaves[1:3], strict=True))


def _leaf_sums(tree: Tree, leaves: Leaves) -> tuple[Array, Array]:
    if leaves.in_turn:
        used = leaves.number[:, None] < tree.leaves
        return jnp.where(used, tree.sums[0][tree.leaves :], 0), jnp.where(used, tree.within, 0)
    w = tree.sums[0].at[tree.leaves + leaves.number].get(mode="fill", fill_value=0)
    return w, tree.within.at[leaves.number].get(mode="fill", fill_value=0)


def _squared_residuals(tree: Tree, fits: NodeFits, wanted: Array) -> tuple[Array, Array]:
    """The proxies of w(y − ŷ)², and which of the `wanted` nodes keep enough digits."""
    w, wy, squares = (column[fits.nodes] for column in tree.sums)
    centre = ratio(wy.sum(1), w.sum(1))[:, None]
    value = fits.value - centre
    residual = squares - value * (2 * (wy - centre * w) - value * w)
    return residual, wanted & (residual.sum(1) >= 1e-3 * squares.sum(1))


def _sweep(tree: Tree, bandwidth: Array, visit: Visit[T], result: T, add_nodes: AddNodes | None = None) -> T:
    """Fold `visit` over the leaves, except those of the nodes that `add_nodes` says it has added."""
    tiles = 64 if tree.kernel.compact else 16 if tree.leaves < _TOP else 32
    tiles = tiles if on_cpu() else max(min(tree.leaves, 256), tree.leaves // 16)  # which bounds the batches
    # A kink or a step takes hundreds of scores, which do need the running sums.
    smooth_scores = not tree.kernel.compact or tree.kernel.exponent > 1
    if in_haste() and smooth_scores and tree.leaves * tree.points <= _FEW_LEVELS:
        return _visit_all(tree, bandwidth, visit, result)

    def one_batch(state: tuple) -> tuple:
        head, tail, queue, result = state
        slots = head + jnp.arange(tiles)
        head, active = jnp.minimum(head + tiles, tail), slots < tail
        nodes = jnp.where(active, queue[slots], tree.leaves)
        is_leaf = nodes >= tree.leaves
        tried = active & (is_leaf | _is_narrow(tree, nodes, bandwidth))
        fits, has_left_out = _fit_nodes(tree, bandwidth, nodes, tried)

        result = visit(result, _put_back(tree, fits, has_left_out, active & is_leaf))
        if tree.kernel.compact:
            return head, tail, queue, result

        smooth = tried & ~is_leaf & _is_smooth(tree, fits)
        result, added = (result, smooth & False) if add_nodes is None else add_nodes(result, fits, smooth)
        result = _interpolate(tree, fits, smooth & ~added, visit, result)
        children = (2 * nodes[:, None] + jnp.arange(2, dtype=nodes.dtype)[None]).ravel()
        split = jnp.repeat(active & ~is_leaf & ~smooth, 2) & _holds_data(tree, children)
        return head, *_push(tail, queue, children, split), result

    if tree.kernel.compact:
        residual, slack, trusted = running_sums.fit(tree, bandwidth)
        number, done = jnp.arange(tree.leaves, dtype="int32"), trusted.all(1)
        result = visit(result, Leaves(jnp.where(done, number, tree.leaves), residual, slack, True))
        nodes, first = tree.leaves + number, ~done
    else:
        # Testing only the top of a large tree keeps the cost apart from n. The sweep splits the rest.
        nodes = jnp.arange(min(_TOP, 2 * tree.leaves), dtype="int32")
        narrow = _is_narrow(tree, nodes, bandwidth) & (nodes > 0)
        first = (narrow | (2 * nodes >= len(nodes))) & ~narrow[nodes // 2] & _holds_data(tree, nodes)
    empty = jnp.array(0)
    state = empty, *_push(empty, jnp.zeros(2 * tree.leaves, "int32"), nodes, first), result
    return jax.lax.while_loop(lambda state: state[0] < state[1], one_batch, state)[-1]


def _visit_all(tree: Tree, bandwidth: Array, visit: Visit[T], result: T) -> T:
    """Every leaf point by point, which takes half the code."""
    nodes = tree.leaves + jnp.arange(tree.leaves, dtype="int32")
    active = _holds_data(tree, nodes)
    return visit(result, _put_back(tree, *_fit_nodes(tree, bandwidth, nodes, active), active))


def _put_back(tree: Tree, fits: NodeFits, has_left_out: Array, wanted: Array) -> Leaves:
    """The fits of the `wanted` leaves, from those without each level."""
    w, wy = tree.sums[0][fits.nodes], tree.sums[1][fits.nodes]
    slack = jnp.where(has_left_out, 1 / (1 + jnp.abs(w) * fits.gain), 0)
    number = jnp.where(wanted, fits.nodes - tree.leaves, tree.leaves)
    return Leaves(number, slack * (ratio(wy, w) - fits.value), slack)


def _push(tail: Array, queue: Array, nodes: Array, wanted: Array) -> tuple[Array, Array]:
    slots = tail + jnp.cumsum(wanted)
    return slots[-1], queue.at[jnp.where(wanted, slots - 1, len(queue))].set(nodes, mode="drop")


def _fit_nodes(tree: Tree, bandwidth: Array, nodes: Array, active: Array) -> tuple[NodeFits, Array]:
    """The fit at each node's points, and whether it has full degree. A leaf's points leave themselves out."""
    is_leaf, (base, offset) = nodes[None] >= tree.leaves, tree.positions(nodes)
    base, offset = jnp.where(is_leaf, offset.T, base[None]), jnp.where(is_leaf, 0, offset.T)
    # This is a leaf's own level. In a narrow node any level is near enough to centre the basis.
    first, count = span(tree.leaves, nodes)
    index = first[None] * tree.points + count[None] * jnp.arange(tree.points, dtype="int32")[:, None]
    index = jnp.minimum(index, tree.count.astype("int32") - 1)
    fit = walk.fit(tree, bandwidth, base, offset, active=active, skip=is_leaf, index=index)
    return NodeFits(nodes, fit.value.T, fit.gain.T), tree.degree < fit.size.T


def _is_narrow(tree: Tree, nodes: Array, bandwidth: Array) -> Array:
    return tree.high[nodes] - tree.low[nodes] <= tree.max_width * bandwidth


def _holds_data(tree: Tree, nodes: Array) -> Array:
    return span(tree.leaves, nodes)[0] * tree.points < tree.count


def _is_smooth(tree: Tree, fits: NodeFits) -> Array:
    last_two = chebyshev_transform(tree.points)[-2:].T
    value_error, gain_error = (jnp.abs(a @ last_two).sum(1) for a in (fits.value, fits.gain))
    w, _, squares = (column[fits.nodes].sum(1) for column in tree.sums)
    scale = jnp.abs(fits.value).min(1) + jnp.sqrt(jnp.abs(ratio(squares, w)))
    # A level with nearly all the leverage needs its left-out fit, which only a leaf gives.
    modest = tree.heaviest[fits.nodes] * fits.gain.max(1) < 0.5
    tolerance = _TOLERANCE * (tree.max_width / MAX_WIDTH) ** 14
    return (value_error <= tolerance * scale) & (gain_error <= tolerance * fits.gain.min(1)) & modest


def _interpolate(tree: Tree, fits: NodeFits, wanted: Array, visit: Visit[T], result: T) -> T:
    """Visit every leaf below the `wanted` nodes."""
    first, count = span(tree.leaves, fits.nodes)
    ends = jnp.cumsum(jnp.where(wanted, count, 0))
    expansions = [a @ chebyshev_transform(tree.points).T for a in (fits.value, fits.gain)]
    block, method = (
        (min(_LEAVES_AT_A_TIME, tree.leaves), "compare_all") if on_cpu() else (tree.leaves, "scan_unrolled")
    )

    def one_block(step: Array | int, result: T) -> T:
        slots = step * block + jnp.arange(block)
        owner = jnp.minimum(jnp.searchsorted(ends, slots, "right", method=method), len(ends) - 1)
        index = jnp.where(slots < ends[-1], first[owner] + count[owner] + slots - ends[owner], tree.leaves)
        nodes = tree.leaves + jnp.minimum(index, tree.leaves - 1)
        u = jnp.clip(tree.to_unit(fits.nodes[owner], *tree.positions(nodes)), -1, 1)
        value, gain = (_clenshaw(series[owner], u) for series in expansions)
        w, wy = tree.sums[0][nodes], tree.sums[1][nodes]
        return visit(result, Leaves(index, ratio(wy, w) - value, 1 - w * gain))

    if block == tree.leaves:
        return only_if(ends[-1] > 0, lambda: one_block(0, result), result)
    return jax.lax.fori_loop(0, -(-ends[-1] // block), one_block, result)


def _clenshaw(series: Array, u: Array) -> Array:
    """Each row's Chebyshev series at the same row of u."""
    this = after = jnp.zeros_like(u)
    for k in range(series.shape[1] - 1, 0, -1):
        this, after = series[:, k, None] + 2 * u * this - after, this
    return series[:, :1] + u * this - after
