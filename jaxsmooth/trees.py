"""Immutable pytrees, and maps over their leading axes."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

from jaxsmooth.devices import Split

T = TypeVar("T")


def static(default: Any = dataclasses.MISSING, **options: Any) -> Any:
    """A field that shapes the compiled program."""
    return dataclasses.field(default=default, metadata={"static": True}, **options)


def traced(default: Any = dataclasses.MISSING, *, ndim: int, **options: Any) -> Any:
    """A user's array, with `ndim` axes for one curve. Any more are batch axes."""
    return dataclasses.field(default=default, metadata={"ndim": ndim}, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static, traced))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen, keyword-only dataclass that JAX can trace."""
    frozen = dataclasses.dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)
    return jax.tree_util.register_dataclass(frozen)


@jax.tree_util.register_static
class Count(int):
    """A whole number that stays static in a field that may also hold an array."""


class Several(tuple):
    """The entries of a field that holds several arrays or records, some of which may be None."""


jax.tree_util.register_pytree_node(
    Several, lambda items: (tuple(items), None), lambda _, items: Several(items)
)


def map_fields(function: Callable[[str, Any, int], Any], record: T) -> T:
    """Replace each `traced` field that holds data with function(name, value, ndim)."""

    def visit(name: str, value: Any, ndim: int) -> Any:
        if isinstance(value, Several):
            return Several(visit(f"{name}[{i}]", item, ndim) for i, item in enumerate(value))
        if dataclasses.is_dataclass(value):
            return map_fields(lambda inner, *rest: function(f"{name}.{inner}", *rest), value)
        return value if value is None or isinstance(value, Count) else function(name, value, ndim)

    changes = {
        field.name: visit(field.name, getattr(record, field.name), field.metadata["ndim"])
        for field in dataclasses.fields(record)  # type: ignore[arg-type]
        if "ndim" in field.metadata
    }
    return dataclasses.replace(record, **changes)  # type: ignore[type-var]


def with_axes(tree: T, count: int) -> T:
    """Give every leaf `count` more leading axes, of length 1."""
    return jax.tree.map(lambda leaf: leaf[(None,) * count], tree) if count else tree


def when(condition: jax.Array, update: Callable[[T], T], state: T) -> T:
    """update(state) if the condition holds, else state. It has no reverse-mode derivative.

    Under `vmap`, a `cond` always pays for both branches. This loop is skipped unless some curve needs it.
    """
    return jax.lax.while_loop(
        lambda carry: carry[0], lambda carry: (jnp.array(False), update(carry[1])), (condition, state)
    )[1]


def block_length(entries: int) -> int:
    """How many items of this size to work on at once: a cache's worth on a CPU, far more elsewhere."""
    return max(1, (2**19 if jax.default_backend() == "cpu" else 2**25) // entries)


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

    def cut(leaf: jax.Array) -> jax.Array:
        padding = [(0, blocks * size - count)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, mode="edge").reshape(blocks, size, *leaf.shape[1:])

    results = jax.lax.map(jax.vmap(function), jax.tree.map(cut, items))
    return jax.tree.map(lambda leaf: leaf.reshape(blocks * size, *leaf.shape[2:])[:count], results)


def map_batch(
    function: Callable[..., Any], ndim: int, *args: Any, block: int | None = None, split: Split | None = None
) -> Any:
    """Apply a function of one curve over the `ndim` leading axes of every leaf.

    An axis of length 1 is shared by the curves, so work that depends on shared leaves alone, such
    as a factorisation, is done once. With a `split`, each device maps over its own part of the first axis.
    """
    if ndim == 0:
        return function(*args)
    leaves, structure = jax.tree.flatten(args)
    own = {i: leaf for i, leaf in enumerate(leaves) if len(leaf) != 1}
    if split is not None and own and all(len(leaf) % split.count == 0 for leaf in own.values()):

        def on_device(shared: dict[int, jax.Array], own: dict[int, jax.Array]) -> Any:
            local = [(shared | own)[i] for i in range(len(leaves))]
            return map_batch(function, ndim, *jax.tree.unflatten(structure, local), block=block)

        return split.map(on_device, {i: leaf for i, leaf in enumerate(leaves) if i not in own}, own)

    def one_curve(own: dict[int, jax.Array]) -> Any:
        rows = [own[i] if i in own else leaf[0] for i, leaf in enumerate(leaves)]
        return map_batch(
            function,
            ndim - 1,
            *jax.tree.unflatten(structure, rows),
            block=block,
            split=None if own else split,
        )

    if not own:
        return jax.tree.map(lambda leaf: leaf[None], one_curve({}))
    return jax.vmap(one_curve)(own) if block is None else map_blocks(one_curve, own, block)
