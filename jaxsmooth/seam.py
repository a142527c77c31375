"""What a smoother supplies. Criteria, searches, results and batching know only this.

Everything here is written for one curve, as pure JAX; the layers above map it over batches.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.devices import Split
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import Several, block_length, map_blocks, pytree, static

EPS = float(jnp.finfo("float64").eps)
# The ends of a search lie this close, in df, to the smoothest and the roughest possible fit.
DF_MARGIN = 1e-3
NO_ROWS = (
    "A streamed fit keeps no rows, so it has no `fitted`, `residuals`, `leverage`, `cv` or `matrix`. "
    "Call fit.predict on each chunk's x, or use `gcv`."
)


def rounding_of(squares: Array) -> Array:
    """The RSS that rounding y would leave, from Σ wy²."""
    return jax.lax.stop_gradient((16 * EPS) ** 2 * squares + 1e-290)


@pytree
class Design:
    """Where the data lie and how much each row counts. Padding and missing rows have weight 0."""

    x: Array  # (n,) or (n, p), finite, and ascending if the smoother `sorts`
    weights: Array  # (n,)
    # (n,): the distinct x of positive weight, ascending, then +inf. For a matrix x it is (p, n) if the
    # smoother works `by_column`, and else empty.
    levels: Array
    level_count: Array
    n: Array  # rows with positive weight
    mean_weight: Any = 1.0  # over those rows
    log_weights: Any = 0.0  # Σ log wᵢ over those rows
    curves: int = static(default=1)  # in the batch: many curves need no parallelism within each
    known_scale: bool = static(default=False)  # whether the weights are exactly 1/variance, so σ² = 1
    links: Any = None  # `Links`, if the errors are correlated
    sums: Any = None  # a root of BᵀWB, and BᵀWB, where the rows are mere stand-ins
    streamed: bool = static(default=False)  # if so, x holds only its least and greatest value, at weight 0
    curve_split: Split | None = static(default=None)  # how the batch's first axis is spread over devices
    row_split: Split | None = static(default=None)  # or how the rows are

    @property
    def plain_errors(self) -> bool:
        """Whether the errors are independent, with a variance left to estimate from the rows."""
        return not self.known_scale and not self.streamed and self.links is None

    def weigh(self, values: Array) -> Array:
        """W values."""
        return self.weights * values if self.links is None else self.links.weigh(values)

    def squares(self, values: Array) -> Array:
        """valuesᵀ W values."""
        return jnp.sum(self.weights * values**2 if self.links is None else self.links.whiten(values) ** 2)

    def draw_noise(self, key: Array) -> Array:
        """Errors with σ² = 1."""
        return jax.random.normal(key, self.weights.shape) / jnp.sqrt(
            jnp.where(self.weights > 0, self.weights, 1)
        )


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

    def respond(self, y: Array) -> Any:
        """The work that depends on y, as a pytree."""
        return None

    @abstractmethod
    def totals(self, value: Array) -> Totals: ...

    def likelihood(self, value: Array) -> tuple[Array | None, Array | None]:
        """The last two totals, for an engine that finds them faster alone."""
        return self.totals(value)[2:]

    def rough_df(self, value: Array) -> Array:
        """df to about seven digits, for placing the rough end of a search."""
        return self.totals(value).df

    @abstractmethod
    def leverage(self, value: Array) -> Array:
        """The diagonal of L, 0 at weight 0."""

    @abstractmethod
    def curve(self, value: Array) -> Curve: ...

    @abstractmethod
    def df_limits(self) -> tuple[Array, Array]:
        """The df of the smoothest and of the roughest fit."""

    @abstractmethod
    def log_span(self) -> tuple[Array, Array]:
        """Log values, rough then smooth, whose df lie within `DF_MARGIN` of those limits."""

    def log_guess(self, df: Array) -> Array:
        """Where to start looking for a given df."""
        rough, smooth = self.log_span()
        return (rough + smooth) / 2

    def candidates(self, df: Array) -> Array:
        """For a `stepwise` smoother, `scan_size` values from the smoothest fit to past this df."""
        rough, smooth = self.log_span()
        return jnp.exp(jnp.linspace(smooth, jnp.clip(self.log_guess(df) - 1, rough, smooth), self.scan_size))

    def fitted(self, value: Array) -> Array:
        """The curve at every row's x, whatever its weight."""
        return self.curve(value)(self.design.x, 0)

    def left_out_residuals(self, value: Array) -> Array:
        """yᵢ − f̂₋ᵢ(xᵢ), and +inf where that fit does not exist."""
        slack = 1 - self.leverage(value)
        exists = slack > 1e3 * EPS
        return jnp.where(exists, (self.y - self.fitted(value)) / jnp.where(exists, slack, 1), jnp.inf)

    def left_out_squares(self, value: Array) -> Array:
        """Σ wᵢ(yᵢ − f̂₋ᵢ(xᵢ))²."""
        weights, residuals = self.design.weights, self.each_row(type(self).left_out_residuals, value)
        return jnp.sum(weights * jnp.where(weights > 0, residuals, 0) ** 2)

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

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        """The rows l(x), shape (k, n). A linear smoother is its own Jacobian."""
        _, pull_back = jax.vjp(lambda y: self.with_y(y).curve(value)(x, deriv), self.y)
        return map_blocks(
            lambda i: pull_back(jax.nn.one_hot(i, len(x)))[0], jnp.arange(len(x)), self.block_size
        )

    @abstractmethod
    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        """se²/σ² at k points: b(x)ᵀ(BᵀWB + λP)⁻¹b(x) with a penalty, and Σ lᵢ(x)²/wᵢ without."""

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        """A random function with that variance. The same key gives the same function at any points."""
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

    def curve_df(self, value: Array) -> Array:
        """The part of df that belongs to `curve`."""
        return self.totals(value).df

    def correlated(self, design: Design) -> "Problem":
        """For a penalised smoother, the same basis and penalty on this design with `links`, before `with_y`.

        Its `log_det` keeps the log|XᵀWX| of independent errors, or else `log_weights` makes up for it.
        """
        raise NotImplementedError

    def with_y(self, y: Array) -> Self:
        return dataclasses.replace(self, y=y, response=self.respond(y))

    def frozen(self) -> Self:
        """The same problem for a search, which differentiates in the tuned value alone."""
        return jax.lax.stop_gradient(self)

    def near(self, value: Array) -> Self:
        """A frozen problem whose scores need be right only to second order about this value."""
        return self

    def terms(self) -> tuple["Problem", ...]:
        """A view of each term of a sum. Unlike the other methods, it also takes a batch."""
        raise AttributeError(f"{type(self.smoother).__name__} has no terms. Only Additive does.")

    def explain(self, status: Status) -> str:
        """Where the cause of a status lies, to follow its message."""
        return ""

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.smoother.value_shape

    def for_scan(self) -> Self:
        """A frozen problem, perhaps with cheaper totals that are only good enough to locate each dip."""
        return self

    def advice(self, value: Array) -> Array:
        """A status that warns about a tuned value."""
        return flag(False, Status.OK)

    def objection(self, value: Array) -> Array:
        """A failure status for a value that the smoother admits, but these data do not."""
        return flag(False, Status.OK)

    @property
    def n(self) -> Array:
        """The number of rows that the fit uses."""
        return self.design.n

    @property
    def first_scan_df(self) -> float:
        """Where rough fits are costly, a scan goes past this df only while its best value lies there."""
        return math.inf

    @property
    def scan_size(self) -> int:
        """The number of values that a global search scans."""
        return 64

    @property
    def scan_step(self) -> float:
        """If finite, a scan takes up to four times as many values to keep its log steps below this."""
        return math.inf

    @property
    def block_size(self) -> int:
        """The number of values to score side by side, to bound the memory in use."""
        return block_length(self.design.weights.shape[-1])

    @property
    def totals_block_size(self) -> int:
        """The same, for a score that reads `totals` alone."""
        return self.block_size


class Smoother(ABC):
    """What the user chooses. Subclasses are `pytree`s whose arrays are `traced` fields."""

    tuned: ClassVar[str]  # the field that a search fills in
    penalized: ClassVar[bool] = False  # whether its problems give the likelihood terms
    sorts: ClassVar[bool] = False  # whether it needs x in ascending order
    whole: ClassVar[bool] = False  # whether its values are whole numbers
    x_ndim: ClassVar[int] = 1
    by_column: ClassVar[bool] = False  # whether it needs the levels of each column of a matrix x
    valid_values: ClassVar[str] = "It must be 0 or more."

    def admits(self, value: Any) -> Any:
        """Where `value` is valid, for NumPy and JAX arrays alike."""
        return value >= 0

    def with_room_for(self, values: np.ndarray) -> Self:
        """The smoother with any static size raised to hold these values, which the user gave."""
        return self

    def check_columns(self, count: int) -> None:
        """Raise unless the smoother takes a matrix x with this many columns."""
        raise NotImplementedError

    @abstractmethod
    def prepare(self, design: Design) -> Problem: ...

    def prepare_alone(self, design: Design, y: Array) -> Problem | None:
        """For one of many curves with a design each: a problem, with its y, whose totals come cheaper."""
        return None

    def outline(self, origin: Array | None) -> tuple[Self, Array]:
        """For a stream: the smoother on a basis that needs no data, and stand-in rows of x that cover it.

        Their columns ascend, and the last row gets weight 0. `origin` is a row of the real x, if known.
        """
        raise TypeError(
            f"{type(self).__name__} needs all the rows at once. "
            "Use PSpline, Additive or Tensor with `bounds`, or Penalized."
        )

    @property
    def is_outlined(self) -> bool:
        """Whether `outline` gives the basis that `prepare` would, whatever the data."""
        return False

    @property
    def stepwise(self) -> bool:
        """Whether its scores are step functions of the value."""
        return self.whole

    @property
    def max_deriv(self) -> int | tuple[int, ...]:
        return 0

    @property
    def value(self) -> Any:
        return getattr(self, self.tuned)

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of one curve's value: (), or (J,) where several are tuned together."""
        return ()

    def with_value(self, value: Any) -> Self:
        return dataclasses.replace(self, **{self.tuned: value})  # type: ignore[type-var]

    def __repr__(self) -> str:
        """The call that builds it, without defaults, and with large arrays given by shape."""

        def show(value: Any) -> str:
            if isinstance(value, Several):
                return f"[{', '.join(map(show, value))}]"
            if not isinstance(value, Array | np.ndarray) or isinstance(value, jax.core.Tracer):
                return repr(value)
            if value.size > 4:
                return f"<array {value.shape}>"
            return np.array2string(np.asarray(value), separator=", ", formatter={"all": "{:.6g}".format})

        fields = [(f, getattr(self, f.name)) for f in dataclasses.fields(self)]  # type: ignore[arg-type]
        shown = [f"{f.name}={show(v)}" for f, v in fields if v is not None and repr(v) != repr(f.default)]
        return f"{type(self).__name__}({', '.join(shown)})"
