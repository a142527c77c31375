"""Curves that share one value and one σ², as a single problem whose L is block diagonal.

So every criterion and search serves them unchanged, on the sums of the curves' totals.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth import core, criteria
from jaxsmooth.criteria import Criterion
from jaxsmooth.loops import map_batch
from jaxsmooth.programs import compiled
from jaxsmooth.seam import Curve, Design, Problem, ScanPlan, Totals
from jaxsmooth.search import Choice, Given, NearestDf, Search, TargetDf
from jaxsmooth.status import FIRST_FAILURE, Status, flag
from jaxsmooth.trees import pytree, with_axes


def _each(function: Callable[..., Any], parts: tuple[Problem, ...], *args: Array) -> tuple[Any, Array]:
    """function(curve, *args) for all the curves along one axis, and which of them have a fit."""

    def one(curve: Problem, args: tuple) -> Any:
        # A failed curve would otherwise pass its NaN back to the value that all share.
        good = curve.status < FIRST_FAILURE
        return function(curve, *(jnp.where(good, arg, jax.lax.stop_gradient(arg)) for arg in args))

    def flat(part: Problem) -> Any:
        shape, block = part.status.shape, part.block_size
        own = with_axes(args, len(shape))
        results = map_batch(one, len(shape), part, own, block=block, split=part.design.curve_split)
        return jax.tree.map(
            lambda leaf: leaf.reshape(math.prod(shape), *leaf.shape[len(shape) :]),
            (results, part.status < FIRST_FAILURE),
        )

    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *map(flat, parts))


def _sum(function: Callable[..., Any], parts: tuple[Problem, ...], *args: Array) -> Any:
    results, good = _each(function, parts, *args)
    return jax.tree.map(lambda leaf: jnp.sum(jnp.where(good, leaf, 0)), results)


@pytree
class Pooled(Problem):
    parts: tuple[Problem, ...]  # batches, with the longest curves last
    count: Array  # of the curves that have a fit; the others are left out
    limits: tuple[Array, Array]
    span: tuple[Array, Array]

    @classmethod
    def of(cls, parts: tuple[Problem, ...]) -> Self:
        def tallies(curve: Problem) -> tuple:
            design, (least, most) = curve.design, curve.df_limits()
            scale = least * jnp.log(design.mean_weight)
            return curve.n, curve.distinct_rows, curve.rounding, design.log_weights, scale, least, most

        n, distinct, rounding, log_weights, scale, least, most = _sum(tallies, parts)
        ends, good = _each(lambda curve: jnp.stack(curve.frozen().log_span()), parts)
        count = jnp.sum(good)
        good = jnp.expand_dims(good, range(1, ends.ndim)) & jnp.isfinite(ends)
        low, high = (
            jnp.min(ends, (0, 1), where=good, initial=700),
            jnp.max(ends, (0, 1), where=good, initial=-700),
        )
        rising = jnp.sum(jnp.where(good, ends, 0), axis=0)
        rising, none = rising[1] >= rising[0], jnp.zeros(0)
        mean_weight = jnp.exp(scale / jnp.maximum(least, 1))
        return cls(
            smoother=jax.tree.map(lambda leaf: leaf[(0,) * parts[-1].status.ndim], parts[-1].smoother),
            design=Design(
                x=none,
                weights=none,
                levels=none,
                level_count=n,
                n=n,
                mean_weight=mean_weight,
                log_weights=log_weights,
                known_scale=parts[-1].design.known_scale,
            ),
            status=flag(count == 0, Status.TOO_FEW_X),
            distinct_rows=distinct,
            rounding=rounding,
            parts=parts,
            count=count,
            limits=(least, most),
            span=(jnp.where(rising, low, high), jnp.where(rising, high, low)),
        )

    def totals(self, value: Array) -> Totals:
        return _sum(lambda curve, value: curve.totals(value), self.parts, value)

    def likelihood(self, value: Array) -> tuple[Array | None, Array | None]:
        return _sum(lambda curve, value: curve.likelihood(value), self.parts, value)

    def rough_df(self, value: Array) -> Array:
        return _sum(lambda curve, value: curve.rough_df(value), self.parts, value)

    def left_out_squares(self, value: Array) -> Array:
        return _sum(lambda curve, value: curve.left_out_squares(value), self.parts, value)

    def df_limits(self) -> tuple[Array, Array]:
        return self.limits

    def log_span(self) -> tuple[Array, Array]:
        return self.span

    def _fullest(self, function: Callable[[Problem, Array], Array], df: Array) -> Array:
        """function(curve, its share of df), for the curve with the most rows in the last batch."""
        part = self.parts[-1]
        sizes = jnp.where(part.status < FIRST_FAILURE, part.n, -1)
        index = jnp.unravel_index(jnp.argmax(sizes), sizes.shape)
        curve = jax.tree.map(lambda leaf: leaf.at[index].get(mode="clip"), part)  # shared axes have length 1
        return function(curve, jnp.clip(df * curve.n / self.n, *curve.df_limits()))

    def log_guess(self, df: Array) -> Array:
        return self._fullest(lambda curve, df: curve.log_guess(df), df)

    def detail_df(self) -> Array:
        dfs, good = _each(lambda curve: curve.detail_df(), self.parts)
        return self.count * jnp.max(dfs, where=good, initial=0)

    def candidates(self, df: Array) -> Array:
        return self._fullest(lambda curve, df: curve.candidates(df), df)

    def frozen(self) -> Self:
        return dataclasses.replace(jax.lax.stop_gradient(self), parts=tuple(p.frozen() for p in self.parts))

    @property
    def scan_plan(self) -> ScanPlan:
        first_df = sum(part.scan_plan.first_df * part.status.size for part in self.parts)
        return self.parts[-1].scan_plan._replace(first_df=first_df)

    @property
    def block_size(self) -> int:
        return max(1, min(part.block_size // part.status.size for part in self.parts))

    @property
    def totals_block_size(self) -> int:
        return max(1, min(part.totals_block_size // part.status.size for part in self.parts))

    def leverage(self, value: Array) -> Array:
        raise TypeError(_NO_CURVE)

    def curve(self, value: Array) -> Curve:
        raise TypeError(_NO_CURVE)

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        raise TypeError(_NO_CURVE)


_NO_CURVE = (
    "With shared=True a criterion sees all the curves as one. Build it from js.rss, js.df and the scores."
)


@compiled()
def _choose(parts: tuple[Problem, ...], search: Search, criterion: Criterion) -> list[tuple[Choice, tuple]]:
    pooled = Pooled.of(parts)
    if isinstance(search, TargetDf | NearestDf):
        search = dataclasses.replace(search, df=search.df * pooled.count)
    common = core.choose(pooled, search, criterion)
    noise = criteria.noise_variance(pooled, common.value)

    def of_part(part: Problem) -> tuple[Choice, tuple]:
        shape = part.status.shape
        given = Given(value=with_axes(common.value, len(shape)), by_criterion=search.by_criterion)
        own = core.choose(part, given, criterion)
        # Where the search failed, the NaN that it passed on is not the cause.
        status = jnp.where(
            common.status >= FIRST_FAILURE, common.status, jnp.maximum(own.status, common.status)
        )
        status = jnp.where(part.status >= FIRST_FAILURE, part.status, status)
        path, variance = with_axes((common.path, noise), len(shape))
        return own._replace(
            status=status, at_bound=jnp.broadcast_to(common.at_bound, shape), path=path
        ), variance

    return [of_part(part) for part in parts]


def choose_shared(parts: list[Problem], search: Search, criterion: Criterion) -> list[tuple[Problem, Choice]]:
    """Each batch with the σ² that all share, and its choice. A target `df` is the mean over the curves."""
    results = _choose(tuple(parts), search, criterion.current(parts[-1]))
    return [
        (dataclasses.replace(p, noise=noise), choice)
        for p, (choice, noise) in zip(parts, results, strict=True)
    ]
