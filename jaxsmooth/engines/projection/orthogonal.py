"""Polynomials that are orthonormal on the data. One factorisation serves every degree.

They are built on Newton's basis at Leja points: each is the x at which the last polynomial is
largest. That is Gaussian elimination with pivoting on the Vandermonde matrix, so the basis is well
conditioned for any x. A fixed basis, such as Chebyshev's, fails on clusters, and the three-term
recurrence is unstable at a far x.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.engines.spacing import offset_of
from jaxsmooth.seam import Curve, Design, Problem, ScanPlan, Totals
from jaxsmooth.seam.problem import SamplingError
from jaxsmooth.status import Status, flag
from jaxsmooth.support.loops import block_length
from jaxsmooth.trees import pytree


class Orthonormal(NamedTuple):
    nodes: Array  # (D,)
    scales: Array  # (D,): 0 once the distinct x have run out
    transform: Array  # (D, D), lower triangular: from Newton's polynomials to orthonormal ones

    @property
    def size(self) -> int:
        return self.nodes.shape[-1]

    def taylor(self, x: Array, order: int) -> Array:
        """The Taylor coefficients at x of Newton's polynomials, shape (D, order + 1, k)."""

        def times_factor(series: Array, step: tuple) -> tuple[Array, Array]:
            node, scale = step
            series = series * scale
            return series * (x - node)[None] + jnp.pad(series[:-1], ((1, 0), (0, 0))), series

        one = jnp.zeros((order + 1, len(x))).at[0].set(1)
        return jax.lax.scan(times_factor, one, (self.nodes, self.scales))[1]

    def __call__(self, x: Array, deriv: int = 0) -> Array:
        """That derivative of each orthonormal polynomial, shape (D, k)."""
        return math.factorial(deriv) * self.transform @ self.taylor(x, deriv)[:, -1]


def _live_x(design: Design) -> Array:
    """x, with rows of weight 0 moved to where no polynomial overflows."""
    return jnp.where(design.weights > 0, design.x, design.levels[0])


def orthonormal(design: Design, size: int) -> Orthonormal:
    x, root = stop_gradient((design.x, jnp.sqrt(design.weights)))

    def pivot(column: Array, _: None) -> tuple[Array, tuple]:
        row = jnp.argmax(jnp.abs(column))
        scale = jnp.where(column[row] != 0, 1 / column[row], 0)
        return column * scale * (x - x[row]), (x[row], scale)

    nodes, scales = jax.lax.scan(pivot, root, length=size)[1]
    basis = Orthonormal(nodes, scales, jnp.eye(size))
    columns, unused = basis.taylor(_live_x(design), 0)[:, 0], jnp.diag(jnp.where(scales == 0, 1.0, 0))
    # The second factorisation removes the rounding of the first, which squared the condition number.
    for _ in range(2):
        inverse = linalg.whitener((columns * design.weights[None]) @ columns.T + unused).T
        columns, basis = inverse @ columns, basis._replace(transform=inverse @ basis.transform)
    return basis


@pytree
class Series(Curve):
    basis: Orthonormal
    weights: Array  # of the orthonormal polynomials
    offset: Array

    def __call__(self, x: Array, deriv: int) -> Array:
        newton = math.factorial(deriv) * self.weights @ self.basis.transform
        return newton @ self.basis.taylor(x, deriv)[:, -1] + (deriv == 0) * self.offset

    @property
    def coef(self) -> Array:
        """Of 1, x, x², …, to `max_degree`. Far from x = 0 they cancel, so evaluate with `predict`."""
        powers = self.basis.taylor(jnp.zeros(1), len(self.weights) - 1)[:, :, 0]
        return (self.weights @ self.basis.transform @ powers).at[0].add(self.offset)


class Response(NamedTuple):
    offset: Array
    weights: Array
    rss: Array  # at the highest degree


@pytree
class PolynomialProblem(Problem):
    basis: Orthonormal

    def respond(self, y: Array) -> Response:
        weights, columns = self.design.weights, self.basis(_live_x(self.design))
        offset = offset_of(y, weights)
        found = columns @ (weights * (y - offset))
        residuals = jnp.where(weights > 0, y - offset - found @ columns, 0)
        return Response(offset, found, weights @ residuals**2)

    def totals(self, value: Array) -> Totals:
        rss = self.response.rss + jnp.sum(jnp.where(self._kept(value), 0, self.response.weights**2))
        return Totals(rss * self._mark(value), stop_gradient(value) + 1)

    def leverage(self, value: Array) -> Array:
        return self.design.weights * self.variance(value, _live_x(self.design), 0)

    def curve(self, value: Array) -> Series:
        weights = jnp.where(self._kept(value), self.response.weights, 0)
        offset = self.response.offset * self._mark(value)
        return Series(basis=self._up_to(value), weights=weights, offset=offset)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        at_data = self.basis(_live_x(self.design)) * self.design.weights[None]
        return self._columns(value, x, deriv).T @ at_data

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        return jnp.sum(self._columns(value, x, deriv) ** 2, 0)

    def sampling_error(self, value: Array, factors: Array | None) -> SamplingError:
        def variance(x: Array, deriv: int) -> Array:
            at_x, at_data = self._columns(value, x, deriv), self.basis(_live_x(self.design))
            weights = self.design.weights * (1 if factors is None else factors)
            return jnp.sum((at_data * weights[None]) @ at_data.T @ at_x * at_x, axis=0)

        return super().sampling_error(value, factors)._replace(variance=variance)

    def debiased(self, value: Array, deriv: int) -> tuple[Problem, Array]:
        return self, jnp.maximum(jnp.minimum(value + 2, self.df_limits()[1] - 1), value)

    def df_limits(self) -> tuple[Array, Array]:
        return jnp.ones(()), jnp.minimum(self.basis.size, self.design.level_count).astype(float)

    def log_span(self) -> tuple[Array, Array]:
        return jnp.log(self.df_limits()[1] - 1), jnp.array(-jnp.inf)

    def candidates(self, most_df: Array) -> Array:
        return jnp.minimum(jnp.arange(self.basis.size), self.df_limits()[1] - 1)

    def objection(self, value: Array) -> Array:
        return flag(value >= self.design.level_count, Status.UNDETERMINED)

    @property
    def scan_plan(self) -> ScanPlan:
        return ScanPlan(self.basis.size, block=block_length(4 * self.design.weights.shape[-1]))

    def _kept(self, value: Array) -> Array:
        return jnp.arange(self.basis.size) <= value

    def _mark(self, value: Array) -> Array:
        return jnp.where(value < self.design.level_count, 1, jnp.nan)

    def _columns(self, value: Array, x: Array, deriv: int) -> Array:
        return jnp.where(self._kept(value)[:, None], self._up_to(value)(x, deriv), 0)

    def _up_to(self, value: Array) -> Orthonormal:
        """The basis without its higher degrees, which could overflow far from the data."""
        return self.basis._replace(scales=jnp.where(self._kept(value), self.basis.scales, 0))
