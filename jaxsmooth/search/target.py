"""Values that need no criterion: given outright, or through their df."""

from typing import Any

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxsmooth.seam import Scorable
from jaxsmooth.search.base import Choice, Search
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.search.implicit import follow_root
from jaxsmooth.search.limits import solve_df
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree, static, traced


@pytree
class Given(Search):
    value: Any = traced(ndim=0)
    by_criterion: bool = static(default=False)  # a search over other data may have found it

    def width(self, problem: Scorable) -> int:
        return 1

    def choose(self, problem: Scorable, criterion: Criterion) -> Choice:
        return Choice.unsearched(self.value, flag(False, Status.OK))


@pytree
class TargetDf(Search):
    df: Any = traced(ndim=0)
    by_criterion = False

    def width(self, problem: Scorable) -> int:
        return 1

    def choose(self, problem: Scorable, criterion: Criterion) -> Choice:
        frozen, wanted = problem.frozen(), stop_gradient(self.df)
        least, most = frozen.df_limits()
        reachable = (least <= wanted) & (wanted <= most)
        rough, smooth = frozen.log_span()
        # The limits themselves lie at 0 and ∞, so aim just inside them.
        reach = 20 * jnp.sign(smooth - rough)
        target = jnp.clip(wanted, least * (1 + 1e-11) + 1e-11, most * (1 - 1e-11))
        ends = (rough - reach, smooth + reach)
        t = solve_df(frozen, lambda value: frozen.totals(value).df, target, ends, reachable, 1e-10)
        t = follow_root(lambda t, problem, df: problem.totals(jnp.exp(t)).df - df, t, (problem, self.df))
        return Choice.unsearched(jnp.exp(t), flag(~reachable, Status.DF_UNREACHABLE))
