"""Immutable pytrees, and the kinds of their fields."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import MISSING, field, replace
from functools import cache
from typing import Any, Literal, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")
# Where x holds dates, a position along x may be a date, and a length a duration.
Unit = Literal["position", "length"] | None


def static(default: Any = MISSING, **options: Any) -> Any:
    """A field that shapes the compiled program."""
    return field(default=default, metadata={"static": True}, **options)


def traced(default: Any = MISSING, *, ndim: int, unit: Unit = None, valid: str = "", **options: Any) -> Any:
    """A user's array, with `ndim` axes for one curve. Any more are batch axes. `valid` words its range."""
    return field(default=default, metadata={"ndim": ndim, "unit": unit, "valid": valid}, **options)


def filled_in() -> Any:
    """A field that is None only while its record is being built."""
    return None


def declared(record: Any) -> list[dataclasses.Field]:
    """The fields that a record or its class was written with."""
    return [own for own in dataclasses.fields(record) if own.name != "_class"]


def fields_of(record: Any, base: Any, **changes: Any) -> dict[str, Any]:
    """The record's values for the fields of a base class, with which to build another of its subclasses."""
    return {own.name: getattr(record, own.name) for own in declared(base)} | changes


def metadata(record: Any, key: str) -> dict[str, Any]:
    """What each field was declared with, by its name."""
    return _metadata(record.__class__, key)


@cache
def _metadata(cls: Any, key: str) -> dict[str, Any]:
    return {own.name: own.metadata.get(key) for own in declared(cls)}


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static, traced))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen, keyword-only dataclass that JAX can trace."""
    # JAX takes two dataclasses of one shape for equal (0.10.2 to 0.12.2), so now and then `jit` would run the
    # program of one on the other. A static field that holds the class tells them apart.
    cls.__annotations__ = inspect.get_annotations(cls) | {"_class": type}
    cls._class = static(default=cls, repr=False)  # type: ignore[attr-defined]
    frozen = dataclasses.dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)
    return jax.tree_util.register_dataclass(frozen)


@jax.tree_util.register_static
class Count(int):
    """A whole number that stays static in a field that may also hold an array."""


class Several(tuple):
    """The entries of a field that holds several arrays or records, some of which may be None."""


jax.tree_util.register_pytree_node(Several, lambda own: (tuple(own), None), lambda _, own: Several(own))


def map_fields(function: Callable[[str, Any, int], Any], record: T) -> T:
    """Replace each `traced` field that holds data with function(name, value, ndim)."""

    def visit(name: str, value: Any, ndim: int) -> Any:
        if isinstance(value, Several):
            return Several(visit(f"{name}[{i}]", item, ndim) for i, item in enumerate(value))
        if dataclasses.is_dataclass(value):
            return map_fields(lambda inner, *rest: function(f"{name}.{inner}", *rest), value)
        return value if value is None or isinstance(value, Count) else function(name, value, ndim)

    axes = {name: ndim for name, ndim in metadata(record, "ndim").items() if ndim is not None}
    changes = {name: visit(name, getattr(record, name), ndim) for name, ndim in axes.items()}
    return replace(record, **changes)  # type: ignore[type-var]


def with_axes(tree: T, count: int) -> T:
    """Give every leaf `count` more leading axes, of length 1."""
    return jax.tree.map(lambda leaf: leaf[(None,) * count], tree) if count else tree


def per_row(mask: Any, x: Any) -> Any:
    """A mask of the rows, shaped to broadcast against a vector or a matrix x."""
    return mask if x.ndim == 1 else mask[:, None]


def take(tree: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def select(condition: Array, chosen: T, other: T) -> T:
    """`where` for each pair of leaves, whose leading axes are the condition's."""

    def pick(one: Array, other: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, jnp.ndim(one))), one, other)

    return jax.tree.map(pick, chosen, other)


def zeros_like(function: Callable[[], T]) -> T:
    """Of its result, which is not computed."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), jax.eval_shape(function))
