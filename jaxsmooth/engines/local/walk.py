"""Local polynomial fits from a tree of proxies, in O(log n) time for each target.

Targets go in tiles that share their nodes. Arrays of targets have shape (T, G): G tiles side by side.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxsmooth.dense import kernels
from jaxsmooth.dense.kernels import Kernel, Window
from jaxsmooth.engines.local.exact import Widths
from jaxsmooth.engines.local.proxies import Tree, eliminate, span
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.loops import block_length
from jaxsmooth.support.numerics import ratio
from jaxsmooth.support.programs import in_haste
from jaxsmooth.trees import select

_MIN_PIVOT = 1e-4
_MAX_PASSES = 4
_LOG_ACCURACY = 19.0
_STRIDE = 4  # nodes that an accelerator adds before it asks whether any are left


class LocalFit(NamedTuple):
    value: Array
    gain: Array  # the leverage of a unit weight at the target; or for a variance, Σ lᵢ²yᵢ/wᵢ
    size: Array  # the number of coefficients that the window supports


class _Pass(NamedTuple):
    """One walk over the tree, and what it shows the next one should do."""

    mix: Array  # (p + 1, p + 1, T, G): combines the window's basis into a more nearly orthogonal one
    depth: Array  # the Gaussian is followed down to exp(−depth)
    repeat: Array
    number: Array
    value: Array
    gain: Array

    def is_open(self) -> Array:
        return self.repeat & (self.number < _MAX_PASSES)


class _Progress(NamedTuple):
    """How far a walk has come."""

    leaf: Array  # the first that is still to be added
    node: Array  # that serves from there
    sums: Any  # a list of arrays, or on an accelerator one stack of them

    def stacked(self) -> "_Progress":
        return self._replace(sums=jnp.stack(self.sums))


class _Route(NamedTuple):
    """The leaves that each tile needs, and the largest node that can serve from a given leaf on."""

    first: Array
    last: Array
    node: Callable[[Array], Array]


def points_needed(kernel: Kernel, degree: int, variance: bool) -> int:
    """The proxies in a node: enough for the kernel, or its square, times a polynomial's square."""
    if kernel.compact:
        return max(8, (1 + variance) * kernel.power * kernel.exponent + 2 * degree + 1)
    return max(16, 14 + 2 * degree) + 4 * variance


def fit(
    tree: Tree,
    bandwidth: Array,
    base: Array,
    offset: ArrayLike = 0.0,
    *,
    active: Array,
    skip: ArrayLike = False,
    index: Array | None = None,
    deriv: int = 0,
    variance: bool = False,
) -> LocalFit:
    """The fits at base + offset in the `active` tiles, without the target's own level where `skip`."""
    kernel, degree = tree.kernel, tree.degree
    index = jnp.searchsorted(tree.levels, base + offset) if index is None else index
    window = kernels.window(kernel, degree, bandwidth, tree.levels, tree.count, base, offset, skip, index)
    used = jnp.arange(degree + 1)[:, None, None] < window.size[None]
    at_target = jnp.stack(window.basis_at_target(deriv))
    usual_depth = _LOG_ACCURACY + jnp.log(jnp.minimum(tree.count, 1000.0)) + 4 * degree

    def walker(last: _Pass) -> _Walk:
        if kernel.compact:
            route = _compact_route(tree, window, index)
        else:
            route = _gaussian_route(tree, stop_gradient(window), last.depth, usual_depth, skip)
        route = route._replace(last=jnp.where(active, route.last, -1))
        return _Walk(tree, window, last.mix, route, skip, variance)

    def solve(last: _Pass, gram: Array, right: Array, squared: Array) -> _Pass:
        lower, pivots = eliminate(gram)
        mix = jnp.sum(lower[:, :, None] * last.mix[None], 1)
        orthogonal = jnp.sum(mix * at_target[None], 1)
        scaled = jnp.where(used, ratio(orthogonal, pivots), 0)
        row = jnp.sum(lower * scaled[:, None], 0)  # l(t), as a combination of the columns just summed
        if variance:
            gain = jnp.sum(row[:, None] * squared * row[None], (0, 1))
        else:
            gain = jnp.sum(scaled * orthogonal, 0) * window.weight_at_target()

        diagonal = jnp.stack([gram[k, k] for k in range(degree + 1)])
        repeat = jnp.any(used & (pivots < _MIN_PIVOT * diagonal), 0)
        depth = last.depth
        if not kernel.compact:
            depth = jnp.maximum(depth, _depth_needed(tree, window, jnp.where(used, pivots, jnp.inf)))
            repeat |= depth > last.depth + 1
        mix, depth = stop_gradient((mix, depth))
        value = jnp.sum(row * right, 0)
        return _Pass(mix, depth, jnp.any(repeat & active[None]), last.number + 1, value, gain)

    zero = jnp.zeros(base.shape)
    identity = jnp.eye(degree + 1)[:, :, None, None] + zero[None, None]
    first = _Pass(identity, zero + usual_depth, jnp.array(True), jnp.array(0), zero, zero)
    final = (_in_passes if on_cpu() else _in_strides)(walker, solve, first)
    return LocalFit(final.value, final.gain, window.size)


def at_points(tree: Tree, widths: Widths, x: Array, count: Array, deriv: int, variance: bool) -> tuple:
    """The value and the gain at the first `count` points, and NaN where a window has too few data."""
    block = max(1, min(256 if on_cpu() else block_length(32), len(x)))
    blocks = jnp.pad(x, (0, -len(x) % block + block * (len(x) == 0))).reshape(-1, 1, block)

    def one_block(step: Array, results: tuple) -> tuple:
        active, points = step * block + jnp.arange(block) < count, blocks[step]
        *found, size = fit(tree, widths(points), points, active=active, deriv=deriv, variance=variance)
        return tuple(
            whole.at[step].set(jnp.where(size > deriv, own, jnp.nan))
            for whole, own in zip(results, found, strict=True)
        )

    steps = -(-count // block) if len(blocks) > 1 else 1
    results = jax.lax.fori_loop(0, steps, one_block, (jnp.zeros_like(blocks),) * 2)
    return tuple(whole.ravel()[: len(x)] for whole in results)


def at_some(tree: Tree, widths: Widths, x: Array, wanted: Array) -> tuple:
    """The same where `wanted`, at no cost for the other points."""
    slot = jnp.cumsum(wanted) - 1
    points = x.at[jnp.where(wanted, slot, len(x))].set(x, mode="drop")
    return tuple(own[slot] for own in at_points(tree, widths, points, slot[-1] + 1, 0, False))


def _in_passes(walker: Callable[[_Pass], "_Walk"], solve: Callable[..., _Pass], first: _Pass) -> _Pass:
    def one_pass(last: _Pass) -> _Pass:
        walk = walker(last)
        return solve(last, *walk.totals(jax.lax.while_loop(walk.goes_on, walk.add_node, walk.start())))

    return jax.lax.while_loop(_Pass.is_open, one_pass, first)


def _in_strides(walker: Callable[[_Pass], "_Walk"], solve: Callable[..., _Pass], first: _Pass) -> _Pass:
    """The same in one loop of long steps, since the host waits for an accelerator at each."""

    def stride(state: tuple) -> tuple:
        last, is_new, progress = state
        walk = walker(last)
        progress = select(is_new, walk.start().stacked(), progress)
        progress = walk.add_nodes(progress)
        over = ~walk.goes_on(progress)
        return select(over, solve(last, *walk.totals(progress)), last), over, progress

    blank = jax.tree.map(jnp.zeros_like, walker(first).start().stacked())
    return jax.lax.while_loop(lambda state: state[0].is_open(), stride, (first, jnp.array(True), blank))[0]


def _depth_needed(tree: Tree, window: Window, pivots: Array) -> Array:
    """The depth beyond which all the weight there is could not move a pivot."""
    orders = jnp.arange(len(pivots))[:, None, None]
    scale = jnp.log(jnp.minimum(3 * window.bandwidth * window.scale, 1))
    needed = jnp.log(tree.sums[0][1].sum()) + jnp.max(2 * orders * scale - jnp.log(pivots), 0)
    return jnp.minimum(_LOG_ACCURACY + needed, 700)


def _compact_route(tree: Tree, window: Window, index: Array) -> _Route:
    """The kernel is one polynomial over a node that spans no target and no window's edge."""
    target = window.base + window.offset
    below, above = jnp.searchsorted(tree.levels, jnp.stack([target - window.edge, target + window.edge]))
    # A target or an edge can fall on a level, so the break may lie on either side of it.
    breaks = [*below, *index, *above]

    def node(leaf: Array) -> Array:
        start = leaf * tree.points
        limit = reduce(jnp.minimum, [jnp.where(b >= start, b, len(tree.levels)) for b in breaks])
        room = jnp.maximum(limit // tree.points - leaf, 1)
        height = 31 - jax.lax.clz(jnp.minimum(room, (tree.leaves + leaf) & -(tree.leaves + leaf)))
        return tree.usable[(tree.leaves + leaf) >> height]

    return _Route(below.min(0) // tree.points, jnp.minimum(above.max(0), tree.count - 1) // tree.points, node)


def _gaussian_route(tree: Tree, window: Window, depth: Array, usual_depth: Array, skip: ArrayLike) -> _Route:
    """A node serves if it is narrow for every target that reaches it, and holds none that is left out."""
    h = jnp.minimum(window.bandwidth, 1e150)
    distance = jnp.abs(window.gap(window.nearest[-1]))
    target = window.base + window.offset
    reach = jnp.hypot(distance, h * jnp.sqrt(2 * depth))
    reach += kernels.edge_tolerance(target, reach)
    left, right = target - reach, target + reach
    # The kernel is steeper where the points that matter are farther away.
    steepness = jnp.hypot(distance / h, jnp.sqrt(2 * (depth - usual_depth))) / 2.5
    width = tree.max_width * h / jnp.maximum(steepness, 1)
    own = jnp.where(skip, target, jnp.nan)[:1]

    def node(leaf: Array) -> Array:
        ancestors = (tree.leaves + leaf)[None] >> jnp.arange(1, tree.height + 1, dtype=leaf.dtype)[:, None]
        low, high = tree.low[ancestors], tree.high[ancestors]
        usable = (tree.usable[ancestors] == ancestors) & ~((low <= own) & (own <= high))
        serves = [
            (high < left[t, None]) | (low > right[t, None]) | (usable & (high - low <= width[t, None]))
            for t in range(len(target))
        ]
        serving = jnp.where(reduce(jnp.logical_and, serves), ancestors, (tree.leaves + leaf)[None])
        return reduce(jnp.minimum, serving)

    first, last = tree.leaf_of(jnp.stack([left.min(0), right.max(0)]))
    return _Route(first, last, node)


class _Walk(NamedTuple):
    """Σ wKφφᵀ, Σ wKφy and, for a variance, Σ wyK²φφᵀ, over the nodes of the route from left to right."""

    tree: Tree
    window: Window
    mix: Array
    route: _Route
    skip: ArrayLike
    variance: bool

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        return [(i, j) for i in range(len(self.mix)) for j in range(i + 1)]

    def _at(self, leaf: Array, sums: Any) -> _Progress:
        return _Progress(leaf, self.route.node(jnp.minimum(leaf, self.tree.leaves - 1)), sums)

    def start(self) -> _Progress:
        count = len(self._pairs) * (1 + self.variance) + len(self.mix)
        return self._at(self.route.first, [jnp.zeros(self.window.base.shape)] * count)

    def goes_on(self, progress: _Progress) -> Array:
        return jnp.any(progress.leaf <= self.route.last)

    def _points(self, leaf: Array, node: Array) -> tuple[Callable, tuple]:
        """A node's points, and the function that gives the terms of one of them."""
        tree, size, pairs = self.tree, len(self.mix), self._pairs
        origin, x = tree.positions(node)
        seen, x, wanted = self.window.seen_from(origin[None]), x.T[:, None], leaf <= self.route.last
        w, wy = (jnp.where(wanted[:, None], column[node], 0).T[:, None] for column in tree.sums[:2])
        left_out = jnp.where(self.skip, 0, jnp.nan)
        kernel = jax.vmap(lambda x: jnp.where(seen.gap(x) == left_out, 0, seen.weight(x)))(x)
        mixes = [list(self.mix[i, :i]) for i in range(size)]

        def terms(x: Array, w: Array, wy: Array, k: Array) -> list[Array]:
            newton = seen.basis(x)
            basis = [sum(map(jnp.multiply, mixes[i], newton), newton[i]) for i in range(size)]
            found = [k * w * basis[i] * basis[j] for i, j in pairs] + [k * wy * column for column in basis]
            return found + [k * k * wy * basis[i] * basis[j] for i, j in pairs if self.variance]

        return terms, (x, w, wy, kernel)

    def _past(self, node: Array, sums: Any) -> _Progress:
        return self._at(jnp.add(*span(self.tree.leaves, node)), sums)

    def add_node(self, progress: _Progress) -> _Progress:
        terms, points = self._points(progress.leaf, progress.node)

        def add_point(sums: list[Array], point: tuple) -> tuple[list[Array], None]:
            return [total + term for total, term in zip(sums, terms(*point), strict=True)], None

        # Unrolled, the sums vectorise three times better. High degrees would compile too slowly.
        sums, _ = jax.lax.scan(add_point, progress.sums, points, unroll=len(self.mix) <= 2 and not in_haste())
        return self._past(progress.node, sums)

    def add_nodes(self, progress: _Progress) -> _Progress:
        """A stride of nodes, with all their points side by side."""

        def sums_of(leaf: Array, node: Array) -> list[Array]:
            terms, points = self._points(leaf, node)
            return [term.sum(0) for term in jax.vmap(terms)(*points)]

        def step(progress: _Progress, _: None) -> tuple[_Progress, tuple]:
            return self._past(progress.node, None), (progress.leaf, progress.node)

        after, places = jax.lax.scan(step, progress._replace(sums=None), length=_STRIDE, unroll=True)
        return after._replace(sums=progress.sums + jnp.stack(jax.vmap(sums_of)(*places)).sum(1))

    def totals(self, progress: _Progress) -> tuple[Array, Array, Array]:
        sums, size, pairs = progress.sums, len(self.mix), self._pairs

        def symmetric(entries: list[Array]) -> Array:
            index = [[pairs.index((max(i, j), min(i, j))) for j in range(size)] for i in range(size)]
            return jnp.stack([jnp.stack([entries[k] for k in row]) for row in index])

        gram, right = symmetric(sums), jnp.stack(sums[len(pairs) : len(pairs) + size])
        return gram, right, symmetric(sums[len(pairs) + size :]) if self.variance else gram
