"""What an additive model needs of a term."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.bases.basis import Basis
from jaxsmooth.engines.penalized.model import Placed
from jaxsmooth.seam import Design, Smoother
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.status import Status, flag


class Block(NamedTuple):
    """A term on its own, in coordinates where its penalties are diagonal.

    Its first function is the constant 1, which the model's intercept replaces.
    """

    smoother: Smoother  # with its knots and bounds filled in
    status: Array
    basis: Basis
    gram: Array  # BᵀWB, or the integrals of those products where there are no rows
    free: Array  # (K,): the unknowns that no penalty holds
    weights: Array  # (J, K): the diagonal of each penalty
    changes: Array  # (J, K, K): zero, but with the penalties' derivatives
    anchor: Array | None = None  # (K,): for a term that is not centred, the functions' values where it is 0


class Term(BasisSmoother):
    """By default it takes one column, has one λ, and sums to zero over the data."""

    centred: ClassVar[bool] = True
    width: Any = 1  # the number of its columns
    penalizes_constant: Any = False

    @property
    def x_ndim(self) -> int:  # type: ignore[override]
        return min(self.width, 2)

    def check_columns(self, count: int) -> None:
        if count != self.width:
            raise ValueError(f"`x` has {count} columns, but {type(self).__name__} takes {self.width}.")

    def describe(self, names: list[str]) -> str:
        """Its name, from those of its columns."""
        return f"s({', '.join(names)})"

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of functions in its block."""

    @abstractmethod
    def block(self, design: Design) -> Block:
        """From the design of its own columns."""

    def fixed_block(self, origin: Array) -> Block:
        """The block of a term with a fixed basis, from no rows."""
        raise TypeError(f"{type(self).__name__} needs all the rows at once. Use jaxsmooth.fit.")

    @property
    def lams(self) -> list[Any]:
        """Each penalty's λ, or None."""
        return [self.value]

    def with_lams(self, lams: Iterator[Any]) -> Self:
        """The term with as many λ as it needs from the iterator."""
        return self.with_value(next(lams))

    def fixed_model(self, origin: Array) -> Placed:
        raise TypeError(f"{type(self).__name__} is a term of an additive model. Put it in Additive([…]).")


class Unpenalized(Term):
    """Its unknowns are its coefficients."""

    lam: ClassVar[None] = None
    lams: ClassVar[list] = []

    def with_lams(self, lams: Iterator[Any]) -> Self:
        return self

    def with_value(self, value: Any) -> Self:
        return self

    def describe(self, names: list[str]) -> str:
        return ":".join(names)

    def coefficient_names(self, names: list[str], levels: list[Any]) -> list[str]:
        """From the name and any levels of each of its columns."""
        return names

    def regressors(self, x: np.ndarray) -> np.ndarray:
        """On the host, what its coefficients multiply, up to a constant in each level."""
        return x

    def _block(self, basis: Basis, gram: Array) -> Block:
        no_penalty = jnp.zeros((0, self.size)), jnp.zeros((0, self.size, self.size))
        return Block(self, flag(False, Status.OK), basis, gram, jnp.ones(self.size, bool), *no_penalty)
