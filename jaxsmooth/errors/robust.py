"""Errors with outliers: weights that set them aside, found by refitting in a compiled loop."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import Batches, map_pool, pool
from jaxsmooth.core.read import read
from jaxsmooth.core.tuning import Tuning, choose, searches_at_once
from jaxsmooth.errors.model import ErrorModel, Findings, Independent, Solution, solutions
from jaxsmooth.seam import Problem, block_size
from jaxsmooth.seam.problem import reweight
from jaxsmooth.search import Search
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.status import Status, flag
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.text import value_range
from jaxsmooth.trees import pytree

_FULL, _NONE = 2.5, 5.0  # the robust s.d. up to which a row keeps its weight, and from which it has none
_MAD_TO_SD = 1.482602218505602
_FREE_STEPS, _MAX_STEPS = 8, 100
_TOLERANCE, _SETTLED = 1e-7, 1e-3  # the change in a share that ends the loop, and that is too small to matter


@pytree
class Robust(ErrorModel):
    """Errors with outliers, for any smoother.

    A row keeps its whole weight while its residual is within 2.5 robust s.d., and has none beyond 5.
    The weights, the scale and the amount of smoothing are found together.
    """

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        return solutions(tuning, set_aside(batches, tuning))

    def stages(self) -> list[ErrorModel]:
        # On too coarse a basis a real peak would be set aside, and then nothing would ask for a finer one.
        return [Independent(), self]


@pytree
class _Findings(Findings):
    kept: Array
    settled: Array

    def summary(self) -> list[str]:
        count = value_range(np.sum(np.asarray(self.kept) < 0.5, axis=-1), ",")
        return [f"set aside {count} {'row' if count == '1' else 'rows'}"]

    def advice(self, status: Status) -> str | None:
        if status != Status.NOT_CONVERGED or np.all(self.settled):
            return None
        return (
            "The weights of Robust() did not settle, so some rows are neither clearly outliers nor clearly "
            "not. Give `df` to hold the smoothing still, or set those rows to NaN and leave `errors` out."
        )


@compiled()
def set_aside(batches: Batches, tuning: Tuning) -> tuple:
    block = min(block_size(batches[0]), searches_at_once(batches[0], tuning.search, tuning.criterion))
    return tuning.map_pools(partial(_settle, criterion=tuning.criterion), batches, block=block)


def _settle(batches: Batches, search: Search, criterion: Criterion) -> tuple:
    """Each batch's problem and findings.

    The shares of their weights that the rows keep are exactly 1 for nearly all Gaussian errors. So σ̂, the
    criteria and the bands keep their meaning.
    """
    ones, by_batch = ravel_pytree([jnp.ones((*b.status.shape, b.y.shape[-1])) for b in batches])

    def step(shares: Array, batches: Batches, search: Search, criterion: Criterion) -> Array:
        refitted = map_pool(_keeping, batches, by_batch(shares))
        value = choose(*pool(refitted, search), criterion).value
        found = zip(*map(partial(_sizes, value), batches, refitted), strict=True)
        sizes, scales = (ravel_pytree(part)[0] for part in found)
        if batches[0].status.ndim:  # the pool's scale steadies a short curve, and its own spares a wild one
            scales = jnp.maximum(scales, _MAD_TO_SD * jnp.nanmedian(sizes))
        known = jnp.isfinite(sizes)
        sizes = jnp.where(known, sizes, 0) / jnp.where(known, scales, 1)
        return jnp.where(known, (1 - jnp.clip((sizes - _FULL) / (_NONE - _FULL), 0, 1) ** 2) ** 2, shares)

    def iterate(state: tuple) -> tuple:
        count, shares, last, rate = state
        move = step(shares, *stop_gradient((batches, search, criterion))) - shares
        # Steps that undo over half of the last would swing about the fixed point, so they shorten.
        turned = (2 * move + last) @ last < 0
        rate = jnp.where(turned & (count >= _FREE_STEPS), jnp.maximum(rate / 2, 1 / 8), rate)
        return count + 1, shares + rate * move, move, rate

    def moving(state: tuple) -> Array:
        return (jnp.max(jnp.abs(state[2])) > _TOLERANCE) & (state[0] < _MAX_STEPS)

    _, shares, last, _ = jax.lax.while_loop(moving, iterate, (0, ones, ones, 1.0))

    def followed(shares: Array, *args: object) -> Array:
        """More steps from the fixed point. It attracts, so their derivative tends to its own."""
        return jax.lax.scan(lambda shares, _: (step(shares, *args), None), shares, length=12)[0]  # type: ignore[arg-type]

    def finish(curve: Problem, shares: Array, last: Array) -> tuple:
        settled, problem = ~(jnp.max(jnp.abs(last)) > _SETTLED), _keeping(curve, shares)
        status = jnp.maximum(problem.status, flag(~settled, Status.NOT_CONVERGED))
        return replace(problem, status=status), _Findings(errors=Robust(), kept=shares, settled=settled)

    shares = with_derivatives(shares, followed, shares, batches, search, criterion)
    return map_pool(finish, batches, by_batch(shares), by_batch(last))


def _keeping(curve: Problem, shares: Array) -> Problem:
    return reweight(curve, curve.design.weights * shares)


def _sizes(value: Array, given: Problem, refitted: Problem) -> tuple[Array, Array]:
    """Each row's standardised residual from the median, or NaN if it has no weight, and its curve's scale."""
    residuals, leverage, rounding = read(_at_rows, refitted, value)
    weights = given.design.weights
    # A fit chases an outlier of high leverage, which hides it unless its residual is standardised.
    errors = residuals * jnp.sqrt(jnp.where(weights > 0, weights, 1) / (1 + 1e-9 - leverage))
    errors = jnp.where((weights > 0) & jnp.isfinite(errors), errors, jnp.nan)
    sizes = jnp.abs(errors - jnp.nanmedian(errors, axis=-1, keepdims=True))
    floor = jnp.maximum(rounding, given.noise.known + 1e-300)
    scale = jnp.maximum(_MAD_TO_SD * jnp.nanmedian(sizes, axis=-1, keepdims=True), floor)
    return sizes, jnp.broadcast_to(scale, sizes.shape)


def _at_rows(problem: Problem, value: Array) -> tuple[Array, Array, Array]:
    """Where most rows fit exactly, the scale needs a floor. Only kept rows set it, and no fill value."""
    y, weights = problem.y, problem.design.weights
    spread = jnp.max(jnp.sqrt(weights) * jnp.abs(y - y[jnp.argmax(weights)]), keepdims=True)
    floor = stop_gradient(1e-9 * spread + jnp.sqrt(problem.rounding))
    return y - problem.fitted(value), problem.leverage(value), floor
