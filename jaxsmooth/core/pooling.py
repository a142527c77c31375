"""Curves that share one value and one σ², as a single problem whose L is block diagonal.

So every criterion and search serves them unchanged, on the sums of the curves' totals.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.core.read import map_curves
from jaxsmooth.seam import Design, Problem, ScanPlan, Scorable, Totals, block_size
from jaxsmooth.seam.scoring import relaxed
from jaxsmooth.search import Search
from jaxsmooth.search.limits import first_df, rough_df
from jaxsmooth.search.steps import NearestDf
from jaxsmooth.search.target import TargetDf
from jaxsmooth.status import FIRST_FAILURE, Status, flag
from jaxsmooth.trees import pytree, select, take, with_axes

Batches = tuple[Problem, ...]  # with the longest curves last


def map_pool(function: Callable[..., Any], batches: Batches, *own: Sequence, common: tuple = ()) -> tuple:
    """function(curve, *own, *common) over each batch's curves. Each of `own` has an entry for each batch."""

    def one(curve: Problem, own: tuple, common: tuple) -> Any:
        # A failed curve would otherwise pass its NaN back to the values that all share.
        good = curve.status < FIRST_FAILURE
        return function(curve, *own, *(jnp.where(good, arg, stop_gradient(arg)) for arg in common))

    items = zip(batches, *own, strict=True)
    return tuple(map_curves(one, b, tuple(own), with_axes(common, b.status.ndim)) for b, *own in items)


def pool(batches: Any, search: Search, kind: type["Pooled"] | None = None) -> tuple[Scorable, Search]:
    """The curves as one thing to score, and its search. A target `df` is the mean over the curves."""
    if not batches[0].status.ndim:
        return batches[0], search
    pooled = (kind or Pooled).of(batches)
    if isinstance(search, TargetDf | NearestDf):
        search = replace(search, df=search.df * pooled.count)
    return pooled, search


def gather(batches: Batches, results: Sequence) -> tuple[Any, Array]:
    """Each batch's results with all the curves along one axis, and which of them have a fit."""

    def flat(batch: Problem, own: Any) -> Any:
        shape, found = batch.status.shape, (own, batch.status < FIRST_FAILURE)

        def whole(leaf: Any) -> Array:
            rest = jnp.shape(leaf)[len(shape) :]
            return jnp.broadcast_to(leaf, shape + rest).reshape(math.prod(shape), *rest)

        return jax.tree.map(whole, found)

    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *map(flat, batches, results))


def total(batches: Batches, results: Sequence) -> Any:
    """Their sum over the curves that have a fit."""
    results, good = gather(batches, results)
    return jax.tree.map(lambda leaf: jnp.sum(select(good, leaf, 0), axis=0), results)


def _each(function: Callable[..., Any], batches: Batches, *common: Array) -> tuple[Any, Array]:
    return gather(batches, map_pool(function, batches, common=common))


def _sum(function: Callable[..., Any], batches: Batches, *common: Array) -> Any:
    return total(batches, map_pool(function, batches, common=common))


@pytree
class Pooled(Scorable):
    batches: Batches
    count: Array  # of the curves that have a fit; the others are left out
    limits: tuple[Array, Array]
    span: tuple[Array, Array]

    @classmethod
    def of(cls, batches: Batches) -> Self:
        def tallies(curve: Problem) -> tuple:
            design, (least, most) = curve.design, curve.df_limits()
            scale = least * jnp.log(design.mean_weight)
            return curve.n, curve.distinct_rows, design.log_weights, scale, least, most

        n, distinct, log_weights, scale, least, most = _sum(tallies, batches)
        rounding = _each(
            lambda curve: jnp.where(curve.status < FIRST_FAILURE, curve.rounding, jnp.nan), batches
        )
        ends, good = _each(lambda curve: jnp.stack(curve.frozen().log_span()), batches)
        count, last = jnp.sum(good), batches[-1]
        good = jnp.expand_dims(good, range(1, ends.ndim)) & jnp.isfinite(ends)
        low = jnp.min(ends, (0, 1), where=good, initial=700)
        high = jnp.max(ends, (0, 1), where=good, initial=-700)
        rising = jnp.diff(jnp.sum(jnp.where(good, ends, 0), axis=0), axis=0)[0] >= 0
        return cls(
            smoother=take(last.smoother, (0,) * last.status.ndim),
            design=Design.without_rows(n, jnp.exp(scale / jnp.maximum(least, 1)), log_weights),
            status=flag(count == 0, Status.TOO_FEW_X),
            distinct_rows=distinct,
            rounding=count
            * jnp.nanmedian(stop_gradient(rounding[0])),  # a sum would let one fill value drown all
            noise=last.noise,
            batches=batches,
            count=count,
            limits=(least, most),
            span=(jnp.where(rising, low, high), jnp.where(rising, high, low)),
        )

    def totals(self, value: Array) -> Totals:
        return _sum(lambda curve, value: curve.totals(value), self.batches, value)

    def likelihood(self, value: Array) -> tuple[Array | None, Array | None]:
        return _sum(lambda curve, value: curve.likelihood(value), self.batches, value)

    def left_out_squares(self, value: Array) -> Array:
        return _sum(lambda curve, value: curve.left_out_squares(value), self.batches, value)

    def df_limits(self) -> tuple[Array, Array]:
        return self.limits

    def log_span(self) -> tuple[Array, Array]:
        return self.span

    def _fullest(self, function: Callable[[Problem, Array], Array], df: Array) -> Array:
        """function(curve, its share of df), for the curve with the most rows in the last batch."""
        batch = self.batches[-1]
        sizes = jnp.where(batch.status < FIRST_FAILURE, batch.n, -1)
        index = jnp.unravel_index(jnp.argmax(sizes), sizes.shape)
        curve = jax.tree.map(lambda leaf: leaf.at[index].get(mode="clip"), batch)  # shared axes have length 1
        return function(curve, jnp.clip(df * curve.n / self.n, *curve.df_limits()))

    def log_guess(self, df: Array) -> Array:
        return self._fullest(lambda curve, df: curve.log_guess(df), df)

    def candidates(self, df: Array) -> Array:
        return self._fullest(lambda curve, df: curve.candidates(df), df)

    def frozen(self) -> Self:
        return replace(stop_gradient(self), batches=tuple(b.frozen() for b in self.batches))

    @property
    def scan_plan(self) -> ScanPlan:
        def block(reads_rows: bool) -> int:
            return max(1, min(block_size(batch, reads_rows) // batch.status.size for batch in self.batches))

        def detail_df() -> Array:
            dfs, good = _each(first_df, self.batches)
            return self.count * jnp.max(dfs, where=good, initial=0)

        return self.batches[-1].scan_plan._replace(
            first_df=sum(batch.scan_plan.first_df * batch.status.size for batch in self.batches),
            block=block(True),
            totals_block=block(False),
            detail_df=detail_df,
            rough_df=lambda value: _sum(rough_df, self.batches, value),
            near=None,
            relaxed=lambda: replace(self, batches=tuple(map(relaxed, self.batches))),
        )
