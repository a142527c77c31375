"""Where the data lie, as every smoother receives it."""

from dataclasses import replace
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.seam.correlation import Correlation
from jaxsmooth.seam.storage import Sharded, Storage, Streamed
from jaxsmooth.support.distinct import count_distinct, row_keys
from jaxsmooth.support.levels import count_levels, distinct_levels, live_levels
from jaxsmooth.trees import pytree, static

_IN_MEMORY = Storage()


@pytree
class Design:
    """Where the data lie and how much each row counts. Padding and missing rows have weight 0."""

    x: Array  # (n,) or (n, p), finite, and ascending if the smoother `sorts`
    weights: Array  # (n,)
    # (n,): the distinct x of positive weight, ascending, then +inf. A matrix x has (p, n) if its columns
    # are variables, and else none. Where the storage is not complete, only the two ends are known.
    levels: Array
    level_count: Array  # the distinct rows of x
    n: Array  # rows with positive weight
    mean_weight: Any = 1.0  # over those rows
    log_weights: Any = 0.0  # log|W|, which is Σ log wᵢ for independent errors
    correlation: Correlation | None = None
    storage: Storage = static(default=_IN_MEMORY)
    unordered: tuple[int, ...] = static(default=())  # the columns of x whose numbers only name subjects

    @classmethod
    def of(cls, xp: ModuleType, x: Any, weights: Any, levels: tuple, n: Any, weighted: bool = True) -> Self:
        """From the levels and their count. Unless `weighted`, every weight is 0 or 1, which spares a pass."""
        mean = weights.sum(axis=-1) / xp.maximum(n, 1) if weighted else n * 0.0 + 1
        logs = xp.log(xp.where(weights > 0, weights, 1)).sum(axis=-1) if weighted else n * 0.0
        design = cls(x=x, weights=weights, levels=levels[0], level_count=levels[1], n=n)
        return replace(design, mean_weight=mean, log_weights=logs)

    @classmethod
    def without_rows(cls, n: Array, mean_weight: Array, log_weights: Array) -> Self:
        """The design of rows that have been summed."""
        none = jnp.zeros(0)
        design = cls(x=none, weights=none, levels=none, level_count=n, n=n, storage=Streamed())
        return replace(design, mean_weight=mean_weight, log_weights=log_weights)

    def weigh(self, values: Array) -> Array:
        """W values."""
        return self.weights * values if self.correlation is None else self.correlation.weigh(values)

    def squares(self, values: Array) -> Array:
        """valuesᵀ W values."""
        if self.correlation is None:
            return jnp.sum(self.weights * values**2)
        return jnp.sum(self.correlation.whiten(values) ** 2)

    def draw_noise(self, key: Array) -> Array:
        """Errors with σ² = 1."""
        normals = jax.random.normal(key, self.weights.shape)
        normals = normals if self.correlation is None else self.correlation.colour(normals)
        return normals / jnp.sqrt(jnp.where(self.weights > 0, self.weights, 1))

    def with_weights(self, weights: Array) -> Self:
        """The same rows with other weights, which must be 0 wherever these are."""
        live, n = weights > 0, jnp.sum(weights > 0)
        levels = self.levels
        if levels.size:
            columns = self.x.reshape(len(live), -1).T, jnp.atleast_2d(levels)
            levels = jax.vmap(live_levels, (0, 0, None))(*columns, live).reshape(levels.shape)
        count = count_levels(levels) if self.x.ndim == 1 else count_distinct(jnp, row_keys(jnp, self.x), live)
        return replace(
            self.of(jnp, self.x, weights, (levels, count), n), storage=self.storage, unordered=self.unordered
        )

    def with_all_levels(self) -> Self:
        """Sharded rows come without their levels, since finding those takes a sort across the devices."""
        if not isinstance(self.storage, Sharded) or not self.levels.size:
            return self
        live = self.weights > 0
        levels, counts = jax.vmap(distinct_levels, (1, None))(self.x.reshape(len(live), -1), live)
        return replace(self, levels=levels.reshape(self.x.T.shape), level_count=jnp.max(counts))

    def of_columns(self, columns: Any) -> Self:
        """The design of one column of a matrix x, or of an array of them."""
        x, levels = self.x[..., columns], self.levels[..., columns, :]
        count = self.level_count if jnp.ndim(columns) else count_levels(levels)
        return replace(self, x=x, levels=levels, level_count=count, unordered=())
