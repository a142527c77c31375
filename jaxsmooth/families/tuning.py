"""Any search, for curves under a family."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import map_pool, pool
from jaxsmooth.core.read import map_curves
from jaxsmooth.core.tuning import Tuning, assessed, choose, first_cause
from jaxsmooth.families.implicit import Solved, solve
from jaxsmooth.families.marginal import Reached
from jaxsmooth.families.problem import LaplacePool, LaplaceProblem
from jaxsmooth.families.shaped import confined
from jaxsmooth.seam.scoring import block_size, search_work
from jaxsmooth.search import Choice, Newton, Scan, Search
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.search.target import Given
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import with_axes

Batches = tuple[Any, ...]  # of Laplace problems
_TETHERED = 1e-3  # df. A direction in which the data are separated gives about 0.04, and others 1e-10


def started(batch: LaplaceProblem) -> LaplaceProblem:
    start, status = _start(batch)
    return replace(batch, start=start, status=status)


@compiled(work=lambda batch: search_work(batch) / 8)
def _start(batch: LaplaceProblem) -> tuple:
    return map_curves(LaplaceProblem.started, batch)


def tune(batches: Batches, tuning: Tuning) -> list[tuple[LaplaceProblem, Choice]]:
    """Each batch, solved at its values."""
    found = _tune(batches, tuning)
    return [
        (replace(batch, solved=solved), choice)
        for batch, (solved, choice) in zip(batches, found, strict=True)
    ]


def _work(batches: Batches, tuning: Tuning) -> float:
    return sum(map(search_work, batches)) * tuning.search.path_length(batches[0].smoother)


@compiled(work=_work)
def _tune(batches: Batches, tuning: Tuning) -> tuple:
    search, first = tuning.search, batches[0]
    # The default search gathers the unfinished curves of a long block into short ones.
    is_scan = search.path_length(first.smoother) > 1
    block = block_size(first) // search.width(first) if is_scan else 8 * block_size(first)
    return tuning.map_pools(partial(_tune_pool, criterion=tuning.criterion), batches, block=block)


def _tune_pool(batches: Batches, search: Search, criterion: Criterion) -> tuple:
    if isinstance(search, Scan | Newton):
        found, solved = solve(batches, None)
        value = jnp.exp(found.t[: found.path.values[0].size]).reshape(batches[0].value_shape)
        common = Choice(value, flag(False, Status.OK), found.at_bound, found.path)
    else:
        if isinstance(search, Given):
            common = Choice.unsearched(search.value, flag(False, Status.OK))
        else:
            common = choose(*pool(batches, search, LaplacePool), criterion)
        found, solved = solve(batches, common.value)
    failed = flag(~jnp.isfinite(found.point.score), Status.NO_MODE)
    status = first_cause(common.status, worst(failed, flag(~found.converged, Status.NOT_CONVERGED)))

    def finish(curve: LaplaceProblem, solved: Solved, mode: Reached, value: Array, status: Array) -> tuple:
        is_separated = (mode.tethered > _TETHERED) | ((status == Status.NOT_CONVERGED) & (mode.faint > 0))
        status = worst(status, flag(is_separated, Status.SEPARATED))
        misfits = (
            replace(curve.frozen(), solved=stop_gradient(solved)).misfits() if search.by_criterion else None
        )
        solved, failed = confined(curve, solved, value)
        choice = Choice.unsearched(value, first_cause(status, failed))._replace(misfits=misfits)
        return solved, assessed(curve, choice, search.by_criterion)

    def of_batch(batch: LaplaceProblem, own: Choice) -> Choice:
        at_bound = jnp.broadcast_to(common.at_bound, own.status.shape)
        return own._replace(at_bound=at_bound, path=with_axes(common.path, own.status.ndim))

    results = map_pool(finish, batches, solved, found.point.modes, common=(common.value, status))
    return tuple(
        (own, of_batch(batch, choice)) for batch, (own, choice) in zip(batches, results, strict=True)
    )
