"""The cubic smoothing spline."""

from typing import Any, ClassVar

from jaxsmooth.engines.state_space.problem import prepare
from jaxsmooth.seam import Design, Problem, Smoother
from jaxsmooth.trees import pytree, traced


@pytree
class SmoothingSpline(Smoother):
    """The minimiser of RSS + λ∫f″²: the natural cubic spline with a knot at every distinct x.

    It is exact for any n, in O(n) time and memory, and continues as a straight line beyond the data.

    Attributes:
        lam: λ, in the units of x, or None to have it chosen. 0 interpolates, and ∞ gives the
            least-squares line.
    """

    lam: Any = traced(default=None, ndim=0)

    tuned: ClassVar[str] = "lam"
    penalized: ClassVar[bool] = True
    sorts: ClassVar[bool] = True
    max_deriv: ClassVar[int] = 2

    def prepare(self, design: Design) -> Problem:
        return prepare(self, design)
