"""The best of the user's own values."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsmooth.criteria import Criterion
from jaxsmooth.seam import Problem
from jaxsmooth.search.base import Choice, Path, Search, score_all, score_status, ties_for_best
from jaxsmooth.trees import pytree, traced


@pytree
class Grid(Search):
    """Score every value in one `vmap` and take the best. The chosen value has zero derivative.

    Attributes:
        values: Shape (G,): λ or bandwidths themselves, never their logs.
    """

    values: Any = traced(ndim=1, kw_only=False)

    def width(self, problem: Problem) -> int:
        return self.values.shape[-1]

    def choose(self, problem: Problem, criterion: Criterion) -> Choice:
        frozen, values = problem.frozen(), jax.lax.stop_gradient(self.values)
        scores = jax.lax.stop_gradient(score_all(frozen, criterion, values))
        rough, smooth = frozen.log_span()
        toward_smooth = jnp.where(smooth < rough, -1.0, 1.0)
        value = toward_smooth * jnp.max(jnp.where(ties_for_best(scores), toward_smooth * values, -jnp.inf))
        value = jnp.where(jnp.all(problem.smoother.admits(values)), value, jnp.nan)
        at_bound = (value == jnp.min(values)) | (value == jnp.max(values))
        return Choice(value, score_status(scores), at_bound, Path(values, scores))
