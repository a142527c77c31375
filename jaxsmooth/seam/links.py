"""AR(1) errors as a tridiagonal W, in which each row of positive weight is linked to the one before it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Links(NamedTuple):
    """With eᵢ = √wᵢ εᵢ, eᵢ = share × e[previous] + an independent part with the variance `fresh`."""

    previous: Array  # a row with no link points to itself, with a share of 0
    share: Array
    fresh: Array
    roots: Array  # √w

    def whiten(self, values: Array) -> Array:
        scaled = self.roots * values
        return (scaled - self.share * scaled[self.previous]) * jax.lax.rsqrt(self.fresh)

    def weigh(self, values: Array) -> Array:
        """W values."""
        return jax.linear_transpose(self.whiten, values)(self.whiten(values))[0]

    def tridiagonal(self) -> tuple[Array, Array]:
        """The diagonal of W, and minus its entry between each row and the previous one."""
        diagonal = (1 / self.fresh).at[self.previous].add(self.share**2 / self.fresh)
        return self.roots**2 * diagonal, self.share / self.fresh * self.roots * self.roots[self.previous]

    def leverage(self, own: Array, with_previous: Array) -> Array:
        """The diagonal of CW, from each fitted value's variance, and its covariance with the previous."""
        diagonal, between = self.tridiagonal()
        shared = between * with_previous
        return (diagonal * own - shared).at[self.previous].add(-shared)


def previous_rows(order: Array, live: Array) -> Array:
    """For each live row, the live row before it in the given order. Any other row gets itself."""
    places = jnp.arange(len(order))
    before = jnp.append(-1, jax.lax.cummax(jnp.where(live[order], places, -1))[:-1])
    return places.at[order].set(jnp.where(live[order] & (before >= 0), order[before], order))


def link(previous: Array, gaps: Array, weights: Array, length: Array) -> Links:
    """The links for the correlation exp(−gap/length)."""
    linked = (gaps > 0) & (length > 0)
    share = jnp.where(linked, jnp.exp(-gaps / jnp.where(length > 0, length, 1)), 0)
    roots = jnp.where(weights > 0, jnp.sqrt(jnp.where(weights > 0, weights, 1)), 0)
    return Links(previous, share, (1 - share) * (1 + share), roots)
