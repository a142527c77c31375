"""The derivative of a value that a search has found."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.seam import Scorable
from jaxsmooth.search.base import Choice, Path, score_status
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.derivatives import jvp_of_moving


def at_minimum(
    problem: Scorable, criterion: Criterion, t: Array, at_bound: Array, converged: Array, path: Path
) -> Choice:
    """The choice of the log value t, which moves with the problem as the minimum does.

    At a bound, a single value moves as its fixed df does. Among several, those at a bound stay put.
    """
    score, captured = jax.closure_convert(criterion.score, problem, t)

    def condition(t: Array, problem: Scorable, at_bound: Array, captured: list) -> Array:
        if t.ndim:
            return jnp.where(at_bound, t, jax.grad(lambda t: score(problem, jnp.exp(t), *captured))(t))
        slope = jax.jacfwd(lambda t: score(problem, jnp.exp(t), *captured))(t)
        return jnp.where(at_bound, problem.totals(jnp.exp(t)).df, slope)

    t = follow_root(condition, stop_gradient(t), (problem, at_bound, captured))
    status = worst(score_status(path.scores), flag(~converged, Status.NOT_CONVERGED))
    return Choice(jnp.exp(t), status, jnp.any(at_bound), path)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def follow_root(condition: Callable[..., Array], t: Array, args: tuple) -> Array:
    """t, with the derivative that keeps condition(t, *args) constant (the implicit function theorem).

    Unlike `lax.custom_root`, it does not trace the condition unless it is differentiated.
    """
    return t


@partial(follow_root.defjvp, symbolic_zeros=True)
def _follow_root_jvp(condition: Callable[..., Array], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    t, args = follow_root(condition, *primals), primals[1]
    slope = jax.jacfwd(condition)(t, *args)
    _, change = jvp_of_moving(partial(condition, t), args, tangents[1])
    if t.ndim:
        idle = jnp.diag(slope) == 0
        inverse = linalg.solve(jnp.where(idle[:, None] | idle[None], jnp.eye(len(t)), slope), jnp.eye(len(t)))
        return t, jnp.where(idle, 0, -inverse @ change)
    return t, change * jnp.where(slope != 0, -1 / jnp.where(slope != 0, slope, 1), 0)
