"""Which row comes before each, and the problem whose errors are correlated along that chain."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.seam import Problem
from jaxsmooth.seam.correlation import Correlation
from jaxsmooth.seam.problem import with_y
from jaxsmooth.support.numerics import roots_of


def previous_rows(live: Array, order: Array) -> Array:
    """For each live row, the live row before it in this order. Any other row has itself."""
    places, live = jnp.arange(len(order)), live[order]
    before = jnp.append(-1, jax.lax.cummax(jnp.where(live, places, -1))[:-1])
    return places.at[order].set(jnp.where(live & (before >= 0), order[before], order))


def first_rows(opens: Array, order: Array) -> Array:
    """For each row, the last one up to it in this order that opens a set."""
    places = jnp.arange(len(order))
    return places.at[order].set(order[jax.lax.cummax(jnp.where(opens[order], places, 0))])


def correlated(curve: Problem, previous: Array, rho: Array) -> Problem:
    """The problem in which each row's error has this correlation with that of its previous row."""
    design, rho = curve.design, jnp.where(previous != jnp.arange(len(previous)), rho, 0)
    correlation = Correlation(previous, rho, (1 - rho) * (1 + rho), roots_of(design.weights))
    log_weights = design.log_weights - jnp.sum(jnp.log(correlation.variance))
    design = replace(design, correlation=correlation, log_weights=log_weights)
    return with_y(curve.correlated(design), curve.y)
