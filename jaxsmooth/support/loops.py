"""Loops over curves, values and rows, in pieces that bound the memory in use."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.support.devices import Split
from jaxsmooth.support.hardware import on_cpu, unroll
from jaxsmooth.trees import select, take

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def in_any_curve(condition: Array) -> Array:
    """One predicate for a whole `vmap`. On a mapped one, a `cond` in a derivative rule has no transpose."""
    return condition


@in_any_curve.def_vmap
def _across_curves(size: int, mapped: list[bool], conditions: Array) -> tuple[Array, bool]:
    return in_any_curve(jnp.any(conditions)), False


def only_if(condition: Array, function: Callable[[], T], otherwise: T) -> T:
    """function() where the condition holds. It is skipped unless some curve of a `vmap` needs it."""
    return jax.lax.cond(
        in_any_curve(condition), lambda: select(condition, function(), otherwise), lambda: otherwise
    )


def sparingly(condition: Array, update: Callable[..., T], state: T, *args: Any, block: int) -> T:
    """update(state, *args) if the condition holds, with no derivative.

    A `vmap` gathers the curves that need it and takes `block` of them at a time, so the others pay nothing.
    """
    leaves, structure = jax.tree.flatten(args)  # a rule's flags could not pass for a record's fields
    update_by = jax.jit(lambda state, *leaves: update(state, *jax.tree.unflatten(structure, leaves)))

    @jax.custom_batching.custom_vmap
    def call(condition: Array, state: T, args: tuple) -> T:
        return only_if(condition, lambda: update_by(state, *args), state)

    @call.def_vmap
    def gathered(size: int, mapped: list, condition: Array, state: T, args: tuple) -> tuple[T, Any]:
        def full(leaf: Array, own: bool) -> Array:
            return leaf if own else jnp.broadcast_to(leaf, (size, *leaf.shape))

        condition, given = jax.tree.map(full, [condition, state], mapped[:2])
        order, width = jnp.argsort(~condition), min(block, size)

        def one(i: Array) -> T:
            own = jax.tree.map(lambda leaf, own: leaf[i] if own else leaf, args, mapped[2])
            return select(condition[i], update_by(take(given, i), *own), take(given, i))

        def step(count: Array, state: T) -> T:
            curves = jax.lax.dynamic_slice_in_dim(order, count * width, width)
            return jax.tree.map(lambda leaf, new: leaf.at[curves].set(new), state, jax.vmap(one)(curves))

        state = jax.lax.fori_loop(0, -(-jnp.sum(condition) // width), step, given)
        return state, jax.tree.map(lambda _: True, state)

    return call(condition, state, tuple(leaves))


def block_length(entries: int) -> int:
    """How many items of this size to work on at once: a cache's worth on a CPU, far more elsewhere."""
    return max(1, (2**19 if on_cpu() else 2**25) // max(entries, 1))


def map_blocks(function: Callable[[Any], Any], items: Any, block: int) -> Any:
    """`vmap` over the leading axis, at most `block` items at a time.

    `lax.map(batch_size=)` compiles `function` a second time for the remainder. Equal blocks avoid
    that, and the last item is repeated to fill them if the count has no handy divisor.
    """
    count = len(jax.tree.leaves(items)[0])
    if count <= block:
        return jax.vmap(function)(items)
    fewest = -(-count // block)
    blocks = next((blocks for blocks in range(fewest, 2 * fewest) if count % blocks == 0), fewest)
    size = -(-count // blocks)

    def cut(leaf: Array) -> Array:
        padding = [(0, blocks * size - count)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, mode="edge").reshape(blocks, size, *leaf.shape[1:])

    results = jax.lax.map(jax.vmap(function), jax.tree.map(cut, items))
    return jax.tree.map(lambda leaf: leaf.reshape(blocks * size, *leaf.shape[2:])[:count], results)


def map_batch(function: Callable, ndim: int, *args: Any, block: int, split: Split | None = None) -> Any:
    """Apply a function of one curve over the `ndim` leading axes of every leaf.

    An axis of length 1 is shared by the curves, so work that depends on shared leaves alone, such
    as a factorisation, is done once. With a `split`, each device maps over its own part of the first axis.
    """
    if ndim == 0:
        return function(*args)
    leaves, structure = jax.tree.flatten(args)
    own = {i: leaf for i, leaf in enumerate(leaves) if len(leaf) != 1}
    if split is not None and own and all(len(leaf) % split.count == 0 for leaf in own.values()):

        def on_device(shared: dict[int, Array], own: dict[int, Array]) -> Any:
            local = [(shared | own)[i] for i in range(len(leaves))]
            return map_batch(function, ndim, *jax.tree.unflatten(structure, local), block=block)

        return split.map(on_device, {i: leaf for i, leaf in enumerate(leaves) if i not in own}, own)

    def one_curve(own: dict[int, Array]) -> Any:
        rows = [own[i] if i in own else leaf[0] for i, leaf in enumerate(leaves)]
        curve = jax.tree.unflatten(structure, rows)
        return map_batch(function, ndim - 1, *curve, block=block, split=None if own else split)

    if not own:
        return jax.tree.map(lambda leaf: leaf[None], one_curve({}))
    return map_blocks(one_curve, own, block)


def suffix_scan(combine: Callable[[T, T], T], items: T) -> T:
    """Each item combined with all the later ones, for an associative combine(earlier, later).

    Each step doubles the reach (Hillis and Steele). `lax.associative_scan` would compile every step apart.
    """
    count = len(jax.tree.leaves(items)[0])

    def double(items: T, reach: Any) -> tuple[T, None]:
        later = jnp.arange(count, dtype="uint32") + reach
        return select(later < count, combine(items, take(items, jnp.minimum(later, count - 1))), items), None

    reaches = 2 ** np.arange((count - 1).bit_length(), dtype="uint32")
    return jax.lax.scan(double, items, reaches, unroll=unroll(2))[0] if count > 1 else items


def chunk_length(n: int, width: int) -> int:
    """The size of equal chunks of n rows, for work that takes `width` entries a row."""
    count = -(-n // max(block_length(width), 1024))
    return -(-n // (64 * count)) * 64 if n else 0  # whole vectors


def fold_chunks(add: Callable[[T, Array, Array], T], total: T, x: Array, weights: Array, width: int) -> T:
    """Update the total with add(total, x, weights) for each chunk of rows."""
    size = chunk_length(len(x), width)
    if len(x) <= size:
        return add(total, x, weights)

    def step(total: T, start: Array) -> tuple[T, None]:
        # The last chunk slides back to fit, and gives weight 0 to the rows that it repeats.
        rows, shares = (jax.lax.dynamic_slice_in_dim(array, start, size) for array in (x, weights))
        if len(x) % size:
            shares = jnp.where(jnp.arange(size) >= start + size - len(x), shares, 0)
        return add(total, rows, shares), None

    return jax.lax.scan(_forgetful(step), total, np.arange(0, len(x), size))[0]


def map_chunks(function: Callable[[Array], T], x: Array, size: int) -> T:
    """function(x) from `size` rows at a time, for a function that treats each row on its own."""
    if len(x) <= size:
        return function(x)

    def joined(parts: Array) -> Array:
        rows = parts.reshape(-1, *parts.shape[2:])
        repeated = len(rows) - len(x)
        return jnp.concatenate([rows[:-size], rows[repeated - size :]]) if repeated else rows

    chunk = _forgetful(lambda start: function(jax.lax.dynamic_slice_in_dim(x, start, size)))
    return jax.tree.map(joined, jax.lax.map(chunk, np.arange(0, len(x), size)))


_forgetful = partial(jax.checkpoint, prevent_cse=False)  # or reverse mode would keep every chunk
