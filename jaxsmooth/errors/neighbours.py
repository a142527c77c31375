"""Errors that copies, ties and neighbours share: the model that the default fills in."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.pooling import Batches
from jaxsmooth.core.read import map_curves
from jaxsmooth.core.tuning import Tuning
from jaxsmooth.engines.state_space.problem import SplineProblem
from jaxsmooth.errors.averages import Averages, averaged
from jaxsmooth.errors.evidence import DOUBTS
from jaxsmooth.errors.lags import correlated, first_rows, previous_rows
from jaxsmooth.errors.model import ErrorModel, Findings, Solution, solutions
from jaxsmooth.inputs.arrays import as_batch, as_setting, may_hold, namespace
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.seam.either import Either
from jaxsmooth.smoothers.smoothing_spline import SmoothingSpline
from jaxsmooth.status import Status
from jaxsmooth.support.checks import require
from jaxsmooth.support.distinct import row_keys
from jaxsmooth.support.levels import opens_level
from jaxsmooth.support.loops import only_if
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.text import in_curves, value_range
from jaxsmooth.trees import fields_of, map_fields, pytree, traced

_RANGES = {"rho": "It must lie in [0, 1).", "tied": "It must lie in [0, 1].", "copies": "Give 1, 2, 3, …"}


@pytree
class Neighbours(ErrorModel):
    """What the default found out about a smoothing spline's errors. Pass it as `errors` to use it again.

    Where `rho` or `tied` is above 0, the curve is fitted to the mean at each distinct x.

    Attributes:
        rho: The correlation between the errors at neighbouring distinct x, however far apart they lie.
        tied: The share of their variance that rows with the same x have in common.
        copies: How many times the table holds each row.
    """

    rho: Any = traced(default=0.0, ndim=0, kw_only=False)
    tied: Any = traced(default=0.0, ndim=0, kw_only=False)
    copies: Any = traced(default=1, ndim=0, kw_only=False)

    def check(self, smoother: Smoother, tuning: Tuning) -> "Neighbours":
        if not isinstance(smoother, SmoothingSpline):
            name = type(smoother).__name__
            raise ValueError(
                f"Neighbours is for SmoothingSpline. With {name}, use AR1() or leave `errors` out."
            )
        model = map_fields(lambda name, values, _: as_setting(values, name), self)
        for name, good in model._valid().items():
            require(good, getattr(model, name), name, _RANGES[name])
        return model

    def _valid(self) -> dict[str, Any]:
        rho, tied, copies = self.rho, self.tied, self.copies
        whole = (copies >= 1) & (copies < np.inf) & (copies.round() == copies)
        return {"rho": (rho >= 0) & (rho < 1), "tied": (tied >= 0) & (tied <= 1), "copies": whole}

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        def found(batch: Problem) -> tuple[Problem, Findings]:
            model = map_fields(lambda _, values, own: as_batch(values, own, batch.status.ndim), self)
            valid = model._valid()
            bad = np.int32(Status.BAD_RHO) * ~(valid["rho"] & valid["tied"] & valid["copies"])
            batch = replace(batch, status=namespace((batch.status, bad)).maximum(batch.status, bad))
            problem, averages = model.applied(batch)
            return problem, NeighbourFindings(errors=model, averages=averages)

        return solutions(tuning, tuple(map(found, batches)))

    def applied(self, batch: Any) -> tuple[Problem, Averages | None]:
        """The batch under this model. Where the values can be seen, it is no more general than they need."""
        design, averages = batch.design, None
        if may_hold(
            lambda m, distinct, n: (m.rho + m.tied + m.copies > 1) & (distinct < n),
            self,
            design.level_count,
            design.n,
        ):
            batch, averages = _average(batch, self)
        if not may_hold(lambda rho: rho > 0, self.rho):
            return batch, averages
        either = _EitherSpline(**fields_of(batch, SplineProblem), rho=self.rho)
        return either if may_hold(lambda rho: rho == 0, self.rho) else _correlate(batch, self.rho), averages


@pytree
class NeighbourFindings(Findings):
    errors: Neighbours
    doubt: Any = None  # an index into `DOUBTS`: why errors that looked shared were taken as independent
    weighed_correlation = True

    def summary(self) -> list[str]:
        rho, tied, copies = map(np.asarray, np.broadcast_arrays(*jax.tree.leaves(self.errors)))
        doubt = np.asarray(0 if self.doubt is None else self.doubt)
        reasons = " or ".join(DOUBTS[code] for code in np.unique(doubt[doubt > 0]))
        parts = [
            (copies > 1, f"each row has {value_range(copies[copies > 1])} copies, which count as one"),
            (tied > 0, f"rows at one x share {value_range(tied[tied > 0], '.0%')} of their variance"),
            (rho > 0, f"correlated, with ρ {value_range(rho[rho > 0], '.3g')} between neighbours"),
            (doubt > 0, f"perhaps correlated, but {reasons}. If that is noise, pass errors=js.AR1()"),
        ]
        said = [in_curves(own) + text for own, text in parts if own.any()]
        return ["errors    " + ("; ".join(said) or "independent")]


def in_rank_order(curve: Problem, rho: Array) -> Problem:
    """The problem of ascending x without ties, with this correlation between neighbours."""
    return correlated(curve, previous_rows(curve.design.weights > 0, jnp.arange(len(curve.y))), rho)


@pytree
class _EitherSpline(SplineProblem, Either):
    rho: Array

    @property
    def switched(self) -> Array:
        return self.rho > 0

    def usual(self) -> Problem:
        return SplineProblem(**fields_of(self, SplineProblem))

    def other(self) -> Problem:
        return in_rank_order(self.usual(), self.rho)


@compiled()
def _correlate(batch: Problem, rho: Array) -> Problem:
    return map_curves(in_rank_order, batch, rho)


@compiled()
def _average(batch: Problem, model: Neighbours) -> tuple[Problem, Averages]:
    def one(curve: Problem, model: Neighbours) -> tuple[Problem, Averages]:
        places, by_x = jnp.arange(len(curve.y)), model.rho + model.tied > 0
        at_x = first_rows(opens_level(curve.design.x, curve.design.weights > 0), places)
        heads = jnp.where(by_x, at_x, places)
        heads = only_if(~by_x & (model.copies > 1), lambda: _first_copies(curve, model.copies), heads)
        return averaged(curve, heads, model.tied, model.copies)

    return map_curves(one, batch, model)


def _ranks_among_copies(curve: Problem) -> tuple[Array, Array]:
    """An order that puts the copies of a row together, and how many of its copies come before each row."""
    design, places = curve.design, jnp.arange(len(curve.y))
    keys = row_keys(jnp, jnp.column_stack([design.x, design.weights]), curve.y)
    order = jnp.argsort(keys)
    keys = keys[order]
    return order, places - first_rows(jnp.append(True, keys[1:] != keys[:-1]), places)


def _first_copies(curve: Problem, copies: Array) -> Array:
    order, ranks = _ranks_among_copies(curve)
    return first_rows(jnp.zeros(len(order), bool).at[order].set(ranks % copies == 0), order)


@compiled()
def count_copies(batch: Problem) -> Array:
    """For each curve, the greatest common divisor of the numbers of times that it holds each row."""

    def count(curve: Problem) -> Array:
        order, ranks = _ranks_among_copies(curve)
        is_last = jnp.append(ranks[1:] == 0, True) & (curve.design.weights[order] > 0)
        counts = jnp.where(is_last, ranks + 1, 0)

        def euclid(divisor: Array) -> Array:
            return jnp.gcd(divisor, jnp.max(counts % divisor))

        return jax.lax.while_loop(lambda d: jnp.any(counts % d > 0), euclid, jnp.maximum(jnp.max(counts), 1))

    def one(curve: Problem) -> Array:
        y = jnp.where(curve.design.weights > 0, curve.y, jnp.nan)
        # A few doses with yes-or-no outcomes often come in round numbers.
        varied = jnp.any((y > jnp.nanmin(y)) & (y < jnp.nanmax(y))) | (curve.distinct_rows >= 50)
        return only_if(
            varied & may_have_copies(curve.distinct_rows, curve.n), lambda: count(curve), jnp.array(1)
        )

    return map_curves(one, jax.lax.stop_gradient(batch))


def may_have_copies(distinct_rows: Any, n: Any) -> Any:
    """A handful of distinct rows would have a common divisor by chance."""
    return (2 * distinct_rows <= n) & (distinct_rows >= 5)
