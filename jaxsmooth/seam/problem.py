"""The part of a smoother that computes: the work that no tuned value changes, and the fit at any value."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.loops import block_length, map_blocks
from jaxsmooth.numerics import EPS
from jaxsmooth.seam.design import Design
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree

if TYPE_CHECKING:
    from jaxsmooth.seam.smoother import Smoother

# The ends of a search lie this close, in df, to the smoothest and the roughest possible fit.
DF_MARGIN = 1e-3
CLEAR_MISFIT = 4.5  # a standard normal score passes it in 3 of a million
NO_ROWS = (
    "A streamed fit keeps no rows, so it has no `fitted`, `residuals`, `leverage`, `cv` or `matrix`. "
    "Call fit.predict on each chunk's x, or use `gcv`."
)


def rounding_of(squares: Array) -> Array:
    """The RSS that rounding y would leave, from Σ wy²."""
    return jax.lax.stop_gradient((16 * EPS) ** 2 * squares + 1e-290)


def left_out(residuals: Array, leverage: Array) -> Array:
    """The residuals of the fits without each row, and +inf where there is none."""
    exists = 1 - leverage > 1e3 * EPS
    return jnp.where(exists, residuals / jnp.where(exists, 1 - leverage, 1), jnp.inf)


class ScanPlan(NamedTuple):
    """How a global search covers the range."""

    size: int = 64  # the number of values
    step: float = math.inf  # it takes up to four times as many, to keep its log steps below this
    first_df: float = (
        math.inf
    )  # it goes past this df to reach `detail_df`, or while its best value lies at the end
    kinked: bool = False  # whether the scores have kinks, and so many shallow dips


class Totals(NamedTuple):
    """Sums over the data at one value. Compilation drops those that a criterion leaves unread."""

    rss: Array
    df: Array
    penalized_rss: Array | None = None
    log_det: Array | None = None  # log|BᵀWB + λP| − log|λP|₊ − log|XᵀWX|, which is 0 at λ = ∞


class Curve(ABC):
    """A fitted function, as a pytree."""

    @abstractmethod
    def __call__(self, x: Array, deriv: int) -> Array:
        """The derivative of order `deriv` at k finite points."""

    @property
    def coef(self) -> Array:
        raise AttributeError("This smoother has no basis coefficients. Use fit.predict(x_new).")

    def to_scipy(self) -> Any:
        raise TypeError("Only a spline converts to SciPy. Use fit.predict(x_new).")


@pytree
class Problem(ABC):
    """The work that no value of the tuned parameter changes.

    `Smoother.prepare` builds the part that depends on x and the weights alone, which the curves of
    a batch share. The fields from y on are filled in afterwards, for each curve.
    """

    smoother: "Smoother"  # with what it takes from the data, such as knots, filled in
    design: Design
    status: Array
    y: Any = None  # (n,), finite
    response: Any = None  # what `respond` returned
    distinct_rows: Any = None  # the number of distinct (x, y) of positive weight
    rounding: Any = None  # the RSS that rounding y would leave
    noise: Any = None  # σ² and its degrees of freedom, where they do not come from this curve's own residuals

    # What every smoother supplies.

    def respond(self, y: Array) -> Any:
        """The work that depends on y, as a pytree."""
        return None

    @abstractmethod
    def totals(self, value: Array) -> Totals: ...

    @abstractmethod
    def leverage(self, value: Array) -> Array:
        """The diagonal of L, 0 at weight 0."""

    @abstractmethod
    def curve(self, value: Array) -> Curve: ...

    @abstractmethod
    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        """se²/σ² at k points: b(x)ᵀ(BᵀWB + λP)⁻¹b(x) with a penalty, and Σ lᵢ(x)²/wᵢ without."""

    @abstractmethod
    def df_limits(self) -> tuple[Array, Array]:
        """The df of the smoothest and of the roughest fit."""

    @abstractmethod
    def log_span(self) -> tuple[Array, Array]:
        """Log values, rough then smooth, whose df lie within `DF_MARGIN` of those limits."""

    # What follows from those. An engine overrides one where it has a faster or more exact way.

    @property
    def n(self) -> Array:
        """The number of rows that the fit uses."""
        return self.design.n

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.smoother.value_shape

    def with_y(self, y: Array) -> Self:
        return dataclasses.replace(self, y=y, response=self.respond(y))

    def likelihood(self, value: Array) -> tuple[Array | None, Array | None]:
        """The last two totals, for an engine that finds them faster alone."""
        return self.totals(value)[2:]

    def fitted(self, value: Array) -> Array:
        """The curve at every row's x, whatever its weight."""
        return self.curve(value)(self.design.x, 0)

    def left_out_residuals(self, value: Array) -> Array:
        """yᵢ − f̂₋ᵢ(xᵢ), and +inf where that fit does not exist."""
        return left_out(self.y - self.fitted(value), self.leverage(value))

    def left_out_squares(self, value: Array) -> Array:
        """Σ wᵢ(yᵢ − f̂₋ᵢ(xᵢ))²."""
        weights, residuals = self.design.weights, self.each_row(type(self).left_out_residuals, value)
        return jnp.sum(weights * jnp.where(weights > 0, residuals, 0) ** 2)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        """The rows l(x), shape (k, n). A linear smoother is its own Jacobian."""
        _, pull_back = jax.vjp(lambda y: self.with_y(y).curve(value)(x, deriv), self.y)
        return map_blocks(
            lambda i: pull_back(jax.nn.one_hot(i, len(x)))[0], jnp.arange(len(x)), self.block_size
        )

    def curve_df(self, value: Array) -> Array:
        """The part of df that belongs to `curve`."""
        return self.totals(value).df

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        """A random function with the `variance`. The same key gives the same function at any points."""
        return self.with_y(self.design.draw_noise(key)).curve(value)(x, deriv)

    def debiased(self, value: Array, deriv: int) -> tuple["Problem", Array, Array]:
        """A problem and value whose curve has less bias and whose variance bounds its error, and their df.

        Smoothing the residuals too (Tukey's twicing) turns L into 2L − L². For a cubic spline that
        has 5/4 of the df, and nearly the Bayesian variance of L.
        """
        return self.twiced(value), value, 1.25 * self.curve_df(value)

    def twiced(self, value: Array) -> Self:
        """A problem with the curve of y plus its residuals."""
        fitted = self.each_row(type(self).fitted, value)
        return self.with_y(self.y + jnp.where(self.design.weights > 0, self.y - fitted, 0))

    # Hints that speed a search. The defaults suit a smoother whose scores are cheap.

    def frozen(self) -> Self:
        """The same problem for a search, which differentiates in the tuned value alone."""
        return jax.lax.stop_gradient(self)

    def for_scan(self) -> Self:
        """A frozen problem, perhaps with cheaper totals that are only good enough to locate each dip."""
        return self

    def near(self, value: Array) -> Self:
        """A frozen problem whose scores need be right only to second order about this value."""
        return self

    def rough_df(self, value: Array) -> Array:
        """df to about seven digits, for placing the rough end of a search."""
        return self.totals(value).df

    def log_guess(self, df: Array) -> Array:
        """Where to start looking for a given df."""
        rough, smooth = self.log_span()
        return (rough + smooth) / 2

    def detail_df(self) -> Array:
        """For a plan with a `first_df`: a df beyond which y shows no detail that a fit could gain by."""
        return jnp.zeros(())

    def candidates(self, df: Array) -> Array:
        """For a `stepwise` smoother, a scan's values, from the smoothest fit to past this df."""
        rough, smooth = self.log_span()
        end = jnp.clip(self.log_guess(df) - 1, rough, smooth)
        return jnp.exp(jnp.linspace(smooth, end, self.scan_plan.size))

    @property
    def scan_plan(self) -> ScanPlan:
        return ScanPlan()

    @property
    def block_size(self) -> int:
        """The number of values to score side by side, to bound the memory in use."""
        return block_length(self.design.weights.shape[-1])

    @property
    def totals_block_size(self) -> int:
        """The same, for a score that reads `totals` alone."""
        return self.block_size

    # Checks, and features that only some smoothers have.

    def advice(self, value: Array) -> Array:
        """A status that warns about a tuned value."""
        return flag(False, Status.OK)

    def misfits(self) -> Array | None:
        """For each column of x, a standard normal score that is large if the basis is too coarse along it."""
        return None

    def objection(self, value: Array) -> Array:
        """A failure status for a value that the smoother admits, but these data do not."""
        return flag(False, Status.OK)

    def explain(self, status: Status) -> str:
        """Where the cause of a status lies, to follow its message."""
        return ""

    def terms(self) -> tuple["Problem", ...]:
        """A view of each term of a sum. Unlike the other methods, it also takes a batch."""
        return ()

    def correlated(self, design: Design) -> "Problem":
        """For a penalised smoother, the same basis and penalty on this design with `links`, before `with_y`.

        Its `log_det` keeps the log|XᵀWX| of independent errors, or else `log_weights` makes up for it.
        """
        raise TypeError(f"{type(self.smoother).__name__} does not take correlated errors. Use PSpline().")

    # Shared by all.

    def each_row(self, function: Callable[[Any, Array], Array], value: Array) -> Array:
        """function(self, value), which gives a number for each row, on the devices that hold the rows."""
        design = self.design
        if design.streamed:
            raise ValueError(NO_ROWS)
        if design.row_split is None:
            return function(self, value)

        def holding(problem: Any, x: Any, weights: Any, y: Any) -> Any:
            local = dataclasses.replace(problem.design, x=x, weights=weights, row_split=None)
            return dataclasses.replace(problem, design=local, y=y)

        return design.row_split.map(
            lambda shared, own: function(holding(shared[0], *own), shared[1]),
            (holding(self, None, None, None), value),
            (design.x, design.weights, self.y),
        )

    def in_place_of(self, other: "Problem") -> Self:
        """This problem, with what the layers above have noted on another of the same data."""
        noted = ("status", "distinct_rows", "rounding", "noise")
        return dataclasses.replace(self, **{name: getattr(other, name) for name in noted})
