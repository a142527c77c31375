"""Sums over rows that add across chunks and devices, and the problem that they define.

All the parts use one model, whose basis depends on no data. Each sums the residuals from a pilot fit of
its own, since sums of y itself would cancel on a high baseline. Adding parts moves them to a common pilot.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.engines.penalized.model import Model, Placed
from jaxsmooth.engines.penalized.sums import Gram, Residuals, residual_sums
from jaxsmooth.seam import Design, Noise, Problem
from jaxsmooth.seam.scoring import rounding_of
from jaxsmooth.seam.storage import Streamed
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.distinct import row_keys
from jaxsmooth.support.numerics import extremes
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import per_row

# For a pilot's three stages. The last is firm, or a few rows would send it far along weak directions.
_RIDGES = np.array([0, 1e-13, 1e-6])


class Tallies(NamedTuple):
    """The sums that simply add."""

    n: Array
    weight: Array  # Σ w
    log_weights: Array  # Σ log w
    squares: Array  # Σ wy²


class Moments(NamedTuple):
    gram: Gram
    response: Residuals
    tallies: Tallies
    extent: Array  # the least and the greatest x
    keys: Array  # hashes of distinct rows, then 0: all of them, or too many to limit a search

    def scaled(self, factor: Array) -> "Moments":
        """The moments with every weight multiplied by a factor."""
        (matrix, root, columns), (pilot, products, squares) = self.gram, self.response
        n, weight, log_weights, total = self.tallies
        gram = Gram(factor * matrix, None if root is None else stop_gradient(factor) ** 0.5 * root, columns)
        tallies = Tallies(n, factor * weight, log_weights + n * jnp.log(factor), factor * total)
        return Moments(gram, Residuals(pilot, factor * products, factor * squares), tallies, *self[3:])


@compiled()
def summarize(model: Model, x: Array, y: Array, weights: Array) -> Moments:
    """The moments of finite rows."""
    basis, live = model.basis, weights > 0
    n = jnp.sum(live)
    design = Design(x=x, weights=weights, levels=jnp.zeros(0), level_count=n, n=n, storage=Streamed())
    gram, fixed = model.gram(design), stop_gradient((basis, design, y))
    start = residual_sums(*fixed, None)
    response = _settle(model, gram.matrix, start, lambda pilot: residual_sums(*fixed, pilot))
    log_weights = with_derivatives(_log_sum_fast(stop_gradient(weights)), _log_sum, weights)
    extent = stop_gradient(jnp.stack(extremes(x, per_row(live, x))))
    response = with_derivatives(response, residual_sums, basis, design, y, response.pilot)
    tallies = Tallies(n, jnp.sum(weights), log_weights, start.squares)
    return Moments(gram, response, tallies, extent, _some_keys(x, y, live, 2 * basis.size))


def _some_keys(x: Array, y: Array, live: Array, count: int) -> Array:
    """Hashes of so many distinct rows. The first rows nearly always hold enough, which spares a sort."""

    def among(size: int) -> Array:
        return _distinct(jnp.where(live[:size], row_keys(jnp, x[:size], y[:size]) | np.uint64(1), 0), count)

    first = among(8 * count)
    if len(x) <= 8 * count:
        return first
    return jax.lax.cond(jnp.all(first > 0), lambda: first, lambda: among(len(x)))


def _distinct(keys: Array, count: int) -> Array:
    return ~jnp.unique(~keys, size=count, fill_value=~np.uint64(0))  # the largest, so that 0 comes last


def _log_sum(weights: Array) -> Array:
    return jnp.sum(jnp.log(jnp.where(weights > 0, weights, 1)))


def _log_sum_fast(weights: Array) -> Array:
    return jax.lax.cond(jnp.all((weights == 0) | (weights == 1)), lambda _: 0.0, _log_sum, weights)


def combine(model: Model, parts: Moments) -> Moments:
    """The total of moments that are stacked along a leading axis."""
    gram, tallies = jax.tree.map(lambda leaf: jnp.sum(leaf, axis=0), (parts.gram, parts.tallies))
    if parts.gram.root is not None:
        gram = gram._replace(root=linalg.qr_upper(parts.gram.root.reshape(-1, model.basis.size)))

    def about(parts: Moments, pilot: Array) -> Residuals:
        _, products, squares = jax.vmap(Residuals.about, (0, None, 0))(parts.response, pilot, parts.gram)
        return Residuals(pilot, jnp.sum(products, axis=0), jnp.sum(squares))

    fixed = stop_gradient(parts)
    start = about(fixed, fixed.response.pilot[jnp.argmax(fixed.tallies.weight)])
    pilot = _settle(model, gram.matrix, start, lambda pilot: about(fixed, pilot)).pilot
    extent = jnp.stack([jnp.min(parts.extent[:, 0], axis=0), jnp.max(parts.extent[:, 1], axis=0)])
    return Moments(gram, about(parts, pilot), tallies, extent, _distinct(parts.keys, parts.keys.shape[1]))


def _settle(model: Model, gram: Array, start: Residuals, about: Callable[[Array], Residuals]) -> Residuals:
    """Move the pilot while that removes nearly all of the residuals, by as few unknowns as will do.

    They are the first, which is the constant, then the unpenalised ones, then all. So a baseline never
    leaks into unknowns that these rows leave open, where other rows would have to cancel it.
    """
    gram, free = stop_gradient(gram), model.free
    stages = jnp.stack([jnp.arange(len(gram)) == 0, free, jnp.ones_like(free)])
    sizes = jnp.diag(gram)

    def attempt(state: tuple) -> tuple:
        stage, passes, response = state
        scale = jnp.where(stages[stage] & (sizes > 0), jax.lax.rsqrt(sizes), 0)
        ridge = jnp.where(scale > 0, jnp.asarray(_RIDGES)[stage], 1)
        matrix = gram * jnp.outer(scale, scale) + jnp.diag(ridge)
        step = scale * linalg.solve(matrix, scale * response.products)
        helps = step @ response.products > 0.99 * response.squares
        response = jax.lax.cond(helps, lambda: about(response.pilot + step), lambda: response)
        return stage + ~helps, passes + helps, response

    return jax.lax.while_loop(lambda state: (state[0] < 3) & (state[1] < 6), attempt, (0, 0, start))[2]


@compiled()
def move_origin(moments: Moments, old: Model, new: Model, origin: Array) -> Moments:
    """The moments for a model with this origin, whose functions differ from the old ones by constants."""
    shift = (new.basis.rows(origin[None], 0) - old.basis.rows(origin[None], 0))[0]
    change, (pilot, products, squares) = jnp.eye(len(shift)).at[0].add(shift), moments.response
    gram = jax.tree.map(lambda part: part @ change, moments.gram)
    response = Residuals(pilot.at[0].add(-shift @ pilot), products @ change, squares)
    return moments._replace(gram=gram._replace(matrix=change.T @ gram.matrix), response=response)


@compiled("bare")
def problem_of(placed: Placed, moments: Moments, noise: Noise, bare: bool) -> Problem:
    """The whole problem, whose design has no rows. A `bare` x is a basis matrix, and has no levels."""
    (n, weight, log_weights, squares), (low, high) = moments.tallies, moments.extent
    ends = jnp.stack([low, jnp.where(high > low, high, jnp.inf)], axis=-1)
    design = Design.without_rows(n, weight / jnp.maximum(n, 1), log_weights)
    design = replace(design, x=moments.extent[:0], levels=design.levels if bare else ends)
    problem = placed.problem(design, moments.gram)
    response = problem.respond_to(moments.gram, moments.response)
    distinct = jnp.where(jnp.all(moments.keys > 0), n, jnp.sum(moments.keys > 0))
    problem = replace(problem, y=jnp.zeros(0), response=response)
    return replace(problem, distinct_rows=distinct, rounding=rounding_of(squares), noise=noise)
