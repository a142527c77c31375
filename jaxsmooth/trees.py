"""Immutable pytrees, and the kinds of their fields."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeVar, dataclass_transform

import jax

T = TypeVar("T")
# Where x holds dates, a position along x may be a date, and a length a duration.
Unit = Literal["position", "length"]


def static(default: Any = dataclasses.MISSING, **options: Any) -> Any:
    """A field that shapes the compiled program."""
    return dataclasses.field(default=default, metadata={"static": True}, **options)


def traced(default: Any = dataclasses.MISSING, *, ndim: int, unit: Unit | None = None, **options: Any) -> Any:
    """A user's array, with `ndim` axes for one curve. Any more are batch axes."""
    return dataclasses.field(default=default, metadata={"ndim": ndim, "unit": unit}, **options)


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


def per_row(mask: Any, x: Any) -> Any:
    """A mask of the rows, shaped to broadcast against a vector or a matrix x."""
    return mask if x.ndim == 1 else mask[:, None]
