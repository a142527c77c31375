"""A basis and its penalties as one object, and what the problems of all such models share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.engines.bases.basis import Basis, BasisCurve
from jaxsmooth.engines.penalized.sums import Gram, Residuals, rooted_gram
from jaxsmooth.seam import Curve, Design, Problem
from jaxsmooth.seam.problem import SamplingError
from jaxsmooth.status import Status
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.loops import block_length, map_blocks, only_if
from jaxsmooth.support.programs import in_haste
from jaxsmooth.trees import pytree

Use = Callable[..., Array]


@pytree
class Model(ABC):
    """It is placed on the data once. Any weights, and any sums of rows, then give a problem."""

    basis: Basis

    @property
    @abstractmethod
    def free(self) -> Array:
        """Which unknowns no penalty holds. So the penalties declare their rank."""

    @abstractmethod
    def problem(self, design: Design, gram: Gram | None, **fields: Any) -> "BasisProblem":
        """The problem, with these other fields, of the design's rows or of those that `gram` has summed."""

    def gram(self, design: Design) -> Gram:
        """The sums in the form that `problem` takes."""
        return rooted_gram(self.basis, design)


class Placed(NamedTuple):
    smoother: Any  # a `BasisSmoother`, with its knots and bounds filled in
    status: Array  # whether those are valid
    model: Model

    def problem(self, design: Design, gram: Gram | None = None) -> "BasisProblem":
        problem = self.model.problem(design, gram, smoother=self.smoother, status=self.status)
        return self.smoother.constrained(problem)


@pytree
class BasisProblem(Problem):
    """An engine solves (BᵀWB + P)θ = BᵀWy in coordinates of its own, and the rest follows from θ."""

    model: Model

    @abstractmethod
    def theta(self, value: Array) -> Array: ...

    @abstractmethod
    def with_covariance(self, use: Use, value: Array, *arrays: Any, at_data: bool = False) -> Array:
        """use(self, directions, variances, *arrays), where (BᵀWB + P)⁻¹ has those variances along them.

        `at_data` leaves out the unknowns whose columns hold only rounding error at the data.
        """

    @abstractmethod
    def respond_to(self, gram: Gram, sums: Residuals) -> Any:
        """`respond`, for rows that have been summed already."""

    @abstractmethod
    def misfits(self) -> Array | None:
        """For each column of x, a standard normal score that is large if the basis is too coarse along it."""

    @abstractmethod
    def _sums(self, y: Array, pilot: Array | None) -> Residuals:
        """In the engine's coordinates."""

    @abstractmethod
    def _penalty_times(self, value: Array, thetas: Array) -> Array:
        """P(λ) @ thetas."""

    def _bias_times(self, value: Array, thetas: Array) -> Array:
        """The same, for the penalty that the sampling error lacks beside the posterior."""
        return self._penalty_times(value, thetas)

    def confinement(self, value: Array) -> Callable[[Array], Array] | None:
        """If it has constraints: from an error in the unconstrained θ, to the θ that is then fitted."""
        return None

    def explain(self, status: Status) -> str:
        """Where the cause of a status lies, to follow its message."""
        return ""

    @property
    def basis(self) -> Basis:
        return self.model.basis

    def _refined(self, y: Array, step: Callable[[Residuals, Array], tuple], stages: Array) -> Residuals:
        """The sums about a pilot that takes each step(sums, stage) that says it is needed."""
        fixed, fixed_y = self.frozen(), stop_gradient(y)

        def attempt(sums: Residuals, stage: Array) -> tuple[Residuals, None]:
            move, needed = step(sums, stage)
            return only_if(needed, lambda: fixed._sums(fixed_y, sums.pilot + move), sums), None

        def refined() -> Residuals:
            return jax.lax.scan(attempt, start, stages)[0]

        start = fixed._sums(fixed_y, None)
        sums = (
            refined()
            if in_haste()
            else only_if(jax.vmap(partial(step, start))(stages)[1].any(), refined, start)
        )
        return with_derivatives(sums, type(self)._sums, self, y, sums.pilot)

    def reweighted(self, design: Design) -> "BasisProblem":
        return Placed(self.smoother, self.status, self.model).problem(design)

    def curve(self, value: Array) -> BasisCurve:
        return self.curve_of(self.theta(value))

    def curve_of(self, theta: Array) -> BasisCurve:
        return BasisCurve(basis=self.basis, theta=theta)

    def covariance(self, value: Array) -> Array:
        """That of the curve's `coef`, at σ² = 1."""
        return self.covariance_of(lambda theta: self.curve_of(theta).coef, value)

    def covariance_of(self, coefficients: Callable[[Array], Array], value: Array) -> Array:
        """That of a linear function of θ."""
        inverse = self.with_covariance(lambda _, d, variances: (d * variances[None]) @ d.T, value)
        apply = jax.vmap(coefficients, 1, 0)
        return apply(apply(inverse))

    def leverage(self, value: Array) -> Array:
        return self.with_covariance(hat_diagonal, value, at_data=True)

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        def at(self: BasisProblem, directions: Array, variances: Array, x: Array) -> Array:
            return self.basis.squares(x, directions, variances, deriv)

        return self.with_covariance(at, value, x)

    def theta_error(self, key: Array, value: Array) -> Array:
        """A draw with the posterior's covariance, at σ² = 1."""
        normals = jax.random.normal(key, (self.basis.size,))
        return self.with_covariance(lambda _, d, v, normals: d @ (jnp.sqrt(v) * normals), value, normals)

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        return self.basis.evaluate(x, self.theta_error(key, value), deriv)

    def sampling_root(self, value: Array, factors: Array | None) -> Array:
        """R with RRᵀ the covariance of θ, which is (BᵀWB + P)⁻¹ BᵀW diag(factors) B (BᵀWB + P)⁻¹."""

        def root(
            self: BasisProblem, directions: Array, variances: Array, value: Array, factors: Any
        ) -> Array:
            whitener, design = directions * jnp.sqrt(variances)[None], self.design
            filling = jnp.eye(len(whitener)) - whitener.T @ self._bias_times(value, whitener)  # needs no rows
            if factors is not None:
                filling += self.basis.gram(replace(design, weights=design.weights * (factors - 1)), whitener)
            return whitener @ square_root(filling)

        return self.with_covariance(root, value, value, factors, at_data=True)

    def sampling_error(self, value: Array, factors: Array | None) -> SamplingError:
        root = self.sampling_root(value, factors)
        return SamplingError(
            lambda x, deriv: self.basis.squares(x, root, jnp.ones(root.shape[1]), deriv),
            lambda key, x, deriv: self.basis.evaluate(x, self.draw_along(root, key), deriv),
            self.confined_draws(value, root, self.curve_of),
        )

    def confined_draws(self, value: Array, root: Array, curve_of: Callable[[Array], Curve]) -> Any:
        """The last entry of a `SamplingError` with this root."""
        if (confine := self.confinement(value)) is None:
            return None
        return lambda key, sd: curve_of(confine(sd * self.draw_along(root, key)))

    def draw_along(self, root: Array, key: Array) -> Array:
        """Unknowns whose covariance has this root."""
        return root @ jax.random.normal(key, root.shape[1:])

    def rows_of(self, value: Array, functionals: Array) -> Array:
        """The rows l with lᵀy = functionals @ θ, which are those of functionals (BᵀWB + P)⁻¹BᵀW."""

        def solve(_: BasisProblem, directions: Array, variances: Array, functionals: Array) -> Array:
            return (functionals @ directions * variances[None]) @ directions.T

        return self._rows_from(self.with_covariance(solve, value, functionals, at_data=True))

    def _rows_from(self, thetas: Array) -> Array:
        return jax.vmap(lambda theta: self.design.weigh(self.basis.evaluate(self.design.x, theta, 0)))(thetas)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        return self.rows_of(value, self.basis.rows(x, deriv))


def square_root(matrix: Array) -> Array:
    """The symmetric one, with its first derivative, for eigenvalues from 0 to about 1."""
    values, vectors = linalg.eigh(matrix)
    roots, change = (
        jnp.sqrt(jnp.maximum(values, 1e-14)),
        vectors.T @ (matrix - stop_gradient(matrix)) @ vectors,
    )
    return vectors @ (jnp.diag(roots) + change / (roots[:, None] + roots[None])) @ vectors.T


def hat_diagonal(problem: BasisProblem, directions: Array, variances: Array) -> Array:
    basis, design = problem.basis, problem.design
    own = basis.squares(design.x, directions, variances, 0)
    if design.correlation is None:
        return design.weights * own

    def covariance(pair: Array) -> Array:
        return jnp.prod(basis.images(pair, directions, 0), axis=0) @ variances

    pairs = jnp.stack([design.x, design.x[design.correlation.previous]], axis=1)
    return design.correlation.leverage(own, map_blocks(covariance, pairs, block_length(8 * len(variances))))
