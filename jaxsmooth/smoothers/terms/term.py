"""What an additive model needs of a term."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

from jax import Array

from jaxsmooth.engines.bases.basis import Basis
from jaxsmooth.engines.penalized.model import Placed
from jaxsmooth.seam import Design, Smoother
from jaxsmooth.smoothers.modelled import BasisSmoother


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


class Term(BasisSmoother):
    """By default it takes one column, has one λ, and sums to zero over the data."""

    centred: ClassVar[bool] = True
    width: Any = 1  # the number of its columns, if `x_ndim` is 2
    penalizes_constant: Any = False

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
        raise TypeError(f"{type(self).__name__} is a term of an additive model. Use Additive([{self!r}]).")
