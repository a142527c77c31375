"""Penalised regression on the user's own basis."""

from typing import Any, ClassVar

from jax import Array

from jaxsmooth.checks import require_count
from jaxsmooth.engines.spectral import MAX_BASIS_SIZE, Basis, SpectralProblem, diagonalize
from jaxsmooth.penalty import split
from jaxsmooth.seam import Design, Smoother
from jaxsmooth.trees import pytree, static, traced


@pytree
class Penalized(Smoother):
    """L = B(BᵀWB + λP)⁻¹BᵀW for your own arrays. Pass the basis matrix B as x, and its new rows as x_new.

    Attributes:
        penalty: P, symmetric and positive semi-definite.
        lam: λ ≥ 0, or None to have it chosen.
        rank: The rank of P. If None, it is estimated after scaling P to a unit diagonal.
    """

    penalty: Any = traced(ndim=2, kw_only=False)
    lam: Any = traced(default=None, ndim=0)
    rank: int | None = static(default=None)

    tuned: ClassVar[str] = "lam"
    penalized: ClassVar[bool] = True
    x_ndim: ClassVar[int] = 2

    def __post_init__(self) -> None:
        if self.rank is not None:
            require_count(self.rank, "rank", 0)

    def check_columns(self, count: int) -> None:
        if self.penalty.shape[-2:] != (count, count):
            raise ValueError(
                f"The basis matrix has {count} columns, but `penalty` has shape {self.penalty.shape[-2:]}. "
                "Give the penalty a row and a column for each basis function."
            )
        if count > MAX_BASIS_SIZE:
            raise ValueError(
                f"The basis has {count:,} columns, and the limit is {MAX_BASIS_SIZE:,}. Use fewer."
            )
        if self.rank is not None and self.rank > count:
            raise ValueError(f"`rank` {self.rank} is above the size of `penalty`, {count}. Lower it.")

    def prepare(self, design: Design) -> SpectralProblem:
        parts = split(self.penalty, self.rank)
        basis = _Columns(coordinates=parts.coordinates)
        return diagonalize(self, design, parts.status, basis, parts.penalty, parts.nullity)


@pytree
class _Columns(Basis):
    coordinates: Array

    def rows(self, x: Array, deriv: int) -> Array:
        return x @ self.coordinates

    def coefficients(self, theta: Array) -> Array:
        return self.coordinates @ theta

    def project(self, x: Array, values: Array) -> Array:
        return (values @ x) @ self.coordinates

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        return x @ self.coefficients(theta)
