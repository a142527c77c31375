"""AR(1) errors, whose precision matrix W is tridiagonal: it couples each row with the one before it."""

from typing import NamedTuple

import jax
from jax import Array


class Correlation(NamedTuple):
    """With eᵢ = √wᵢ εᵢ, eᵢ = ρᵢ e[previous] + an independent innovation."""

    previous: Array  # a row with none points to itself, and has ρ = 0
    rho: Array
    variance: Array  # of the innovation: 1 − ρ²
    roots: Array  # √w

    def whiten(self, values: Array) -> Array:
        scaled = self.roots * values
        return (scaled - self.rho * scaled[self.previous]) * jax.lax.rsqrt(self.variance)

    def colour(self, normals: Array) -> Array:
        """The e that has these standardised innovations. Each pass doubles how far back it reaches."""

        def double(_: int, state: tuple) -> tuple:
            errors, rho, previous = state
            return errors + rho * errors[previous], rho * rho[previous], previous[previous]

        start = self.variance**0.5 * normals, self.rho, self.previous
        return jax.lax.fori_loop(0, len(normals).bit_length(), double, start)[0]

    def weigh(self, values: Array) -> Array:
        """W values."""
        return jax.linear_transpose(self.whiten, values)(self.whiten(values))[0]

    def tridiagonal(self) -> tuple[Array, Array]:
        """The diagonal of W, and minus its entry between each row and the previous one."""
        diagonal = (1 / self.variance).at[self.previous].add(self.rho**2 / self.variance)
        return self.roots**2 * diagonal, self.rho / self.variance * self.roots * self.roots[self.previous]

    def leverage(self, variance: Array, covariance: Array) -> Array:
        """The diagonal of L, from each fitted value's variance, and its covariance with the previous one."""
        diagonal, between = self.tridiagonal()
        return (diagonal * variance - between * covariance).at[self.previous].add(-between * covariance)
