"""Searches where the score is a step function: a degree, a number of bins, a boxcar's width.

There is nothing to refine and no slope to follow, so the chosen value has zero derivative.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.tree_util import Partial

from jaxsmooth.seam import Scorable
from jaxsmooth.search import criteria
from jaxsmooth.search.base import Choice, Path, Search, score_all, score_status, ties_for_best
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.search.limits import most_df, scan_outward
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree, select, take, traced

_DF = Criterion(name="df", score=Partial(criteria.df), reads_rows=False)


@pytree
class ScanSteps(Search):
    """The best of the problem's candidates."""

    def choose(self, problem: Scorable, criterion: Criterion) -> Choice:
        frozen = problem.frozen()

        def best(path: Path) -> Array:
            return jnp.argmax(ties_for_best(path.scores))

        def zoom(values: Array, _: None = None) -> tuple[Array, Path]:
            path = Path(values, stop_gradient(score_all(frozen, criterion, values)))
            ends = values[jnp.clip(best(path) + np.array([-1, 1]), 0, len(values) - 1)]
            return jnp.linspace(ends[0], ends[1], len(values)), path

        def scan(df: Array, is_last: Array | bool) -> Path:
            values, zooms = frozen.candidates(df), frozen.scan_plan.zooms
            if not zooms:
                return zoom(values)[1]
            path = jax.tree.map(jnp.ravel, jax.lax.scan(zoom, values, length=1 + zooms)[1])
            return take(path, jnp.argsort(jnp.abs(path.values - values[0])))

        def too_rough(path: Path) -> Array:
            return (best(path) > 0) & (frozen.totals(path.values[best(path)]).df > most_df(frozen))

        def cut(path: Path) -> Path:
            kept = jnp.minimum(jnp.arange(len(path.values)), best(path) - 1)
            return take(path, kept)

        path = jax.lax.while_loop(too_rough, cut, scan_outward(frozen, scan))
        value = path.values[best(path)]
        at_bound = (value == path.values[0]) | (value == path.values[-1])
        return Choice(value, score_status(path.scores), at_bound, path)


@pytree
class NearestDf(Search):
    """The value whose df is nearest: first among the candidates, then between two that straddle it."""

    df: Any = traced(ndim=0)
    by_criterion = False

    def choose(self, problem: Scorable, criterion: Criterion) -> Choice:
        frozen, wanted = problem.frozen(), stop_gradient(self.df)
        least, most = frozen.df_limits()

        def zoom(_: Array, state: tuple) -> tuple:
            value, miss, values = state
            dfs = score_all(frozen, _DF, values)
            best = jnp.argmax(ties_for_best(jnp.abs(dfs - wanted)))
            found = values[best], jnp.abs(dfs[best] - wanted)
            above = jnp.where(jnp.any(dfs >= wanted), jnp.argmax(dfs >= wanted), len(dfs) - 1)
            between = jnp.linspace(values[jnp.maximum(above - 1, 0)], values[above], len(values))
            between = jnp.round(between) if problem.smoother.whole else between
            return *select(found[1] < miss, found, (value, miss)), between

        values = frozen.candidates(jnp.clip(wanted, least, most))
        value = jax.lax.fori_loop(0, 2, zoom, (values[0], jnp.array(jnp.inf), values))[0]
        status = flag(~((least <= wanted) & (wanted <= most)), Status.DF_UNREACHABLE)
        return Choice.unsearched(value, status)
