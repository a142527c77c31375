"""Local regression on each point's nearest neighbours."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.dense import kernels
from jaxsmooth.dense.local import rows_in_span
from jaxsmooth.engines.local import neighbours, walk
from jaxsmooth.engines.local.exact import Widths
from jaxsmooth.engines.local.neighbours import Windows
from jaxsmooth.engines.local.problem import LocalProblem, exact_at_rows, prepare
from jaxsmooth.seam import Design, Problem, ScanPlan, Smoother, Totals
from jaxsmooth.seam.problem import left_out, live_squares
from jaxsmooth.status import Status, flag
from jaxsmooth.support.checks import require_count
from jaxsmooth.support.loops import block_length, only_if
from jaxsmooth.trees import fields_of, pytree, static, traced

_TRICUBE = kernels.named("tricube")
_VALID = "It is a share of the rows, above 0 and up to 1. Leave it out to have it chosen."


@pytree
class Loess(Smoother):
    """R's `loess(surface="direct")` in one variable: a local polynomial whose window follows the data.

    At each x, a tricube reaches to the q-th nearest row, for q = ⌊n × span + 10⁻⁵⌋. Derivatives are those of
    that local polynomial.

    Attributes:
        span: The share of the rows in each window, above 0 and up to 1, or None to have it chosen.
        degree: 0, 1 or 2. `lowess` has 1.
    """

    span: Any = traced(default=None, ndim=0, valid=_VALID)
    degree: int = static(default=2)

    tuned: ClassVar[str] = "span"
    sorts: ClassVar[bool] = True
    stepwise = True

    def __post_init__(self) -> None:
        require_count(self.degree, "degree", 0, 2, "For more, use LocalPolynomial.")

    def admits(self, value: Any) -> Any:
        return (value > 0) & (value <= 1)

    @property
    def max_deriv(self) -> int:
        return self.degree

    def prepare(self, design: Design) -> Problem:
        local, live = prepare(self, design, _TRICUBE, int(self.degree)), design.weights > 0
        own, places = jnp.arange(len(live), dtype="int32"), jnp.cumsum(live, dtype="int32") - live
        order = jnp.zeros_like(own).at[jnp.where(live, places, len(own))].set(own, mode="drop")
        order = order[jnp.minimum(own, design.n - 1)]
        fewest = _fewest_rows(stop_gradient(design), stop_gradient(design.x[order]), self.degree)
        return LoessProblem(**fields_of(local, LocalProblem), order=order, places=places, fewest=fewest)


def _fewest_rows(design: Design, x: Array, degree: int) -> Array:
    """The least q at which every row's window gives weight to degree + 1 distinct x."""
    count, levels = design.level_count, jnp.minimum(design.levels, x[-1])
    index = jnp.minimum(jnp.arange(len(levels)), count - 1)
    window = kernels.window(_TRICUBE, degree, jnp.ones(()), design.levels, count, levels, index=index)
    reach = jnp.abs(window.nearest[-1] - levels) + kernels.edge_tolerance(x[0], x[-1])
    rows = jnp.minimum(jnp.searchsorted(x, levels + reach, "right"), design.n)
    return jnp.max(rows - jnp.searchsorted(x, levels - reach)) + 1


@pytree
class LoessProblem(LocalProblem):
    order: Array  # (n,): the rows of positive weight, and then repeats of the last
    places: Array  # (n,): how many of them come before each row
    fewest: Array

    def _windows(self, span: Array) -> Windows:
        return Windows(self.design.x[self.order], self.n, rows_in_span(self.n, span))

    def widths(self, value: Array) -> Widths:
        return self._windows(value).reach

    def _is_too_small(self, span: Array) -> Array:
        return rows_in_span(self.n, span) < self.fewest

    def objection(self, value: Array) -> Array:
        return flag(self._is_too_small(value), Status.SPAN_TOO_SMALL)

    def _fast_at_rows(self, span: Array) -> tuple[Array, Array]:
        """From running sums, and from the tree where those lose digits."""
        x, weights, windows = self.design.x, self.design.weights, self._windows(span)
        live = jnp.where(jnp.arange(len(x)) < self.n, weights[self.order], 0)
        *found, trusted = neighbours.fit(windows, live, self.centred[self.order], self.degree, x, self.places)
        wanted = ~trusted & ~self._is_too_small(span) & (jnp.diff(x, prepend=-jnp.inf) > 0)

        def mended() -> list[Array]:
            again = walk.at_some(self.response.tree, windows.reach, x, wanted)  # a tie takes the last result
            mends = wanted[jnp.searchsorted(x, x)]
            return [jnp.where(mends, *pair) for pair in zip(again, found, strict=True)]

        fitted, gain = only_if(jnp.any(wanted), mended, found)
        return fitted, weights * gain

    def _at_rows(self, span: Array) -> tuple[Array, Array]:
        """The centred fit and the leverage."""
        fitted, leverage = self._either(
            LoessProblem._fast_at_rows, lambda *own: exact_at_rows(*own)[:2], span
        )
        return fitted, jnp.where(self.design.weights > 0, leverage, 0)

    def _squares(self, residuals: Array, span: Array) -> Array:
        """No search takes a span that is too small."""
        squares = live_squares(self.design.weights, residuals)
        return jnp.where(self._is_too_small(span), jnp.inf, squares)

    def totals(self, value: Array) -> Totals:
        fitted, leverage = self._at_rows(value)
        df = jnp.where(self._is_too_small(value), self.design.level_count, jnp.sum(leverage))
        return Totals(self._squares(self.centred - fitted, value), df)

    def leverage(self, value: Array) -> Array:
        return self._at_rows(value)[1]

    def left_out_squares(self, value: Array) -> Array:
        """Each window stays as it is when its own row is left out."""
        fitted, leverage = self._at_rows(value)
        return self._squares(left_out(self.centred - fitted, leverage), value)

    def fitted(self, value: Array) -> Array:
        return super().fitted(value) if self.is_small else self._at_rows(value)[0] + self.response.offset

    def log_span(self) -> tuple[Array, Array]:
        return jnp.log(jnp.minimum(self.fewest / self.n, 1)), jnp.zeros(())

    def candidates(self, df: Array) -> Array:
        size = self.scan_plan.size
        if self.is_small:  # every count of rows, since the scores are jagged
            return jnp.minimum(jnp.maximum(self.n - jnp.arange(size), self.fewest) / self.n, 1)
        return jnp.exp(jnp.linspace(0, self.log_span()[0], size))

    def for_scan(self) -> Self:
        return self

    @property
    def scan_plan(self) -> ScanPlan:
        rows = self.order.shape[-1]
        if self.is_small:
            return super().scan_plan._replace(size=rows)
        return ScanPlan(32, block=block_length(64 * rows), row_cost=32, zooms=1)
