"""Where the data lie, as every smoother receives it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.devices import Split
from jaxsmooth.levels import count_levels, distinct_levels
from jaxsmooth.trees import pytree, static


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
        normals = jax.random.normal(key, self.weights.shape)
        return normals / jnp.sqrt(jnp.where(self.weights > 0, self.weights, 1))

    def with_own_levels(self) -> "Design":
        """Rows that are spread over devices come with stand-in levels, since the true ones take a sort."""
        if self.row_split is None or not self.levels.size:
            return self
        live = self.weights > 0
        levels, counts = jax.vmap(distinct_levels, (1, None))(self.x.reshape(len(live), -1), live)
        return dataclasses.replace(self, levels=levels.reshape(self.x.T.shape), level_count=jnp.max(counts))

    def of_column(self, x: Array, levels: Array) -> "Design":
        """The design of one column of a matrix x."""
        return dataclasses.replace(self, x=x, levels=levels, level_count=count_levels(levels))
