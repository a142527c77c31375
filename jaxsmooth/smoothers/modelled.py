"""What a smoother adds to the seam if it is a basis with penalties."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from jax import Array

from jaxsmooth.engines.penalized.model import BasisProblem, Placed
from jaxsmooth.engines.penalized.shaped import shaped
from jaxsmooth.seam import Design, Problem, Smoother


class Coding(NamedTuple):
    """A column that holds the codes 0, 1, 2, … of a factor."""

    levels: int | None  # their number, or None until the data show it
    is_open: bool = False  # whether a prediction may be for another level
    may_be_number: bool = False  # whether, with no `levels`, a column of numbers is taken as measurements

    def admits(self, codes: Any) -> Any:
        return (codes >= 0) & (codes < self.levels) & (codes % 1 == 0)


class BasisSmoother(Smoother):
    """Its problems hold a `Model`, so its rows can be summed in parts, and its basis checked and refined."""

    tuned: ClassVar[str] = "lam"
    penalized: ClassVar[bool] = True

    @abstractmethod
    def fixed_model(self, origin: Array) -> Placed:
        """The model of a smoother with a fixed basis, from no rows. Straight terms are 0 at the origin."""

    def prepare(self, design: Design) -> Problem:
        """Override it if the basis depends on the data."""
        return self.fixed_model(design.x[0]).problem(design)

    @property
    def has_fixed_basis(self) -> bool:
        """Whether its basis is the same whatever the data."""
        return False

    def with_fixed_basis(self) -> Self:
        """For a stream: the nearest smoother whose basis is fixed. It raises if there is none."""
        return self

    def finer(self, column: int, distinct: int) -> list[Self]:
        """Ever finer bases along a column with so many distinct values, if the user left its size open."""
        return []

    def prepare_alone(self, design: Design, y: Array) -> Problem | None:
        """For one of many curves with a design each: a problem, with its y, whose totals come cheaper."""
        return None

    @property
    def shapes(self) -> tuple[str, ...]:
        """The names of any that its curve must keep, or the curves of its terms."""
        return ()

    def constraints(self, basis: Any) -> Array:
        """If it has `shapes`: the rows C with Cθ ≥ 0, on its basis."""
        raise TypeError(f"{type(self).__name__} takes no `shape`.")

    def constrained(self, problem: BasisProblem) -> BasisProblem:
        return shaped(problem, [self.constraints(problem.basis)] if self.shapes else [])

    def period_of(self, column: int) -> Any:
        """The period with which its curves repeat along a column of x, or None."""
        return None

    @property
    def codings(self) -> dict[int, Coding]:
        """The columns of x that hold factors."""
        return {}

    def with_levels(self, counts: dict[int, int]) -> Self:
        """The smoother with so many levels in each of those columns."""
        return self

    def map_parts(self, function: Callable[[Any, Sequence[int]], Any]) -> Self:
        """Replace each smoother inside it with function(part, the columns of x that the part takes)."""
        return self
