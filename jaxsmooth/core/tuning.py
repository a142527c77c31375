"""The two ways to choose: each curve on its own, or all of them together."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import Batches, pool
from jaxsmooth.core.read import map_curves
from jaxsmooth.engines.penalized.misfit import CLEAR_MISFIT
from jaxsmooth.engines.penalized.model import BasisProblem
from jaxsmooth.inputs.sharded import split_of
from jaxsmooth.seam import Problem, Scorable, block_size
from jaxsmooth.seam.scoring import relaxed, search_work
from jaxsmooth.seam.storage import Sharded
from jaxsmooth.search import Choice, Descent, Grid, Method, Search, criteria
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.search.target import Given
from jaxsmooth.status import FIRST_FAILURE, Status, flag, worst
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import pytree, static, with_axes


@pytree
class Tuning:
    """Each curve gets its own value. It takes one batch at a time, and its search has that batch's axes."""

    search: Search
    criterion: Criterion
    method: Method = static()
    shared = False

    def current(self, problem: Problem) -> Self:
        """With what a user's criterion captures now."""
        return replace(self, criterion=self.criterion.current(problem))

    def choose(self, batches: Batches) -> list[tuple[Problem, Choice]]:
        return [(batch, choose(batch, self._placed(batch), self.criterion)) for batch in batches]

    def map_pools(self, function: Callable[..., tuple], batches: Batches, *args: Any, block: int) -> tuple:
        """function(batches, search, *args) for each pool of curves that share a value, `block` at a time.

        It gives a result for each of its batches. The arguments have batch axes if the search has.
        """
        (batch,) = batches
        return map_curves(lambda one, *rest: function((one,), *rest), batch, self.search, *args, block=block)

    def _placed(self, problem: Problem) -> Search:
        """The search, told how its grid is sharded, unless the data already keep the devices busy."""
        search, storage = self.search, problem.design.storage
        if not isinstance(search, Grid) or storage.curve_split or isinstance(storage, Sharded):
            return search
        return replace(search, split=split_of(search.values, -1 - len(problem.smoother.value_shape)))


@pytree
class SharedTuning(Tuning):
    """All the curves get one value and one σ². It takes every batch at once, and its search has no axes."""

    shared = True

    def choose(self, batches: Batches) -> list[tuple[Problem, Choice]]:
        results = _choose_shared(batches, self._placed(batches[0]), self.criterion)
        return [(replace(b, noise=noise), own) for b, (noise, own) in zip(batches, results, strict=True)]

    def map_pools(self, function: Callable[..., tuple], batches: Batches, *args: Any, block: int) -> tuple:
        return function(batches, self.search, *args)


def _work(problem: Scorable, search: Search, criterion: Criterion) -> float:
    derivatives = 256 if isinstance(search, Descent) else 1  # which are slowest in haste
    return search_work(problem) * max(derivatives, search.path_length(problem.smoother) / 64)


@compiled(work=_work)
def choose(problem: Scorable, search: Search, criterion: Criterion) -> Choice:
    """Each curve's value, which is NaN where its status is a failure."""

    def one(problem: Scorable, search: Search) -> Choice:
        choice = search.choose(relaxed(problem) if criterion.relaxes else problem, criterion)
        if search.by_criterion and isinstance(problem, BasisProblem):
            choice = choice._replace(misfits=relaxed(problem).frozen().misfits())
        return assessed(problem, choice, search.by_criterion)

    return map_curves(one, problem, search, block=searches_at_once(problem, search, criterion))


def assessed(problem: Scorable, choice: Choice, by_criterion: bool) -> Choice:
    """With all that can be said against it in its status."""
    valid = jnp.all(problem.smoother.admits(choice.value))
    status = worst(choice.status, flag(~valid, Status.BAD_VALUE), problem.objection(choice.value))
    if by_criterion:
        status = jnp.maximum(status, problem.frozen().advice(stop_gradient(choice.value)))
    if choice.misfits is not None:
        status = jnp.maximum(status, flag(jnp.any(choice.misfits > CLEAR_MISFIT), Status.BASIS_TOO_SMALL))
    status = first_cause(problem.status, status)
    return choice._replace(value=jnp.where(status < FIRST_FAILURE, choice.value, jnp.nan), status=status)


def searches_at_once(problem: Scorable, search: Search, criterion: Criterion) -> int:
    problem = relaxed(problem) if criterion.relaxes else problem
    return block_size(problem, criterion.reads_rows) // search.width(problem)


def first_cause(earlier: jax.Array, later: jax.Array) -> jax.Array:
    """After a failure, the later status tells only of the NaN that was passed on."""
    return jnp.where(earlier >= FIRST_FAILURE, earlier, jnp.maximum(earlier, later))


@compiled()
def _choose_shared(batches: Batches, search: Search, criterion: Criterion) -> list[tuple]:
    pooled, search = pool(batches, search)
    common = choose(pooled, search, criterion)
    noise = replace(pooled.noise, pooled=criteria.noise_variance(pooled, pooled.totals(common.value)))

    def of_batch(batch: Problem) -> tuple:
        value, path, its_noise = with_axes((common.value, common.path, noise), batch.status.ndim)
        own = choose(batch, Given(value=value, by_criterion=search.by_criterion), criterion)
        status = first_cause(batch.status, first_cause(common.status, own.status))
        at_bound = jnp.broadcast_to(common.at_bound, status.shape)
        return its_noise, own._replace(status=status, at_bound=at_bound, path=path)

    return [of_batch(batch) for batch in batches]
