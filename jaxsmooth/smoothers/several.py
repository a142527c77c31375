"""What the smoothers with several penalties share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmooth.seam import Smoother
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.support.checks import require
from jaxsmooth.trees import Several

FEWER_KNOTS = "Give each spline fewer `knots`: a Tensor has the product of its margins' sizes."


class ManyPenalties(BasisSmoother):
    """The value holds the λ that are left open, or all of them if none is."""

    @property
    @abstractmethod
    def lams(self) -> list[Any]:
        """Each penalty's λ, or None."""

    def with_lams(self, lams: Iterator[Any]) -> Self:
        """The smoother with as many λ as it needs from the iterator. By default they go in its `lam`."""
        taken = [next(lams) for _ in self.lams]
        return replace(self, lam=taken if any(lam is None for lam in taken) else stack(taken))  # type: ignore[type-var]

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
                require(self.admits(lam), lam, f"lam[{j}]", "It must be 0 or more.")


class Composite(ManyPenalties):
    """A smoother of several variables, whose parts take the columns of x from left to right."""

    x_ndim: ClassVar[int] = 2
    parts_field: ClassVar[str]

    @property
    def parts(self) -> Several:
        return getattr(self, self.parts_field)

    def with_parts(self, parts: Iterable[Smoother]) -> Self:
        return replace(self, **{self.parts_field: Several(parts)})  # type: ignore[type-var]

    @property
    def term_columns(self) -> list[Any]:
        """Each part's columns of x: an index, or a tuple of them."""
        return list(range(len(self.parts)))

    def map_parts(self, function: Callable[[Any, Sequence[int]], Any]) -> Self:
        columns = (np.ravel(own).tolist() for own in self.term_columns)
        return self.with_parts(map(function, self.parts, columns))

    @property
    def lam(self) -> Any:
        """Every part's λ, along the last axis, or None if any is open."""
        return self.value

    @property
    def lams(self) -> list[Any]:
        return [lam for part in self.parts for lam in part.lams]

    def with_lams(self, lams: Iterator[Any]) -> Self:
        return self.with_parts([part.with_lams(lams) for part in self.parts])

    @property
    def has_fixed_basis(self) -> bool:
        return all(part.has_fixed_basis for part in self.parts)

    def with_fixed_basis(self) -> Self:
        return self.with_parts(part.with_fixed_basis() for part in self.parts)


def is_bare(smoother: Smoother) -> bool:
    """Whether x is a matrix whose columns are not variables, but the values of a basis."""
    return smoother.x_ndim == 2 and not isinstance(smoother, Composite)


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
