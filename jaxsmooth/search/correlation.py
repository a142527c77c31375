"""The correlation length of AR(1) errors by REML, with λ chosen afresh at each length."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.criteria import CRITERIA, reml
from jaxsmooth.loops import map_blocks
from jaxsmooth.seam import Problem
from jaxsmooth.seam.links import link, previous_rows
from jaxsmooth.search.base import TOLERANCE, Search, ranked
from jaxsmooth.search.implicit import follow_root
from jaxsmooth.search.scan import refine_dips
from jaxsmooth.status import Status, flag


class Correlation(NamedTuple):
    length: Array
    gain: Array  # by how much the REML score falls from that of independent errors


def correlate(
    problem: Problem, search: Search, times: Array, order: Array, length: Array | None
) -> tuple[Problem, Correlation]:
    """The problem with correlated errors. `order` sorts the rows' `times`."""
    previous = previous_rows(order, problem.design.weights > 0)
    linked, gaps = previous != jnp.arange(len(times)), times - times[previous]

    def at(length: Array, problem: Problem, previous: Array, gaps: Array) -> Problem:
        design = problem.design
        links = link(previous, gaps, design.weights, length)
        log_weights = design.log_weights - jnp.sum(jnp.log(links.fresh))
        design = dataclasses.replace(design, links=links, log_weights=log_weights)
        return problem.correlated(design).with_y(problem.y)

    def profile(length: Array, search: Search, *data: Any) -> Array:
        correlated = at(length, *data)
        return reml(correlated, search.choose(correlated, CRITERIA["reml"]).value)

    def scores(lengths: Array) -> Array:
        fixed = jax.lax.stop_gradient((search, problem, previous, gaps))
        return map_blocks(
            lambda length: profile(length, *fixed), lengths, min(9, problem.block_size // 8 or 1)
        )

    converged = jnp.array(True)
    if length is None:
        # The length is eᵗ − e^lower: from independence, to where the errors are a random walk.
        typical = jnp.sum(jnp.log(jnp.where(gaps > 0, gaps, 1))) / jnp.maximum(jnp.sum(linked), 1)
        lower, upper = jax.lax.stop_gradient((typical - 2, jnp.log(jnp.sum(gaps)) + 1))

        def to_length(t: Array, lower: Array) -> Array:
            return jnp.exp(lower) * jnp.expm1(t - lower)

        def condition(t: Array, lower: Array, at_bound: Array, *args: Any) -> Array:
            slope = jax.jacfwd(lambda t: profile(to_length(t, lower), *args))(t)
            return jnp.where(at_bound, t, slope)

        grid = jnp.linspace(lower, upper, 18 if len(times) <= 16384 else 9)
        scanned = ranked(scores(to_length(grid, lower)))
        t, best, converged = refine_dips(lambda t: scores(to_length(t, lower)), grid, scanned)
        at_bound = jnp.minimum(t - lower, upper - t) < TOLERANCE
        t = follow_root(condition, t, (lower, at_bound, search, problem, previous, gaps))
        found = Correlation(jnp.where(t - lower < TOLERANCE, 0, to_length(t, lower)), scanned[0] - best)
    else:
        independent, best = scores(jnp.stack([0, jax.lax.stop_gradient(length)]))
        found = Correlation(length, independent - best)

    status = jnp.maximum(
        flag(jnp.any(linked & (gaps == 0)), Status.TIED_X),
        flag(~((found.length >= 0) & (found.length < jnp.inf)), Status.BAD_RHO) * (length is not None),
    )
    status = jnp.maximum(status, flag(~converged, Status.NOT_CONVERGED))
    correlated = at(found.length, problem, previous, gaps)
    return dataclasses.replace(correlated, status=jnp.maximum(problem.status, status)), found
