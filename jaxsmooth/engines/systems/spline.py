"""The equations of the smoothing spline, by its filters.

It has no basis, so B is the identity. The unknowns are the heights f at the rows and then Pf/λ, which each
solution gives as its weighted residuals. So the penalty of any mixture of solutions takes no filter.
"""

from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.state_space.problem import SplineProblem, prepare
from jaxsmooth.engines.systems.system import Factor, System
from jaxsmooth.seam.problem import with_y

_STEP = 0.05  # in log λ, for a second difference


class SplineSystem(System):
    def __init__(self, problem: SplineProblem, scale: Array) -> None:
        """The weights will be about `scale` times the problem's own."""
        self.problem, self.ends = problem, jnp.exp(problem.span) * scale

    def _finite(self, lam: Array) -> Array:
        return jnp.minimum(lam + 1e-9 * self.ends[0], 1e9 * self.ends[1])

    def zeros(self) -> Array:
        return jnp.zeros((2, len(self.problem.design.weights)))

    def evaluate(self, unknowns: Array) -> Array:
        return unknowns[0]

    def project(self, column: Array) -> Array:
        return column

    def sums(self, weights: Array) -> Array:
        return weights

    def factor(self, value: Array, sums: Array) -> "_Factor":
        return _Factor(self.problem, sums, self._finite(value))

    def pull(self, value: Array, unknowns: Array) -> Array:
        return self._finite(value) * unknowns[1]

    def dot(self, forces: Array, unknowns: Array) -> Array:
        return jnp.inner(forces, unknowns[..., 0, :])

    def score(self, value: Array, sums: Array, unknowns: Array, force: Array, tilt: Array) -> Array:
        """One filter serves, if the tilt shifts the response. That adds a small term in its square."""
        factor = self.factor(value, sums)
        return sum(factor.responding(sums * unknowns[0] + force - tilt / 2).likelihood(factor.lam))  # type: ignore[return-value]

    def log_span(self) -> Array:
        problem = self.problem
        rough = problem.log_guess(2 + 0.9 * (problem.design.level_count - 2))
        return stop_gradient(jnp.stack([jnp.minimum(rough - 4, problem.span[1] - 12), problem.span[1]]))[
            :, None
        ]


class _Factor(Factor):
    def __init__(self, given: SplineProblem, weights: Array, lam: Array) -> None:
        design = replace(given.design, weights=weights, mean_weight=jnp.sum(weights) / given.n)
        self.given, self.problem, self.weights, self.lam = (
            given,
            prepare(given.smoother, design),
            weights,
            lam,
        )

    def _unweighted(self, column: Array) -> Array:
        return jnp.where(self.weights != 0, column / jnp.where(self.weights != 0, self.weights, 1), 0)

    def responding(self, force: Array) -> SplineProblem:
        return with_y(self.problem, self._unweighted(force))

    def _divide(self, force: Array) -> Array:
        heights = self.responding(force).fitted(self.lam)
        return jnp.stack([heights, (force - self.weights * heights) / self.lam])

    def divide(self, forces: Array) -> Array:
        return jax.vmap(self._divide)(forces)

    def step(self, unknowns: Array, force: Array) -> Array:
        # From the whole right side, so that rounding in the two halves of the unknowns cannot build up.
        return self._divide(force + self.weights * unknowns[0]) - unknowns

    def _blank(self) -> SplineProblem:
        return self.responding(jnp.zeros_like(self.weights))

    @cached_property
    def _leverage(self) -> Array:
        return self._blank().leverage(self.lam)

    def variances(self, rows: System) -> Array:
        return self._unweighted(self._leverage)

    def df(self) -> Array:
        return jnp.sum(self._leverage)

    def free_log_det(self) -> Array:
        new, old = (
            jnp.log(jnp.sum(own.weights) * own.x_squares) + 2 * jnp.log(own.frame.weight)
            for own in (self.problem, self.given)
        )
        return new - old

    def log_det(self) -> Array:
        return self._blank().likelihood(self.lam)[1] + self.free_log_det()

    def log_det_series(self) -> tuple[Array, Array, Array]:
        lams = self.lam * np.exp(_STEP * np.array([-1, 0, 1]))
        low, middle, high = jax.vmap(self._blank().likelihood)(lams)[1]
        slope, bend = 2 - self.df(), (low - 2 * middle + high) / _STEP**2
        return middle + self.free_log_det(), slope[None], bend[None, None]
