"""A pool of Laplace problems, solved, with the derivatives that the implicit function theorem gives."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import map_pool, total
from jaxsmooth.families.marginal import Minimum, minimize
from jaxsmooth.seam import Scorable, Totals
from jaxsmooth.search.implicit import follow_root
from jaxsmooth.support.derivatives import jvp_of_moving


class Solved(NamedTuple):
    logs: Array  # of the family's open parameters
    unknowns: Array  # at the mode


_minimize = jax.jit(minimize)  # a search then traces it once


def solve(batches: tuple, value: Array | None) -> tuple[Minimum, tuple[Solved, ...]]:
    """The minimum for a pool, at this value or the best, and each batch's mode. They move with the data."""
    found = _minimize(tuple(batch.frozen() for batch in batches), stop_gradient(value))
    shape = batches[0].value_shape
    count = math.prod(shape)

    def at(t: Array, value: Array | None) -> tuple[Array, Array]:
        return jnp.exp(t[:count]).reshape(shape) if value is None else value, t[count:]

    def condition(t: Array, batches: tuple, unknowns: tuple, value: Array | None, pinned: Array) -> Array:
        def score(t: Array) -> Array:
            return total(batches, map_pool(_score, batches, unknowns, common=at(t, value)))

        return jnp.where(pinned, t, jax.grad(score)(t))

    t = found.t
    if value is None or batches[0].family._open:
        t = follow_root(condition, t, (batches, found.unknowns, value, found.pinned))
    return found._replace(t=t), map_pool(following, batches, found.unknowns, common=at(t, value))


def following(curve: Any, unknowns: Array, value: Array, logs: Array) -> Solved:
    return Solved(logs, _follow_mode(unknowns, curve, value, logs))


def _score(curve: Any, unknowns: Array, value: Array, logs: Array) -> Array:
    unknowns = _follow_mode(unknowns, curve, value, logs)
    return jnp.add(*curve.posterior.score(curve.family._with_logs(logs), value, unknowns))


@jax.custom_jvp
def _follow_mode(unknowns: Array, curve: Any, value: Array, logs: Array) -> Array:
    """The mode, with its derivatives of every order."""
    return unknowns


@partial(_follow_mode.defjvp, symbolic_zeros=True)
def _follow_mode_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """At the mode, where Newton's step ends does not depend on where it starts."""
    unknowns = _follow_mode(*primals)

    def step(curve: Any, value: Array, logs: Array) -> Array:
        return curve.posterior.newton_step(curve.family._with_logs(logs), value, unknowns)

    return unknowns, jvp_of_moving(step, primals[1:], tangents[1:])[1]


def _solved_totals(curve: Any, solved: Solved, value: Array) -> Totals:
    """The deviance stands for the RSS."""
    curve = replace(curve, solved=solved)
    posterior, family, system = curve.posterior, curve.fitted_family, curve.system
    df = system.factor(value, system.sums(curve.working_rows()[0])).df()
    deviance = jnp.sum(posterior.rows.each(family.deviance, posterior.eta(solved.unknowns)))
    loss, log_det = posterior.score(family, value, solved.unknowns)
    return Totals(deviance, df, loss - _gaussian_constant(curve), log_det)


def _gaussian_constant(curve: Scorable) -> Array:
    """What `reml` adds for the density of known Gaussian errors."""
    return curve.n * math.log(2 * math.pi) - curve.design.log_weights


def totals_of(batches: tuple, value: Array) -> Totals:
    return total(batches, map_pool(_solved_totals, batches, solve(batches, value)[1], common=(value,)))


def likelihood_of(batches: tuple, value: Array) -> tuple[Any, Any]:
    if not batches[0].is_frozen:
        return totals_of(batches, value)[2:]
    # A search gets its derivatives from the expansion that the minimum has already.
    fixed, count = stop_gradient(value), value.size
    point = _minimize(stop_gradient(batches), fixed).point
    constant = total(
        batches, map_pool(lambda curve: _gaussian_constant(curve) + curve.reml_constant, batches)
    )
    change = jnp.log(jnp.where((fixed > 0) & (fixed < jnp.inf), value / fixed, 1)).ravel()
    return point.score - constant, (point.slope[:count] + point.hessian[:count, :count] @ change / 2) @ change
