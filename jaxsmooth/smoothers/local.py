"""Smoothers that fit each point from a window around it."""

from typing import Any, ClassVar

from jaxsmooth.dense import kernels
from jaxsmooth.engines.local.problem import LocalProblem, prepare
from jaxsmooth.seam import Design, Smoother
from jaxsmooth.support.checks import MAX_DEGREE, require_count
from jaxsmooth.trees import pytree, static, traced

_VALID = "It must be above 0, in the units of x. Leave it out to have it chosen."


class Windowed(Smoother):
    """What the three share: each is a local polynomial of some degree, with some kernel."""

    tuned: ClassVar[str] = "bandwidth"
    sorts: ClassVar[bool] = True

    kernel: str
    degree: int

    def __post_init__(self) -> None:
        kernels.named(self.kernel)
        require_count(self.degree, "degree", 0, MAX_DEGREE)

    def admits(self, value: Any) -> Any:
        return value > 0

    @property
    def stepwise(self) -> bool:
        return not kernels.named(self.kernel).continuous

    @property
    def max_deriv(self) -> int:
        return self.degree

    def prepare(self, design: Design) -> LocalProblem:
        return prepare(self, design, kernels.named(self.kernel), int(self.degree))


@pytree
class LocalPolynomial(Windowed):
    """Kernel-weighted least squares at each x. Derivative k is k! times coefficient k.

    A window with too few distinct x uses the highest degree that it supports. An empty one predicts
    NaN, and a Gaussian window is never empty.

    Attributes:
        bandwidth: h > 0, in the units of x, or None to have it chosen. It is the standard deviation
            of the Gaussian, and the half-width of the other kernels.
        degree: The degree of each local fit.
        kernel: `"gaussian"`, `"boxcar"`, `"triangular"`, `"epanechnikov"`, `"biweight"` or `"tricube"`.
    """

    bandwidth: Any = traced(default=None, ndim=0, unit="length", valid=_VALID)
    degree: int = static(default=1)
    kernel: str = static(default="gaussian")


@pytree
class NadarayaWatson(Windowed):
    """The kernel-weighted mean, lᵢ(x) ∝ wᵢK((xᵢ − x)/h): a `LocalPolynomial` of degree 0."""

    bandwidth: Any = traced(default=None, ndim=0, unit="length", valid=_VALID)
    kernel: str = static(default="gaussian")

    degree = 0


@pytree
class LocalAverage(Windowed):
    """The mean over |xᵢ − x| ≤ h, where h is the `bandwidth`. An empty window predicts NaN."""

    bandwidth: Any = traced(default=None, ndim=0, unit="length", valid=_VALID)

    degree = 0
    kernel = "boxcar"
