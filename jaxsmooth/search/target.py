"""Values that need no criterion: given outright, or through their df."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.criteria import Criterion
from jaxsmooth.seam import Problem
from jaxsmooth.search.base import Choice, Path, Search, follow_root, solve_df
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree, traced


def _unsearched(value: Array, status: Array) -> Choice:
    return Choice(value, status, jnp.array(False), Path(jnp.zeros((0, *value.shape)), jnp.zeros(0)))


@pytree
class Given(Search):
    value: Any = traced(ndim=0)

    def width(self, problem: Problem) -> int:
        return 1

    def choose(self, problem: Problem, criterion: Criterion) -> Choice:
        return _unsearched(self.value, flag(False, Status.OK))


@pytree
class TargetDf(Search):
    df: Any = traced(ndim=0)

    def width(self, problem: Problem) -> int:
        return 1

    def choose(self, problem: Problem, criterion: Criterion) -> Choice:
        frozen, wanted = problem.frozen(), jax.lax.stop_gradient(self.df)
        least, most = frozen.df_limits()
        reachable = (least <= wanted) & (wanted <= most)
        rough, smooth = frozen.log_span()
        # The limits themselves lie at 0 and ∞, so aim just inside them.
        reach = 20 * jnp.sign(smooth - rough)
        target = jnp.clip(wanted, least * (1 + 1e-11) + 1e-11, most * (1 - 1e-11))
        ends = (rough - reach, smooth + reach)
        t = solve_df(frozen, lambda value: frozen.totals(value).df, target, ends, reachable, 1e-10)
        t = follow_root(lambda t, problem, df: problem.totals(jnp.exp(t)).df - df, t, (problem, self.df))
        return _unsearched(jnp.exp(t), flag(~reachable, Status.DF_UNREACHABLE))
