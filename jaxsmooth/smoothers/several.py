"""What the smoothers with several penalties share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.checks import require
from jaxsmooth.seam import Smoother
from jaxsmooth.trees import Several

FEWER_KNOTS = "Give each spline fewer `knots`: a Tensor has the product of its margins' sizes."


class ManyPenalties(Smoother):
    """The value holds the λ that are left open, or all of them if none is."""

    tuned: ClassVar[str] = "lam"
    penalized: ClassVar[bool] = True

    @property
    @abstractmethod
    def lams(self) -> list[Any]:
        """Each penalty's λ, or None."""

    @abstractmethod
    def with_lams(self, lams: Iterator[Any]) -> Self:
        """The smoother with as many λ as it needs from the iterator."""

    @property
    def value_shape(self) -> tuple[int, ...]:
        return (sum(lam is None for lam in self.lams) or len(self.lams),)

    @property
    def value(self) -> Any:
        return None if any(lam is None for lam in self.lams) else stack(self.lams)

    def with_value(self, value: Any) -> Self:
        lams = self.lams if any(lam is None for lam in self.lams) else [None] * len(self.lams)
        if value is not None:
            entries = iter(unstack(value, *self.value_shape))
            lams = [next(entries) if lam is None else lam for lam in lams]
        return self.with_lams(iter(lams))

    def check_lams(self) -> None:
        for j, lam in enumerate(self.lams):
            if lam is not None:
                require(self.admits(lam), lam, f"lam[{j}]", self.valid_values)


class OfSplines(ManyPenalties):
    """A smoother with a spline for each column of x, which keeps its own λ."""

    x_ndim: ClassVar[int] = 2
    by_column: ClassVar[bool] = True

    @property
    def lam(self) -> Any:
        """Every spline's λ, along the last axis, or None if any is open."""
        return self.value


def stack(lams: Sequence[Any]) -> Any:
    xp: Any = jnp if any(isinstance(lam, jax.Array) for lam in lams) else np
    return xp.stack(xp.broadcast_arrays(*lams), axis=-1) if lams else np.zeros(0)


def unstack(lam: Any, count: int) -> list[Any]:
    """The entries of a `lam` field that holds None, an array (…, count), or a list."""
    if lam is None:
        return [None] * count
    listed = isinstance(lam, list | tuple)
    shape = (len(lam),) if listed else np.shape(lam)
    if shape[-1:] != (count,):
        raise ValueError(f"`lam` has shape {shape}, but there are {count} penalties. Give one λ for each.")
    return list(lam) if listed else [lam[..., j] for j in range(count)]


def as_field(lams: Any) -> Any:
    """A `lam` field, in which a list may leave some λ open."""
    if isinstance(lams, list | tuple) and any(lam is None for lam in lams):
        return None if all(lam is None for lam in lams) else Several(lams)
    return lams


def refill(smoother: Any, lams: Iterator[Any]) -> Any:
    """`with_lams` for a smoother that keeps them all in its `lam` field."""
    taken = [next(lams) for _ in smoother.lams]
    return dataclasses.replace(smoother, lam=taken if any(lam is None for lam in taken) else stack(taken))


def outline_all(parts: Several, origin: Array | None, columns: Sequence[Any]) -> tuple[Several, Array]:
    """`outline` for smoothers that take these columns of x. Their first rows repeat, to even the lengths."""
    origins = [None if origin is None else origin[np.array(own)] for own in columns]
    fixed, rows = zip(*(part.outline(at) for part, at in zip(parts, origins, strict=True)), strict=True)
    longest = max(map(len, rows))
    return Several(fixed), jnp.column_stack(
        [x[np.maximum(np.arange(len(x) - longest, len(x)), 0)] for x in rows]
    )


class Block(NamedTuple):
    """A term on its own, in coordinates where its penalties are diagonal and its first function is 1."""

    smoother: Any  # with its knots and bounds filled in
    status: Array
    basis: Any
    gram: Array
    free: Array
    weights: Array  # (J, K): the diagonal of each penalty
    changes: Array  # (J, K, K): zero, but with the penalties' derivatives
