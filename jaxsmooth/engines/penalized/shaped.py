"""A penalised problem whose unknowns must satisfy Cθ ≥ 0.

Its fit is the unconstrained one, projected. With the active constraints held as equalities it is linear,
which gives its df, leverage and rows. Its REML and its errors stay those of the unconstrained problem: the
equalities would claim that a flat stretch is known to be flat.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.engines.penalized.cone import Projection, project
from jaxsmooth.engines.penalized.mixed import MixedProblem
from jaxsmooth.engines.penalized.model import BasisProblem, hat_diagonal
from jaxsmooth.engines.penalized.spectral import SpectralProblem
from jaxsmooth.seam import ScanPlan, Totals, block_size
from jaxsmooth.support.loops import block_length
from jaxsmooth.trees import fields_of, pytree


class Shaped(BasisProblem):
    """It comes before an engine among the bases of a class."""

    constraints: Array

    def relaxed(self) -> Any:
        engine = type(self).__bases__[1]
        return engine(**fields_of(self, engine))

    def _root(self, value: Array) -> Array:
        return self.with_covariance(lambda _, along, variances: along * jnp.sqrt(variances)[None], value)

    def projection(self, value: Array) -> Projection:
        return project(self.relaxed().theta(value), self.constraints, self._root(value))

    def theta(self, value: Array) -> Array:
        return self.relaxed().theta(value) + self.projection(value).shift

    def totals(self, value: Array) -> Totals:
        free, (shift, distance, active, lost) = self.relaxed(), self.projection(value)
        totals, pulls = free.totals(value), self._penalty_times(value, jnp.column_stack([shift, lost]))
        rss = totals.rss + distance - pulls[:, 0] @ (2 * free.theta(value) + shift)
        return totals._replace(rss=rss, df=totals.df - jnp.sum(active) + jnp.sum(lost * pulls[:, 1:]))

    def likelihood(self, value: Array) -> tuple[Array, Array]:
        return self.relaxed().likelihood(value)

    def leverage(self, value: Array) -> Array:
        lost = self.projection(value).lost
        return self.relaxed().leverage(value) - hat_diagonal(self, lost, jnp.ones(lost.shape[1]))

    def rows_of(self, value: Array, functionals: Array) -> Array:
        lost = self.projection(value).lost
        return self.relaxed().rows_of(value, functionals) - self._rows_from(functionals @ lost @ lost.T)

    def confinement(self, value: Array) -> Callable[[Array], Array]:
        theta, root = self.relaxed().theta(value), self._root(value)
        return lambda error: theta + error + project(theta + error, self.constraints, root).shift

    def cost(self, value: Array) -> tuple:
        """The active constraints, all of them, and the RSS and the df without them."""
        return (
            jnp.sum(self.projection(value).active),
            len(self.constraints),
            *self.relaxed().totals(value)[:2],
        )

    @property
    def scan_plan(self) -> ScanPlan:
        free = self.relaxed().scan_plan
        block = block_length(4 * self.constraints.shape[-2] * self.constraints.shape[-1])
        return free._replace(
            kinked=True,
            block=min(free.block or block_size(self.relaxed()), block),
            totals_block=block,
            rough_df=lambda value: self.relaxed().totals(value).df,
            relaxed=self.relaxed,
        )


@pytree
class _Spectral(Shaped, SpectralProblem):
    constraints: Array


class _WithTerms(Shaped):
    def unknown_dfs(self: Any, value: Array) -> Array:
        lost = self.projection(value).lost
        return self.relaxed().unknown_dfs(value) - jnp.sum(lost * self.sums.product(lost), axis=1)

    def estimates(self, value: Array, whitener: Array) -> tuple[Array, Array]:
        return self.theta(value), self.unknown_dfs(value)


@pytree
class _Additive(_WithTerms, AdditiveProblem):
    constraints: Array


@pytree
class _Mixed(_WithTerms, MixedProblem):
    constraints: Array


_SHAPED = {own.__bases__[1]: own for own in (_Spectral, _Additive, _Mixed)}


def shaped(problem: BasisProblem, constraints: list[Array]) -> BasisProblem:
    """The problem under some blocks of constraints, if there are any."""
    if not sum(map(len, constraints)):
        return problem
    return _SHAPED[type(problem)](**fields_of(problem, problem), constraints=jnp.vstack(constraints))
