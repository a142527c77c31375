"""Errors with outliers: weights that set them aside, found by refitting in a compiled loop."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import Batches, map_pool, pool
from jaxsmooth.core.tuning import Tuning, choose, searches_at_once
from jaxsmooth.errors import outliers
from jaxsmooth.errors.model import Adjusted, ErrorModel, Findings, Independent, Solution, solutions
from jaxsmooth.errors.outliers import Series
from jaxsmooth.seam import Problem, block_size
from jaxsmooth.seam.problem import reweight
from jaxsmooth.seam.scoring import search_work
from jaxsmooth.search import Search
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.status import FIRST_FAILURE, Status, flag
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.loops import only_if
from jaxsmooth.support.numerics import roots_of
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.text import value_range
from jaxsmooth.trees import pytree

# The first steps use one scale, since outliers that still drag the fit would widen a local one.
_STRICT_STEPS, _FREE_STEPS, _MAX_STEPS = 6, 10, 100
_TOLERANCE, _SETTLED = 1e-7, 1e-3  # the change in a share that ends the loop, and that is too small to matter
_MANY = 0.15  # of the rows: more than this are hardly outliers


@pytree
class Robust(ErrorModel):
    """Errors with outliers, for any smoother.

    A row, or a run of rows with a jump at each end, loses weight once its residual passes 2.5 local s.d.,
    and has none beyond 5. The weights, the scale and the amount of smoothing are found together.
    """

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        return solutions(tuning, set_aside(batches, tuning))

    def stages(self) -> list[ErrorModel]:
        # On too coarse a basis a real peak could be set aside, and then nothing would ask for a finer one.
        return [Independent(), self]


@pytree
class _Findings(Findings):
    kept: Array
    settled: Array

    def summary(self) -> list[str]:
        count = value_range(np.sum(np.asarray(self.kept) < 0.5, axis=-1), ",")
        return [f"set aside {count} {'row' if count == '1' else 'rows'}"]

    def advice(self, status: Status) -> str | None:
        if status != Status.NOT_CONVERGED or np.all(self.settled):
            return None
        return (
            "The weights of Robust() did not settle, so some rows are neither clearly outliers nor clearly "
            "not. Give `df` to hold the smoothing still, or set those rows to NaN and leave `errors` out."
        )


@compiled(work=lambda batches, _: 64 * sum(map(search_work, batches)))
def set_aside(batches: Batches, tuning: Tuning) -> Adjusted:
    block = min(block_size(batches[0]), searches_at_once(batches[0], tuning.search, tuning.criterion))
    return tuning.map_pools(partial(_settle, criterion=tuning.criterion), batches, block=block)


class _Rows(NamedTuple):
    """What a curve's rounds share, apart from the weights."""

    order: Array  # that makes rows neighbours: of x, or for a matrix x of the first fit
    floor: Array
    fill: Array
    kept: Array  # the rows that set the scale
    spared: Array  # in that order: the rows that are signal, whatever their residual


def _settle(batches: Batches, search: Search, criterion: Criterion) -> tuple:
    """Each batch's problem and findings.

    The shares of their weights that the rows keep are exactly 1 for nearly all Gaussian errors. So σ̂, the
    criteria and the bands keep their meaning.
    """
    starts, rows = zip(*map_pool(_start, stop_gradient(batches)), strict=True)
    start, by_batch = ravel_pytree(starts)

    def step(
        shares: Array, rows: tuple, count: Any, batches: Batches, search: Search, criterion: Criterion
    ) -> tuple:
        refitted = map_pool(_keeping, batches, by_batch(shares))
        value = choose(*pool(refitted, search), criterion).value
        found = map_pool(_residuals, batches, refitted, by_batch(shares), rows, common=(value,))
        pooled = jnp.zeros(())
        if batches[0].status.ndim:  # the pool's scale steadies a short curve, and its own spares a wild one
            pooled = outliers.MAD_TO_SD * jnp.nanmedian(
                jnp.abs(ravel_pytree([own.errors for own in found])[0])
            )
        judged = map_pool(_judge, batches, found, by_batch(shares), rows, common=(pooled, jnp.asarray(count)))
        new, rows = zip(*judged, strict=True)
        return ravel_pytree(new)[0], rows

    def iterate(state: tuple) -> tuple:
        count, shares, last, rate, rows = state
        new, rows = step(shares, rows, count, *stop_gradient((batches, search, criterion)))
        move = new - shares
        # Steps that undo over half of the last would swing about the fixed point, so they shorten.
        turned = (2 * move + last) @ last < 0
        rate = jnp.where(turned & (count >= _FREE_STEPS), jnp.maximum(rate / 2, 1 / 8), rate)
        return count + 1, shares + rate * move, move, rate, rows

    def moving(state: tuple) -> Array:
        count, shares, move = state[:3]
        to_widen = (count <= _STRICT_STEPS) & jnp.any(shares < 1)
        return ((jnp.max(jnp.abs(move)) > _TOLERANCE) | to_widen) & (count < _MAX_STEPS)

    _, shares, last, _, rows = jax.lax.while_loop(
        moving, iterate, (0, start, jnp.ones_like(start), 1.0, rows)
    )

    def followed(shares: Array, rows: tuple, *args: Any) -> Array:
        """More steps from the fixed point. It attracts, so their derivative tends to its own."""
        return jax.lax.fori_loop(0, 12, lambda _, own: step(own, rows, _MAX_STEPS, *args)[0], shares)

    def finish(curve: Problem, shares: Array, last: Array) -> tuple:
        settled, problem = ~(jnp.max(jnp.abs(last)) > _SETTLED), _keeping(curve, shares)
        many = flag(jnp.sum(shares < 0.5) > jnp.maximum(3, _MANY * curve.n), Status.MANY_SET_ASIDE)
        status = jnp.maximum(problem.status, jnp.where(settled, many, np.int32(Status.NOT_CONVERGED)))
        return replace(problem, status=status), _Findings(errors=Robust(), kept=shares, settled=settled)

    shares = with_derivatives(shares, followed, shares, rows, batches, search, criterion)
    return map_pool(finish, batches, by_batch(shares), by_batch(last))


def _keeping(curve: Problem, shares: Array) -> Problem:
    return reweight(curve, curve.design.weights * shares)


def _start(curve: Problem) -> tuple[Array, _Rows]:
    x, y, weights = curve.design.x, curve.y, curve.design.weights
    order = outliers.order_by(x if x.ndim == 1 else y, y, weights > 0)
    series = outliers.series_of(y[order], weights[order], curve.noise.known)
    shares = jnp.ones_like(y).at[order].set(outliers.first_shares(series, along_x=x.ndim == 1))
    return shares, _Rows(order, series.floor, series.fill, shares > 0.5, jnp.zeros(len(y), bool))


class _Residuals(NamedTuple):
    raw: Array
    errors: Array  # standardised and centred, or NaN if unknown
    scale: Array


def _residuals(given: Problem, refitted: Problem, shares: Array, rows: _Rows, value: Array) -> _Residuals:
    """A fit chases an outlier of high leverage, and predicts it badly once it has no weight. So each error
    is that of the fit without its row, in its own s.d."""
    raw, weights = given.y - refitted.fitted(value), given.design.weights
    leverage = jnp.clip(jnp.nan_to_num(given.leverage(value)), 0, 1 - 1e-9)
    known = (weights > 0) & jnp.isfinite(raw) & (refitted.status < FIRST_FAILURE)
    factors = jnp.sqrt(jnp.where(known, weights, 1) / (1 - leverage)) * (1 - (1 - shares) * leverage)
    return _Residuals(
        raw, *outliers.centred(jnp.where(known, jnp.where(known, raw, 0) * factors, jnp.nan), rows.kept)
    )


def _judge(
    curve: Problem, found: _Residuals, shares: Array, rows: _Rows, pooled: Array, count: Array
) -> tuple:
    y, weights, order = curve.y, curve.design.weights, rows.order
    if curve.design.x.ndim > 1:
        order = only_if(count < 2, lambda: outliers.order_by(y - found.raw, y, weights > 0), order)
    series = Series(y[order], roots_of(weights[order]), rows.floor, rows.fill)
    sizes = outliers.sizes_of(
        series, found.errors[order], jnp.fmax(found.scale, pooled), count >= _STRICT_STEPS
    )
    # Rows in an empty window or bin must not break the run that emptied it.
    known, fitted = jnp.isfinite(found.errors), y - found.raw
    sizes = jnp.where((~known & (shares < 0.5))[order], jnp.inf, sizes)
    raw = jnp.where(known, found.raw, y - jnp.nanmean(fitted, where=known))
    spared = ~outliers.is_apart(series, *stop_gradient((raw[order], sizes))) & (outliers.shares_of(sizes) < 1)
    spared |= rows.spared & (count >= _FREE_STEPS)  # or a row could go in and out for ever
    new = jnp.ones_like(y).at[order].set(jnp.where(spared, 1, outliers.shares_of(sizes)))
    # A row that the fit does not reach keeps its share. Without any fit, all the rows are needed.
    new = jnp.where(known | ~jnp.any(known), new, shares)
    kept = jnp.where(count < _FREE_STEPS, new > 0.5, rows.kept)
    return new, rows._replace(order=order, kept=kept, spared=spared)
