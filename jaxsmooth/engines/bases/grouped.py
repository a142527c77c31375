"""An additive basis that ends with q random terms on one factor of many levels.

A row touches one level. So a direction for each of the q effects of every level folds into q directions,
which hold all the levels' entries at once. They give the right variance at any one point. Between points
at different levels, they must be taken as independent.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.bases.basis import Basis
from jaxsmooth.engines.bases.factors import Columns
from jaxsmooth.engines.bases.stacks import Sum
from jaxsmooth.support.loops import fold_chunks
from jaxsmooth.trees import pytree, static


@pytree
class Grouped(Sum):
    first_random: int = static()  # that stack and the later ones hold `Effects`

    @property
    def dense(self) -> Basis:
        """The other functions."""
        return (
            Sum(stacks=self.stacks[: self.first_random])
            if self.first_random
            else Columns(centre=jnp.zeros(0))
        )

    @property
    def effects_shape(self) -> tuple[int, int]:
        """The random terms, and the levels."""
        return sum(stack.count for stack in self.stacks[self.first_random :]), self.stacks[-1].basis.size - 1

    def level_of(self, x: Array) -> Array:
        return self.stacks[-1].basis.level_of(x[:, np.ravel(self.stacks[-1].columns)[0]])  # type: ignore[attr-defined]

    def multipliers(self, x: Array) -> Array:
        """What each of its level's effects is multiplied by in each row."""
        terms = [columns for stack in self.stacks[self.first_random :] for columns in stack.columns]
        return jnp.stack([x[:, own[1]] if np.ndim(own) else jnp.ones(len(x)) for own in terms], axis=1)

    def images(self, x: Array, directions: Array, deriv: int) -> Array:
        size, level = self.dense.size, self.level_of(x)
        effects = directions[size:].reshape(*self.effects_shape, -1)
        own = (z[:, None] * table[level] for z, table in zip(self.multipliers(x).T, effects, strict=True))
        return sum(own, self.dense.images(x, directions[:size], deriv))

    def border(self, points: Array, weights: Array) -> Array:
        """Σ weights z(first) [b(last), z(last)]ᵀ in each level, over the one or two points of each row.

        The shape is (terms, levels, dense functions + terms).
        """
        count, levels = self.effects_shape

        def add(total: Array, points: Array, weights: Array) -> Array:
            first, last = points[:, 0], points[:, -1]
            rows = jnp.hstack([self.dense.rows(last, 0), self.multipliers(last)])
            products = (weights[:, None] * self.multipliers(first))[:, :, None] * rows[:, None]
            return total.at[self.level_of(first)].add(products, mode="promise_in_bounds")

        zeros = jnp.zeros((levels, count, self.dense.size + count))
        return jnp.swapaxes(fold_chunks(add, zeros, points, weights, 2 * zeros[0].size), 0, 1)
