"""The best of the user's own values."""

from typing import Any

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxsmooth.seam import Scorable, Smoother
from jaxsmooth.search.base import Choice, Path, Search, score_all, score_status, ties_for_best
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.support.devices import Split
from jaxsmooth.trees import pytree, static, traced


@pytree
class Grid(Search):
    """Score every value, in blocks, and take the best. The chosen value has zero derivative.

    Attributes:
        values: Shape (G,), or (G, J) for J penalties: λ or bandwidths themselves, never their logs.
    """

    values: Any = traced(ndim=1, kw_only=False)
    split: Split | None = static(default=None, repr=False)  # of the values over devices

    def width(self, problem: Scorable) -> int:
        return self.path_length(problem.smoother)

    def path_length(self, smoother: Smoother) -> int:
        return self.values.shape[-1 - len(smoother.value_shape)]

    def choose(self, problem: Scorable, criterion: Criterion) -> Choice:
        frozen, values = problem.frozen(), stop_gradient(self.values)
        if self.split is None:
            scores = score_all(frozen, criterion, values)
        else:
            scores = self.split.map(lambda problem, own: score_all(problem, criterion, own), frozen, values)
        scores = stop_gradient(scores)
        rough, smooth = frozen.log_span()
        logs = jnp.log(jnp.clip(values, 1e-300, 1e300)).reshape(len(values), -1)
        smoothness = logs @ jnp.where(smooth < rough, -1.0, 1.0).reshape(-1)
        best = jnp.arange(len(values)) == jnp.argmax(jnp.where(ties_for_best(scores), smoothness, -jnp.inf))
        # Unlike indexing, a reduction leaves values that are spread over devices where they are.
        value = jnp.max(values, 0, where=jnp.expand_dims(best, range(1, values.ndim)), initial=-jnp.inf)
        value = jnp.where(jnp.all(problem.smoother.admits(values)), value, jnp.nan)
        at_bound = jnp.any((value == jnp.min(values, axis=0)) | (value == jnp.max(values, axis=0)))
        return Choice(value, score_status(scores), at_bound, Path(values, scores))
