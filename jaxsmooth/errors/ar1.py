"""AR(1) errors, whose correlation length is chosen by REML, with λ chosen afresh at each length."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import Batches, map_pool, pool
from jaxsmooth.core.read import map_curves
from jaxsmooth.core.tuning import Tuning
from jaxsmooth.errors.averages import Averages, averaged
from jaxsmooth.errors.lags import correlated, first_rows, previous_rows
from jaxsmooth.errors.model import ErrorModel, Findings, Solution, solutions
from jaxsmooth.inputs.arrays import as_batch, as_setting, is_traced, may_hold, namespace
from jaxsmooth.inputs.groups import read_labels
from jaxsmooth.seam import Problem, Smoother, block_size
from jaxsmooth.seam.scoring import relaxed, search_work
from jaxsmooth.search import Search
from jaxsmooth.search.base import TOLERANCE, ranked
from jaxsmooth.search.criteria import CRITERIA, reml
from jaxsmooth.search.implicit import follow_root
from jaxsmooth.search.scan import refine_dips
from jaxsmooth.smoothers.several import Composite
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.checks import require, require_count
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.loops import map_blocks
from jaxsmooth.support.numerics import ratio
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.text import value_range
from jaxsmooth.trees import pytree, select, static, traced

_FLOORS = np.array([0, 1 / 4, 1])  # that are tried, as shares of the mean gap
_FLOOR_COST = 8.0  # by how much REML must fall for one to be taken


@pytree
class AR1(ErrorModel):
    """Errors with the correlation ρ^|Δx|, for a penalised smoother. Gaps, ties and uneven x are allowed.

    Attributes:
        rho: ρ in [0, 1), the correlation one unit of x apart, or None to have it chosen by REML.
        length: The same thing as a distance, −1/log ρ. Use it where one unit of x spans so many rows
            that ρ underflows. `fit.errors` has both.
        floor: Neighbours that are closer than this count as this far apart. By default it is 0, unless
            REML finds that close readings differ more than ρ allows.
        column: For a matrix x, the column that orders the rows, by place or name. Without one, the rows of a
            `Penalized` basis count as one unit apart.
        by: A label for each row, where several independent series share the curve and ρ.
    """

    rho: Any = traced(default=None, ndim=0, kw_only=False)
    length: Any = traced(default=None, ndim=0, unit="length")
    floor: Any = traced(default=None, ndim=0, unit="length")
    column: Any = static(default=None)
    by: Any = traced(default=None, ndim=1)

    needs_rows = "pairs each row with its neighbour, which sums that add in any order do not know"

    def __post_init__(self) -> None:
        if not isinstance(self.column, str | None):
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
        if isinstance(self.column, str):
            raise ValueError(
                f"`column` is {self.column!r}, but the columns of `x` have no names. Count from 0."
            )
        if self.column is None and isinstance(smoother, Composite):
            raise ValueError(f"{name} takes several variables. Say which orders the rows: AR1(column=…).")
        if self.by is not None and smoother.sorts:
            raise ValueError(f"{name} follows one series, so AR1 cannot take `by`. Use PSpline().")

        length, floor = _read_distance(self.length, "length"), _read_distance(self.floor, "floor")
        checked = replace(self, length=length, floor=floor, by=_read_series(self.by))
        if self.rho is None:
            return checked
        rho = as_setting(self.rho, "rho")
        require((rho >= 0) & (rho < 1), rho, "rho", "It must lie in [0, 1). Leave it out to have it chosen.")
        xp = namespace((rho, length))
        with np.errstate(divide="ignore"):
            length = xp.asarray(-1 / xp.log(rho)) if length is None else length
            agree = xp.abs(xp.exp(-1 / length) - rho) < 1e-9
        require(agree, rho, "rho", "It disagrees with `length`. Give only one.")
        return replace(checked, rho=rho, length=length)

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        labels = self.by or [None] * len(batches)
        labels = [
            by if by is None else as_batch(by, 1, b.status.ndim)
            for b, by in zip(batches, labels, strict=True)
        ]
        batches, chains, averages = zip(*map(self._chain, batches, labels), strict=True)
        found = _correlate(batches, tuning, replace(self, by=None), chains)
        found = tuple(
            (problem, replace(own, errors=replace(own.errors, by=by), averages=rows))
            for (problem, own), by, rows in zip(found, labels, averages, strict=True)
        )
        return solutions(tuning, found)

    def _chain(self, batch: Problem, by: Any) -> tuple[Problem, "_Chain", Averages | None]:
        """The order that correlates the rows. Those of one series that have the same x are averaged."""
        design, xp = batch.design, namespace((batch.design.x, by))
        x, size = xp.asarray(design.x), design.weights.shape[-1]
        if batch.smoother.x_ndim == 1:
            keys = [x]
        elif self.column is None:
            keys = [as_batch(np.arange(size, dtype=float), 1, batch.status.ndim)]
        elif self.column < x.shape[-1]:  # the other columns break ties, so that the rows' order does not
            keys = [x[..., j] for j in range(x.shape[-1]) if j != self.column] + [x[..., self.column]]
        else:
            raise ValueError(f"`column` is {self.column}, but `x` has {x.shape[-1]} columns. Count from 0.")
        times = keys[-1]
        if by is not None:
            by = xp.pad(by, [(0, 0)] * (by.ndim - 1) + [(0, size - by.shape[-1])])
        stacked = xp.stack(xp.broadcast_arrays(*keys, *([] if by is None else [by])))
        chain = _Chain(times, by, xp.lexsort(stacked))
        if not may_hold(lambda distinct, n: distinct < n, design.level_count, design.n):
            return batch, chain, None
        batch, averages = _average_ties(batch, xp.moveaxis(stacked, 0, -1), chain.order)
        return batch, chain, averages


def _read_distance(value: Any, name: str) -> Any:
    if value is not None:
        value = as_setting(value, name)
        require((value >= 0) & (value < np.inf), value, name, "It must be finite, and 0 or more.")
    return value


def _read_series(labels: Any) -> Any:
    """A number for each row's series."""
    if labels is None or is_traced(labels) or isinstance(labels, Array):
        return labels
    if not hasattr(labels, "__len__") or isinstance(labels, str):
        raise TypeError(f"`by` is {labels!r}. Give a column, with the label of each row's series.")
    codes = read_labels(labels, len(labels), "by")[1]
    require(codes >= 0, np.where(codes >= 0, codes, np.nan), "by", "Give every row a label, or drop it.")
    return codes


@pytree
class _Findings(Findings):
    errors: AR1
    neighbours: Array  # ρ across the median gap
    reml_gain: Array  # by how much the score falls from that of independent errors
    weighed_correlation = True

    def summary(self) -> list[str]:
        rho, gain = value_range(self.neighbours, ".3g"), value_range(self.reml_gain)
        return [f"errors    AR(1) with ρ {rho} between neighbours, REML gain {gain} over independence"]


class _Chain(NamedTuple):
    times: Array
    series: Array | None
    order: Array


class _Lags(NamedTuple):
    previous: Array  # for each live row, the live row before it in its series. Any other row has itself
    gaps: Array  # in time, from that row

    @property
    def linked(self) -> Array:
        return self.previous != jnp.broadcast_to(jnp.arange(self.gaps.shape[-1]), self.previous.shape)


@compiled()
def _average_ties(batch: Problem, keys: Array, order: Array) -> tuple[Problem, Averages]:
    def one(curve: Problem, keys: Array, order: Array) -> tuple[Problem, Averages]:
        live = curve.design.weights > 0
        previous = previous_rows(live, order)
        opens = (previous == jnp.arange(len(live))) | jnp.any(keys != keys[previous], axis=1)
        return averaged(curve, first_rows(live & opens, order))

    return map_curves(one, batch, keys, order)


def _lags(curve: Problem, chain: _Chain) -> _Lags:
    previous = previous_rows(curve.design.weights > 0, chain.order)
    if chain.series is not None:
        previous = jnp.where(chain.series == chain.series[previous], previous, jnp.arange(len(previous)))
    return _Lags(previous, chain.times - chain.times[previous])


def _rho(gaps: Array, length: Array, floor: Array) -> Array:
    gaps = jnp.where(gaps < floor, floor, gaps)
    return jnp.where((gaps > 0) & (length > 0), jnp.exp(-gaps / jnp.where(length > 0, length, 1)), 0)


def _at_length(curve: Problem, lags: _Lags, length: Array, floor: Array) -> Problem:
    return correlated(curve, lags.previous, _rho(lags.gaps, length, floor))


def _profile(length: Array, floor: Array, batches: Batches, lags: tuple, search: Search) -> Array:
    """REML at this length, and at the λ that the search then finds."""
    problem, search = pool(map_pool(_at_length, batches, lags, common=(length, floor)), search)
    return reml(problem, search.choose(relaxed(problem), CRITERIA["reml"]).value)


class _Found(NamedTuple):
    """The best length at one floor. It is eᵗ − e^lower: from independence to a random walk."""

    score: Array
    independent: Array  # the score at length 0
    floor: Array
    t: Array
    lower: Array
    upper: Array
    converged: Array


def _to_length(t: Array, lower: Array) -> Array:
    return jnp.exp(lower) * jnp.expm1(t - lower)


def _search(errors: AR1, batches: Batches, lags: tuple, search: Search) -> _Found:
    """The best of the floors that could matter. Without a close pair of rows, that is just 0."""
    gaps, linked = (
        jnp.concatenate([getattr(lag, name).ravel() for lag in lags]) for name in ("gaps", "linked")
    )
    mean, least = ratio(jnp.sum(gaps), jnp.sum(linked)), jnp.min(gaps, where=linked, initial=jnp.inf)
    room = block_size(pool(batches, search)[0])
    block, zero = min(9, (room // 8 or 1) if on_cpu() else 2 * room), jnp.zeros(())

    def at_floor(floor: Array) -> _Found:
        def scores(lengths: Array) -> Array:
            return map_blocks(lambda length: _profile(length, floor, batches, lags, search), lengths, block)

        if errors.length is not None:
            independent, best = scores(jnp.stack([0, errors.length]))
            return _Found(best, independent, floor, zero, zero, zero, jnp.array(True))
        floored = jnp.where(linked, jnp.maximum(gaps, floor), 0)
        lower = ratio(jnp.sum(jnp.log(jnp.where(floored > 0, floored, 1))), jnp.sum(floored > 0)) - 2
        longest = jnp.max(jnp.stack([jnp.max(jnp.sum(lag.gaps, axis=-1)) for lag in lags]))
        upper = jnp.maximum(jnp.log(longest) + 1, lower + 1)
        grid = jnp.linspace(lower, upper, 18 if len(gaps) <= 16384 else 9)
        scanned = ranked(scores(_to_length(grid, lower)))
        t, best, converged = refine_dips(lambda t: scores(_to_length(t, lower)), grid, scanned)
        return _Found(best, scanned[0], floor, t, lower, upper, converged)

    if errors.floor is not None:
        return at_floor(errors.floor)
    first, stop = jnp.where(least > 0, 0, 1), jnp.where(least <= _FLOORS[1] * mean, len(_FLOORS), 1)

    def improve(index: Array, best: _Found) -> _Found:
        found = at_floor(mean * jnp.asarray(_FLOORS)[index])
        return select(
            (index == first) | (found.score + _FLOOR_COST * (best.floor == 0) < best.score), found, best
        )

    return jax.lax.fori_loop(first, stop, improve, _Found._make([*[zero] * 6, jnp.array(True)]))


@compiled(work=lambda batches, *_: 512 * sum(map(search_work, batches)))
def _correlate(batches: Batches, tuning: Tuning, *args: Any) -> tuple:
    return tuning.map_pools(_correlate_pool, batches, *args, block=block_size(batches[0]) // 128)


def _correlate_pool(batches: Batches, search: Search, errors: AR1, chains: tuple) -> tuple:
    """Each batch's problem and findings, at the one length that they share."""
    lags = map_pool(_lags, batches, chains)
    found = _search(*stop_gradient((errors, batches, lags, search)))
    floor = found.floor if errors.floor is None else errors.floor

    def condition(t: Array, lower: Array, at_bound: Array, data: tuple) -> Array:
        return jnp.where(at_bound, t, jax.jacfwd(lambda t: _profile(_to_length(t, lower), *data))(t))

    if (length := errors.length) is None:
        t, lower = found.t, found.lower
        at_bound = jnp.minimum(t - lower, found.upper - t) < TOLERANCE
        t = follow_root(condition, t, (lower, at_bound, (floor, batches, lags, search)))
        length = jnp.where(t - lower < TOLERANCE, 0, _to_length(t, lower))
    valid = (length >= 0) & (length < jnp.inf) & (floor >= 0)
    status = jnp.maximum(flag(~found.converged, Status.NOT_CONVERGED), flag(~valid, Status.BAD_RHO))

    def finish(curve: Problem, lags: _Lags, length: Array, floor: Array, gain: Array, status: Array) -> tuple:
        fitted = AR1(jnp.exp(-1 / length), length=length, floor=floor, column=errors.column)
        stride = 1 + 2 * (len(lags.gaps) // 16384)  # some thousands of gaps give the median
        some = jnp.roll(jnp.where(lags.linked, lags.gaps, jnp.nan), -jnp.argmax(lags.linked))[::stride]
        findings = _Findings(
            errors=fitted, neighbours=_rho(jnp.nanmedian(some), length, floor), reml_gain=gain
        )
        tied = flag(jnp.any(lags.linked & (lags.gaps == 0)) & (floor == 0), Status.TIED_X)
        problem = _at_length(curve, lags, length, floor)
        return replace(problem, status=worst(problem.status, status, tied)), findings

    return map_pool(finish, batches, lags, common=(length, floor, found.independent - found.score, status))
