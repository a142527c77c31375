"""Sums over rows that add across chunks and devices, and the problem that they define.

The basis comes from a blank problem, which is prepared on stand-in rows and so depends on no data.
Each part sums the residuals from a pilot fit of its own, since sums of y itself would cancel on a
high baseline. Adding parts moves them to a common pilot.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.derivatives import with_derivatives
from jaxsmooth.distinct import row_keys
from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.engines.penalized.bases import Residuals, residual_sums
from jaxsmooth.engines.penalized.joint import JointProblem, rooted_sums
from jaxsmooth.engines.penalized.spectral import SpectralProblem
from jaxsmooth.programs import compiled
from jaxsmooth.seam import Design, Problem, Smoother
from jaxsmooth.seam.problem import rounding_of
from jaxsmooth.status import Status
from jaxsmooth.trees import per_row

Blank = Any  # a SpectralProblem or a JointProblem
# For a pilot's three stages. The last is firm, or a few rows would send it far along weak directions.
_RIDGES = np.array([0, 1e-13, 1e-6])


class Tallies(NamedTuple):
    """The sums that simply add."""

    n: Array
    weight: Array  # Σ w
    log_weights: Array  # Σ log w
    squares: Array  # Σ wy²
    columns: Any  # Bᵀ1, by which an additive model centres its terms


class Moments(NamedTuple):
    gram: Array  # BᵀWB
    root: Array | None  # F with FᵀF = BᵀWB, where the engine works from one
    response: Residuals
    tallies: Tallies
    extent: Array  # the least and the greatest x
    keys: Array  # hashes of distinct rows, then 0: all of them, or too many to limit a search

    def times_gram(self, theta: Array) -> tuple[Array, Array]:
        """Gθ and θᵀGθ. Through the root they stay accurate for a large θ that these rows hardly see."""

        def plain(gram: Array, theta: Array) -> tuple[Array, Array]:
            return gram @ theta, theta @ gram @ theta

        if self.root is None:
            return plain(self.gram, theta)
        image = self.root @ theta
        return with_derivatives((image @ self.root, image @ image), plain, self.gram, theta)

    def about(self, pilot: Array) -> Residuals:
        """The sums of the residuals from another pilot."""
        old, products, squares = self.response
        pull, size = self.times_gram(old - pilot)
        return Residuals(pilot, products + pull, squares + 2 * (old - pilot) @ products + size)


@compiled()
def blank_problem(smoother: Smoother, origin: Array) -> Blank:
    """The problem that fixes the basis. `origin` is a row of x, at which straight terms are 0."""
    smoother, x = smoother.outline(stop_gradient(origin))
    x, count = stop_gradient(x), jnp.array(len(x))
    weights = jnp.ones(len(x)).at[-1].set(0)
    levels = x.T if x.ndim == 1 or smoother.by_column else jnp.zeros(0)
    problem = smoother.prepare(Design(x=x, weights=weights, levels=levels, level_count=count, n=count))
    status = jnp.where(problem.status == Status.UNDETERMINED, 0, problem.status)  # the real rows decide
    return dataclasses.replace(problem, status=status)


@compiled()
def summarize(blank: Blank, x: Array, y: Array, weights: Array) -> Moments:
    """The moments of finite rows."""
    basis, live = blank.basis, weights > 0
    design = dataclasses.replace(blank.design, x=x, weights=weights)
    if isinstance(blank, JointProblem) and blank.root is None:
        matrices: Any = {"gram": basis.own_gram(design), "root": None}
    else:
        matrices = rooted_sums(basis, design)

    fixed = stop_gradient((basis, design, y))
    start = residual_sums(*fixed, None)
    response = _settle(blank, matrices["gram"], start, lambda pilot: residual_sums(*fixed, pilot))
    counted = per_row(live, x)
    extent = [jnp.min(x, 0, where=counted, initial=jnp.inf), jnp.max(x, 0, where=counted, initial=-jnp.inf)]
    return Moments(
        **matrices,
        response=with_derivatives(response, residual_sums, basis, design, y, response.pilot),
        tallies=Tallies(
            n=jnp.sum(live),
            weight=jnp.sum(weights),
            log_weights=with_derivatives(_log_sum_fast(stop_gradient(weights)), _log_sum, weights),
            squares=start.squares,
            columns=basis.project(x, live * 1.0) if isinstance(blank, AdditiveProblem) else None,
        ),
        extent=stop_gradient(jnp.stack(extent)),
        keys=_some_keys(x, y, live, 2 * basis.size),
    )


def _some_keys(x: Array, y: Array, live: Array, count: int) -> Array:
    """Hashes of so many distinct rows. The first rows nearly always hold enough, which spares a sort."""

    def among(size: int) -> Array:
        return _distinct(jnp.where(live[:size], row_keys(jnp, x[:size], y[:size]) | np.uint64(1), 0), count)

    first = among(8 * count)
    return (
        first
        if len(x) <= 8 * count
        else jax.lax.cond(jnp.all(first > 0), lambda: first, lambda: among(len(x)))
    )


def _distinct(keys: Array, count: int) -> Array:
    return ~jnp.unique(~keys, size=count, fill_value=~np.uint64(0))  # the largest, so that 0 comes last


def _log_sum(weights: Array) -> Array:
    return jnp.sum(jnp.log(jnp.where(weights > 0, weights, 1)))


def _log_sum_fast(weights: Array) -> Array:
    return jax.lax.cond(jnp.all((weights == 0) | (weights == 1)), lambda _: 0.0, _log_sum, weights)


def combine(blank: Blank, parts: Moments) -> Moments:
    """The total of moments that are stacked along a leading axis."""
    gram, root = jnp.sum(parts.gram, axis=0), parts.root
    if root is not None:
        root = linalg.qr_upper(stop_gradient(root).reshape(-1, len(gram)))

    def about(parts: Moments, pilot: Array) -> Residuals:
        _, products, squares = jax.vmap(Moments.about, (0, None))(parts, pilot)
        return Residuals(pilot, jnp.sum(products, axis=0), jnp.sum(squares))

    fixed = stop_gradient(parts)
    start = about(fixed, fixed.response.pilot[jnp.argmax(fixed.tallies.weight)])
    pilot = _settle(blank, gram, start, lambda pilot: about(fixed, pilot)).pilot
    return Moments(
        gram=gram,
        root=root,
        response=about(parts, pilot),
        tallies=jax.tree.map(lambda leaf: jnp.sum(leaf, axis=0), parts.tallies),
        extent=jnp.stack([jnp.min(parts.extent[:, 0], axis=0), jnp.max(parts.extent[:, 1], axis=0)]),
        keys=_distinct(parts.keys, parts.keys.shape[1]),
    )


def _settle(blank: Blank, gram: Array, start: Residuals, about: Callable[[Array], Residuals]) -> Residuals:
    """Move the pilot while that removes nearly all of the residuals, by as few unknowns as will do.

    They are the first, which is the constant, then the unpenalised ones, then all. So a baseline never
    leaks into unknowns that these rows leave open, where other rows would have to cancel it.
    """
    gram, free = stop_gradient(gram), blank.free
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
def move_origin(moments: Moments, old: Blank, new: Blank, origin: Array) -> Moments:
    """The moments on the basis of a blank problem with this origin, which differs by constants."""
    if not isinstance(new, AdditiveProblem):
        return moments
    shift = (new.basis.rows(origin[None], 0) - old.basis.rows(origin[None], 0))[0]
    change = jnp.eye(len(shift)).at[0].add(shift)
    pilot, products, squares = moments.response
    return moments._replace(
        gram=change.T @ moments.gram @ change,
        response=Residuals(pilot.at[0].add(-shift @ pilot), products @ change, squares),
        tallies=moments.tallies._replace(columns=moments.tallies.columns @ change),
    )


@compiled()
def problem_of(blank: Blank, moments: Moments) -> Problem:
    """The problem, with the extent of x for its only rows."""
    n, weight, log_weights, squares, columns = moments.tallies
    design = dataclasses.replace(
        blank.design, n=n, level_count=n, mean_weight=weight / jnp.maximum(n, 1), log_weights=log_weights
    )
    problem: Any
    if isinstance(blank, SpectralProblem):
        problem = blank.smoother.prepare(dataclasses.replace(design, sums=(moments.root, moments.gram)))
        fixed, sums = stop_gradient((problem, moments))
        along = (sums.response.products + sums.times_gram(sums.response.pilot)[0]) @ fixed.directions
        pilot = jnp.where(fixed.steady & (fixed.strength > 0), along / fixed.strength, 0)
        _, products, residual = moments.about(fixed.directions @ pilot)
        products = products @ fixed.directions
        response: Any = fixed.response_from(pilot, *stop_gradient((products, residual)))
        response = response._replace(
            products=products + stop_gradient(response.products - products), squares=residual
        )
    else:
        centres = {} if columns is None else {"centres": columns / n}
        problem = dataclasses.replace(
            blank, design=design, gram=moments.gram, root=moments.root, has_all_rows=False, **centres
        )
        problem, response = problem.assessed(), moments.response
    return dataclasses.replace(
        problem,
        design=dataclasses.replace(design, x=moments.extent, weights=jnp.zeros(2), streamed=True),
        y=jnp.zeros(2),
        response=response,
        distinct_rows=jnp.where(jnp.all(moments.keys > 0), n, jnp.sum(moments.keys > 0)),
        rounding=rounding_of(squares),
    )
