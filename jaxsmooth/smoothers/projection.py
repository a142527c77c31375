"""Least-squares projections on polynomials and on step functions."""

from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jaxsmooth.dense.projection import MAX_POLYNOMIAL_DEGREE, bin_index, require_max_degree
from jaxsmooth.engines.projection.bins import BinsProblem
from jaxsmooth.engines.projection.orthogonal import PolynomialProblem, orthonormal
from jaxsmooth.seam import Design, Smoother
from jaxsmooth.status import Status, flag
from jaxsmooth.support.checks import require_pair
from jaxsmooth.trees import pytree, static, traced

_DEGREES = f"It must be a whole number from 0 to `max_degree`, which can be up to {MAX_POLYNOMIAL_DEGREE}."


@pytree
class Polynomial(Smoother):
    """The least-squares polynomial, in a basis that is orthonormal on the data. Its df is degree + 1.

    Attributes:
        degree: A whole number, or None to have it chosen.
        max_degree: The highest degree that the default search tries, or that a traced `degree` can have.
    """

    degree: Any = traced(default=None, ndim=0, valid=_DEGREES)
    max_degree: int = static(default=20)

    tuned: ClassVar[str] = "degree"
    whole: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_max_degree(self.max_degree)

    def admits(self, value: Any) -> Any:
        return (value >= 0) & (value <= self.max_degree) & (value == value.round())

    def with_value(self, value: Any) -> "Polynomial":
        """Degrees that can be inspected raise `max_degree` to hold them."""
        known = value if isinstance(value, np.ndarray) else np.zeros(0)
        highest = np.max(known, where=known <= MAX_POLYNOMIAL_DEGREE, initial=self.max_degree)
        return replace(self, degree=value, max_degree=int(highest))

    @property
    def max_deriv(self) -> int:
        return self.max_degree

    def prepare(self, design: Design) -> PolynomialProblem:
        status = flag(design.level_count < 1, Status.TOO_FEW_X)
        basis = orthonormal(design, self.max_degree + 1)
        return PolynomialProblem(smoother=self, design=design, status=status, basis=basis)


@pytree
class Regressogram(Smoother):
    """Means in equal bins. Each bin holds its left edge, and the last holds both.

    Its df is the number of occupied bins. It predicts NaN in an empty bin and beyond the bounds, and
    rows beyond the bounds are left out.

    Attributes:
        bins: Their number, or None to have it chosen.
        bounds: The outer edges. The default is the range of x.
    """

    bins: Any = traced(default=None, ndim=0, valid="It must be a whole number, 1 or more, and not the edges.")
    bounds: Any = traced(default=None, ndim=1, unit="position")

    tuned: ClassVar[str] = "bins"
    whole: ClassVar[bool] = True
    sorts: ClassVar[bool] = True

    def admits(self, value: Any) -> Any:
        return (value >= 1) & (value <= 2.0**53) & (value == value.round())

    def prepare(self, design: Design) -> BinsProblem:
        require_pair(self.bounds)
        ends = (design.levels[0], design.levels[design.level_count - 1])
        bounds = jnp.asarray(ends if self.bounds is None else self.bounds)
        inside = (design.weights > 0) & (bin_index(design.x, 1, bounds) == 0)
        levels = jnp.sum(bin_index(design.levels, 1, bounds) == 0)
        ordered = jnp.isfinite(bounds[1] - bounds[0]) & (bounds[0] < bounds[1])
        unordered = Status.TOO_FEW_X if self.bounds is None else Status.BAD_BOUNDS
        status = jnp.where(ordered, flag(levels == 0, Status.TOO_FEW_X), np.int32(unordered))
        return BinsProblem(
            smoother=replace(self, bounds=bounds),
            design=design,
            status=status,
            bounds=bounds,
            inside=inside,
            inside_count=jnp.sum(inside),
            inside_levels=levels,
        )
