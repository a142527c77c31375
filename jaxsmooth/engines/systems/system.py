"""What a likelihood needs of an engine: (BᵀWB + P)δ = r on fixed rows, for any W.

Unknowns are arrays that may be added and scaled. A force is a right side r, such as Bᵀ times a column.
The weights may be negative, so long as the whole matrix is definite.
"""

from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsmooth.seam import Curve


class Factor(ABC):
    """The matrix A = BᵀWB + P at one W and one value."""

    @abstractmethod
    def divide(self, forces: Array) -> Array:
        """The unknowns A⁻¹r for each of several forces."""

    @abstractmethod
    def step(self, unknowns: Array, force: Array) -> Array:
        """A⁻¹(force − P unknowns)."""

    @abstractmethod
    def variances(self, rows: "System") -> Array:
        """The diagonal of BA⁻¹Bᵀ, at the rows of its system or of a part."""

    @abstractmethod
    def df(self) -> Array:
        """The trace of A⁻¹BᵀWB."""

    @abstractmethod
    def log_det(self) -> Array:
        """log|A| − log|P|₊ − log|XᵀWX|, where the last is at the weights that the user gave."""

    @abstractmethod
    def free_log_det(self) -> Array:
        """Its limit as every λ grows."""

    @abstractmethod
    def log_det_series(self) -> tuple[Array, Array, Array]:
        """`log_det` at a frozen value, with its gradient and Hessian in the logs of the tuned λ."""


class System(ABC):
    is_light = False  # whether a row is so little work that a pass is best made in parts, within the cache

    def part(self, x: Array) -> "System":
        """Of a light system, the same on other rows. Its sums add up."""
        return self

    def nodes(self) -> Array | None:
        """If its rows are many and light, a few x that can stand in for them."""
        return None

    def share_out(self, x: Array, columns: Array) -> Array:
        """The sums at the nodes, where each row is shared linearly between the two beside it."""
        raise TypeError(f"{type(self).__name__} has no nodes.")

    @abstractmethod
    def zeros(self) -> Array:
        """The unknowns of the curve 0."""

    @abstractmethod
    def evaluate(self, unknowns: Array) -> Array:
        """B unknowns, with no offset."""

    @abstractmethod
    def project(self, column: Array) -> Array:
        """Bᵀ column."""

    @abstractmethod
    def sums(self, weights: Array) -> Any:
        """What a factor needs of W, as a pytree."""

    @abstractmethod
    def factor(self, value: Array, sums: Any) -> Factor: ...

    @abstractmethod
    def pull(self, value: Array, unknowns: Array) -> Array:
        """P unknowns."""

    def pulls(self, value: Array, unknowns: Array) -> Array:
        """λⱼPⱼ unknowns, for each tuned λ."""
        return self.pull(value, unknowns)[None]

    def dot(self, forces: Array, unknowns: Array) -> Array:
        """Of each force with each set of unknowns."""
        return jnp.inner(forces, unknowns)

    def penalty(self, value: Array, unknowns: Array) -> Array:
        return self.dot(self.pull(value, unknowns), unknowns)

    def score(self, value: Array, sums: Any, unknowns: Array, force: Array, tilt: Array) -> Array:
        """Up to a constant, the Laplace score of the quadratic about these unknowns.

        `force` is the likelihood's gradient there, and `tilt` that of the log-determinant.
        """
        factor = self.factor(value, sums)
        step, pull = factor.step(unknowns, force), self.pull(value, unknowns)
        return self.dot(pull, unknowns) + self.dot(tilt + pull - force, step) + factor.log_det()

    def log_span(self) -> Array:
        """Shape (2, J): log λ, rough then smooth, at the weights that the user gave."""
        return jnp.zeros((2, 0))

    def curve(self, unknowns: Array) -> Curve | None:
        """If the unknowns alone give it between the rows."""
        return None

    def misfits(self, unknowns: Array, sums: Any, force: Array, weights: Array, y: Array) -> Array | None:
        """Those of a basis, from the sums and the force of a working response, and from its rows."""
        return None
