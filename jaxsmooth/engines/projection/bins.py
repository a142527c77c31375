"""Means in equal bins. Only occupied bins are stored, so the cost is O(n) for any number of them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.dense.projection import bin_index
from jaxsmooth.engines.spacing import detail_df, offset_of, smallest_gap, width_for_df
from jaxsmooth.seam import Curve, Problem, ScanPlan, Totals
from jaxsmooth.seam.problem import SamplingError, left_out, live_squares, with_y
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import pytree


class Bins(NamedTuple):
    """For each row, in ascending order: its bin, and that bin's total weight and mean centred y."""

    number: Array
    weight: Array
    mean: Array

    def find(self, index: Array) -> tuple[Array, Array]:
        """A row in each of these bins, and whether the bin has any weight."""
        row = jnp.minimum(jnp.searchsorted(self.number, index), len(self.number) - 1)
        return row, (self.number[row] == index) & (self.weight[row] > 0)


@pytree
class Steps(Curve):
    bins: Bins
    count: Array
    bounds: Array
    offset: Array

    def __call__(self, x: Array, deriv: int) -> Array:
        row, found = self.bins.find(bin_index(x, self.count, self.bounds))
        return jnp.where(found, self.bins.mean[row] + self.offset, jnp.nan)


@pytree
class BinsProblem(Problem):
    bounds: Array
    inside: Array  # (n,): whether the row has weight and lies within the bounds
    inside_count: Array
    inside_levels: Array

    @property
    def n(self) -> Array:
        return self.inside_count

    def respond(self, y: Array) -> Array:
        return offset_of(y, self._weights)

    def totals(self, value: Array) -> Totals:
        bins = self._bins(value)
        df = jnp.round(jnp.sum(self._share(bins)))
        return Totals(self._weights @ self._residuals(bins) ** 2, stop_gradient(df))

    def leverage(self, value: Array) -> Array:
        return self._share(self._bins(value))

    def fitted(self, value: Array) -> Array:
        bins = self._bins(value)
        return jnp.where(bins.weight > 0, bins.mean + self.response, jnp.nan)

    def left_out_squares(self, value: Array) -> Array:
        bins = self._bins(value)
        return live_squares(self.design.weights, left_out(self._residuals(bins), self._share(bins)))

    def curve(self, value: Array) -> Steps:
        return Steps(bins=self._bins(value), count=value, bounds=self.bounds, offset=self.response)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        bins, index = self._bins(value), bin_index(x, value, self.bounds)
        rows = jnp.where(index[:, None] == bins.number[None], self._share(bins)[None], 0)
        return jnp.where(bins.find(index)[1][:, None], rows, jnp.nan)

    def sampling_error(self, value: Array, factors: Array | None) -> SamplingError:
        def variance(x: Array, deriv: int) -> Array:
            mean = 1 if factors is None else with_y(self, factors).curve(value)(x, 0)
            return mean * self.variance(value, x, 0)

        return super().sampling_error(value, factors)._replace(variance=variance)

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        bins = self._bins(value)
        row, found = bins.find(bin_index(x, value, self.bounds))
        return jnp.where(found, 1 / jnp.where(found, bins.weight[row], 1), jnp.nan)

    def df_limits(self) -> tuple[Array, Array]:
        return jnp.ones(()), self.inside_levels.astype(float)

    def log_span(self) -> tuple[Array, Array]:
        return jnp.log(self._count_for(smallest_gap(self.design))), jnp.zeros(())

    def _detail_df(self) -> Array:
        return detail_df(self.design.x, self.y - self.response, self._weights)

    def candidates(self, most_df: Array) -> Array:
        """Every count up to half the scan's size, then geometric steps."""
        every_x = most_df >= self.design.level_count
        width = jnp.where(every_x, smallest_gap(self.design), width_for_df(self.design, most_df) / 2)
        last = self._count_for(width)
        half = self.scan_plan.size // 2
        steps = jnp.round(half * (last / half) ** jnp.linspace(1 / half, 1, half))
        counts = jnp.arange(1.0, 2 * half + 1)
        return jnp.minimum(counts.at[half:].max(steps), last)

    @property
    def scan_plan(self) -> ScanPlan:
        rows = self.inside.shape[-1]
        first_df = 500 if rows > 512 else math.inf
        return ScanPlan(256 if rows <= 2**16 else 96, first_df=first_df, detail_df=self._detail_df)

    @property
    def _weights(self) -> Array:
        return jnp.where(self.inside, self.design.weights, 0)

    def _count_for(self, width: Array) -> Array:
        return jnp.clip(jnp.floor((self.bounds[1] - self.bounds[0]) / width) + 1, 1, 2.0**50)

    def _bins(self, count: Array) -> Bins:
        index, weights = bin_index(self.design.x, count, self.bounds), self._weights
        run = jnp.cumsum(jnp.diff(index, prepend=index[:1]) > 0, dtype="int32")
        columns = weights, weights * (self.y - self.response)
        weight, total = (jax.ops.segment_sum(c, run, len(run), indices_are_sorted=True)[run] for c in columns)
        return Bins(index, weight, ratio(total, weight))

    def _share(self, bins: Bins) -> Array:
        return ratio(self._weights, bins.weight)

    def _residuals(self, bins: Bins) -> Array:
        return jnp.where(self.inside, self.y - self.response - bins.mean, 0)
