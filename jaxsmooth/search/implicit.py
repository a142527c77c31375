"""The derivative of a value that a search has found."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth import linalg
from jaxsmooth.criteria import Criterion
from jaxsmooth.derivatives import jvp_of_moving
from jaxsmooth.seam import Problem


def follow_minimum(problem: Problem, criterion: Criterion, t: Array, at_bound: Array) -> Array:
    """The log value t, moving with the problem as the minimum does.

    At a bound, a single value moves as its fixed df does. Among several, those at a bound stay put.
    """
    score, captured = jax.closure_convert(criterion.score, problem, t)

    def condition(t: Array, problem: Problem, at_bound: Array, captured: list) -> Array:
        if t.ndim:
            return jnp.where(at_bound, t, jax.grad(lambda t: score(problem, jnp.exp(t), *captured))(t))
        slope = jax.jacfwd(lambda t: score(problem, jnp.exp(t), *captured))(t)
        return jnp.where(at_bound, problem.totals(jnp.exp(t)).df, slope)

    return follow_root(condition, jax.lax.stop_gradient(t), (problem, at_bound, captured))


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
