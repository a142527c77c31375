"""AR(1) errors, whose correlation length is chosen by REML, with λ chosen afresh at each length."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import Batches, map_pool, pool
from jaxsmooth.core.tuning import Tuning
from jaxsmooth.errors.model import ErrorModel, Findings, Solution, solutions
from jaxsmooth.inputs.arrays import as_floats, namespace
from jaxsmooth.seam import Problem, Smoother, block_size
from jaxsmooth.seam.correlation import Correlation
from jaxsmooth.seam.problem import with_y
from jaxsmooth.search import Search
from jaxsmooth.search.base import TOLERANCE, ranked
from jaxsmooth.search.criteria import CRITERIA, reml
from jaxsmooth.search.implicit import follow_root
from jaxsmooth.search.scan import refine_dips
from jaxsmooth.smoothers.several import Composite
from jaxsmooth.status import Status, flag
from jaxsmooth.support.checks import require, require_count
from jaxsmooth.support.loops import map_blocks
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.text import value_range
from jaxsmooth.trees import pytree, static, traced


@pytree
class AR1(ErrorModel):
    """Errors with the correlation ρ^|Δx|, for a penalised smoother. Gaps and uneven spacing are allowed.

    Attributes:
        rho: ρ in [0, 1), the correlation one unit of x apart, or None to have it chosen by REML.
        length: The same thing as a distance, −1/log ρ. Use it where one unit of x spans so many rows
            that ρ underflows. `fit.errors` has both.
        column: For a matrix x, the column that orders the rows. Without one, the rows of a
            `Penalized` basis count as one unit apart.
    """

    rho: Any = traced(default=None, ndim=0, kw_only=False)
    length: Any = traced(default=None, ndim=0, unit="length")
    column: int | None = static(default=None)

    needs_rows = "pairs each row with its neighbour, which sums that add in any order do not know"

    def __post_init__(self) -> None:
        if self.column is not None:
            require_count(self.column, "column", 0)

    def check(self, smoother: Smoother, tuning: Tuning) -> "AR1":
        name = type(smoother).__name__
        if not smoother.penalized:
            raise ValueError(
                f"AR1 needs a penalised smoother's likelihood, and {name} has none. Use PSpline()."
            )
        if tuning.criterion is not CRITERIA["reml"]:
            raise ValueError("Only REML can compare correlations, so AR1 needs it. Leave `criterion` out.")
        if smoother.x_ndim == 1 and self.column is not None:
            raise ValueError(f"{name} takes one variable, so AR1's `column` would be ignored. Leave it out.")
        if self.column is None and isinstance(smoother, Composite):
            raise ValueError(f"{name} takes several variables. Say which orders the rows: AR1(column=…).")

        length = None if self.length is None else as_floats(self.length, "length").copy()
        if length is not None:
            require((length >= 0) & (length < np.inf), length, "length", "It must be finite, and 0 or more.")
        if self.rho is None:
            return AR1(length=length, column=self.column)
        rho = as_floats(self.rho, "rho").copy()
        require((rho >= 0) & (rho < 1), rho, "rho", "It must lie in [0, 1). Leave it out to have it chosen.")
        xp = namespace((rho, length))
        with np.errstate(divide="ignore"):
            length = xp.asarray(-1 / xp.log(rho)) if length is None else length
            agree = xp.abs(xp.exp(-1 / length) - rho) < 1e-9
        require(agree, rho, "rho", "It disagrees with `length`. Give only one.")
        return AR1(rho, length=length, column=self.column)

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        times = tuple(self._times(batch) for batch in batches)
        orders = tuple(namespace(own).argsort(namespace(own).asarray(own)) for own in times)
        return solutions(tuning, _correlate(batches, tuning, self, times, orders))

    def _times(self, batch: Problem) -> Any:
        """Where each row lies in the order that correlates them."""
        x = batch.design.x
        if batch.smoother.x_ndim == 1:
            return x
        if self.column is None:
            return np.arange(x.shape[-2], dtype=float)[(None,) * batch.status.ndim]
        if self.column >= x.shape[-1]:
            raise ValueError(f"`column` is {self.column}, but `x` has {x.shape[-1]} columns. Count from 0.")
        return namespace(x).asarray(x)[..., self.column]


@pytree
class _Findings(Findings):
    errors: AR1
    reml_gain: Array  # by how much the score falls from that of independent errors

    def summary(self) -> list[str]:
        rho, length, gain = map(value_range, (self.errors.rho, self.errors.length, self.reml_gain))
        return [f"ρ         {rho} (length {length}), REML gain {gain} over independence"]


class _Lags(NamedTuple):
    previous: Array  # for each live row, the live row before it. Any other row has itself
    gaps: Array  # in time, from that row


def _with_lags(curve: Problem, times: Array, order: Array) -> tuple[Problem, _Lags]:
    places, live = jnp.arange(len(order)), curve.design.weights[order] > 0
    before = jnp.append(-1, jax.lax.cummax(jnp.where(live, places, -1))[:-1])
    previous = places.at[order].set(jnp.where(live & (before >= 0), order[before], order))
    gaps = times - times[previous]
    tied = flag(jnp.any((previous != places) & (gaps == 0)), Status.TIED_X)
    return replace(curve, status=jnp.maximum(curve.status, tied)), _Lags(previous, gaps)


def _at_length(curve: Problem, lags: _Lags, length: Array) -> Problem:
    """The problem with the correlation exp(−gap/length)."""
    design = curve.design
    rho = jnp.where((lags.gaps > 0) & (length > 0), jnp.exp(-lags.gaps / jnp.where(length > 0, length, 1)), 0)
    roots = jnp.where(design.weights > 0, jnp.sqrt(jnp.where(design.weights > 0, design.weights, 1)), 0)
    correlation = Correlation(lags.previous, rho, (1 - rho) * (1 + rho), roots)
    log_weights = design.log_weights - jnp.sum(jnp.log(correlation.variance))
    return with_y(
        curve.correlated(replace(design, correlation=correlation, log_weights=log_weights)), curve.y
    )


def _profile(length: Array, batches: Batches, lags: tuple, search: Search) -> Array:
    """REML at this length, and at the λ that the search then finds."""
    problem, search = pool(map_pool(_at_length, batches, lags, common=(length,)), search)
    return reml(problem, search.choose(problem, CRITERIA["reml"]).value)


@compiled()
def _correlate(batches: Batches, tuning: Tuning, *args: Any) -> tuple:
    return tuning.map_pools(_correlate_pool, batches, *args, block=block_size(batches[0]) // 128)


def _correlate_pool(batches: Batches, search: Search, errors: AR1, times: tuple, orders: tuple) -> tuple:
    """Each batch's problem and findings, at the one length that they share."""
    batches, lags = zip(*map_pool(_with_lags, batches, times, orders), strict=True)
    data, block = (batches, lags, search), min(9, block_size(pool(batches, search)[0]) // 8 or 1)

    def scores(lengths: Array) -> Array:
        return map_blocks(lambda length: _profile(length, *stop_gradient(data)), lengths, block)

    if (length := errors.length) is not None:
        independent, best = scores(jnp.stack([0, stop_gradient(length)]))
        status = flag(~((length >= 0) & (length < jnp.inf)), Status.BAD_RHO)
    else:
        # The length is eᵗ − e^lower: from independence, to where the errors are a random walk.
        gaps = jnp.concatenate([lag.gaps.ravel() for lag in lags])
        typical = jnp.sum(jnp.log(jnp.where(gaps > 0, gaps, 1))) / jnp.maximum(jnp.sum(gaps > 0), 1)
        longest = jnp.max(jnp.stack([jnp.max(jnp.sum(lag.gaps, axis=-1)) for lag in lags]))
        lower, upper = stop_gradient((typical - 2, jnp.log(longest) + 1))

        def to_length(t: Array, lower: Array) -> Array:
            return jnp.exp(lower) * jnp.expm1(t - lower)

        def condition(t: Array, lower: Array, at_bound: Array, data: tuple) -> Array:
            return jnp.where(at_bound, t, jax.jacfwd(lambda t: _profile(to_length(t, lower), *data))(t))

        grid = jnp.linspace(lower, upper, 18 if len(gaps) <= 16384 else 9)
        scanned = ranked(scores(to_length(grid, lower)))
        t, best, converged = refine_dips(lambda t: scores(to_length(t, lower)), grid, scanned)
        t = follow_root(condition, t, (lower, jnp.minimum(t - lower, upper - t) < TOLERANCE, data))
        length, independent = jnp.where(t - lower < TOLERANCE, 0, to_length(t, lower)), scanned[0]
        status = flag(~converged, Status.NOT_CONVERGED)

    def finish(curve: Problem, lags: _Lags, length: Array, gain: Array, status: Array) -> tuple:
        fitted = AR1(jnp.exp(-1 / length), length=length, column=errors.column)
        findings = _Findings(errors=fitted, reml_gain=gain)
        return replace(_at_length(curve, lags, length), status=jnp.maximum(curve.status, status)), findings

    return map_pool(finish, batches, lags, common=(length, independent - best, status))
