"""The face of a problem that criteria and searches see: numbers at each value of the tuned parameter."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.seam.design import Design
from jaxsmooth.status import Status, flag
from jaxsmooth.support.loops import block_length
from jaxsmooth.support.numerics import EPS
from jaxsmooth.trees import filled_in, pytree, static

if TYPE_CHECKING:
    from jaxsmooth.seam.smoother import Smoother

S = TypeVar("S", bound="Scorable")
DF_MARGIN = 1e-3  # the ends of a search lie this close, in df, to the smoothest and the roughest fit


class Totals(NamedTuple):
    """Sums over the data at one value. Compilation drops those that a criterion leaves unread."""

    rss: Array
    df: Array
    penalized_rss: Array | None = None
    log_det: Array | None = None  # log|BᵀWB + λP| − log|λP|₊ − log|XᵀWX|, which is 0 at λ = ∞


class ScanPlan(NamedTuple):
    """The hints that speed a search. The defaults suit a smoother whose scores are cheap."""

    size: int = 64  # the number of values in a scan
    step: float = math.inf  # it takes up to four times as many, to keep its log steps below this
    first_df: float = math.inf  # it stops at this df, unless the best value lies there or y has finer detail
    kinked: bool = False  # whether the scores have kinks, and so many shallow dips
    zooms: int = 0  # for a `stepwise` smoother, further scans between the neighbours of the best value
    block: int | None = None  # how many values or curves to work on side by side, to bound the memory
    totals_block: int | None = None  # the same, for a score that reads `totals` alone
    lanes: int = 1  # scores are fastest for a multiple of so many values, which fill a CPU's vectors
    detail_df: Callable[[], Array] | None = None  # a df that resolves the finest detail in y
    rough_df: Callable[[Array], Array] | None = None  # df at a value, to about seven digits
    near: Callable[[Array], "Scorable"] | None = None  # a problem that is right to second order about a value
    for_refining: Callable[[Array], "Scorable"] | None = None  # of `for_scan`, given the best value so far
    relaxed: Callable[[], Any] | None = None  # the problem without its constraints
    row_cost: float = 1  # of a search, where the smoothing spline's is 1


class Scale(NamedTuple):
    """The noise as a band takes it."""

    sigma2: Array
    freedom: Array
    adjust: Callable[[Array], Array] = lambda factors: factors  # those by which it changes from row to row


@pytree
class Noise:
    """Where σ² comes from. By default it is estimated from the curve's own residuals."""

    known: bool = static(default=False)  # the weights are exactly 1/variance, so σ² = 1
    pooled: tuple[Array, Array] | None = None  # σ² and its degrees of freedom, from several curves

    @property
    def may_vary(self) -> bool:
        """Whether a band should follow a change in the residuals."""
        return not self.known

    def scale(self, spread: Any, n: Array) -> Scale:
        """Given the `Spread` of so many rows."""
        return Scale(spread.sigma2, spread.freedom)


ESTIMATED = Noise()


@pytree
class Scorable(ABC):
    """One curve, or several that share a value."""

    smoother: "Smoother"  # with what it takes from the data, such as knots, filled in
    design: Design
    status: Array
    distinct_rows: Array = filled_in()  # the number of distinct (x, y) of positive weight
    rounding: Array = filled_in()  # the RSS that rounding y would leave
    noise: Noise = ESTIMATED

    @abstractmethod
    def totals(self, value: Array) -> Totals: ...

    @abstractmethod
    def df_limits(self) -> tuple[Array, Array]:
        """The df of the smoothest and of the roughest fit."""

    @abstractmethod
    def log_span(self) -> tuple[Array, Array]:
        """Log values, rough then smooth, whose df lie within `DF_MARGIN` of those limits."""

    @abstractmethod
    def left_out_squares(self, value: Array) -> Array:
        """Σ wᵢ(yᵢ − f̂₋ᵢ(xᵢ))², and +inf if one of those fits does not exist."""

    @property
    def n(self) -> Array:
        """The number of rows that the fit uses."""
        return self.design.n

    def likelihood(self, value: Array) -> tuple[Array | None, Array | None]:
        """The last two totals, for an engine that finds them faster alone."""
        return self.totals(value)[2:]

    def frozen(self) -> Self:
        """The same problem for a search, which differentiates in the tuned value alone."""
        return stop_gradient(self)

    def for_scan(self) -> Self:
        """A frozen problem, perhaps with cheaper totals that are only good enough to locate each dip."""
        return self

    @property
    def scan_plan(self) -> ScanPlan:
        """It is also read from a batch, so only the last axis of an array has its usual meaning."""
        return ScanPlan()

    def log_guess(self, df: Array) -> Array:
        """Where to start looking for a given df."""
        rough, smooth = self.log_span()
        return (rough + smooth) / 2

    def candidates(self, df: Array) -> Array:
        """For a `stepwise` smoother, a scan's values, from the smoothest fit to past this df."""
        rough, smooth = self.log_span()
        end = jnp.clip(self.log_guess(df) - 1, rough, smooth)
        return jnp.exp(jnp.linspace(smooth, end, self.scan_plan.size))

    def advice(self, value: Array) -> Array:
        """A status that warns about a tuned value."""
        return flag(False, Status.OK)

    def objection(self, value: Array) -> Array:
        """A failure status for a value that the smoother admits, but these data do not."""
        return flag(False, Status.OK)


def block_size(problem: Scorable, reads_rows: bool = True) -> int:
    """The plan's block, or by default as many as have their rows in the cache."""
    plan = problem.scan_plan
    planned = plan.block if reads_rows else plan.totals_block or plan.block
    return planned or block_length(problem.design.weights.shape[-1])


def near(problem: Scorable, value: Array) -> Scorable:
    """A frozen problem whose scores need be right only to second order about this value."""
    expansion = problem.scan_plan.near
    return problem if expansion is None else expansion(value)


def relaxed(problem: S) -> S:
    """The problem, or the batch, without any constraints on its curve."""
    free = problem.scan_plan.relaxed
    return problem if free is None else free()


def search_work(problem: Scorable) -> float:
    """For `compiled`, of a whole batch."""
    return problem.status.size * problem.design.weights.shape[-1] * problem.scan_plan.row_cost


def rounding_of(squares: Array) -> Array:
    """The RSS that rounding y would leave, from Σ wy²."""
    return stop_gradient((16 * EPS) ** 2 * squares + 1e-290)
