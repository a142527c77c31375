"""Rows whose errors are not their own, fitted through their means. The first row of each set holds it."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.seam import Problem
from jaxsmooth.seam.problem import left_out, live_squares, reweight
from jaxsmooth.search import criteria
from jaxsmooth.support.loops import in_any_curve
from jaxsmooth.support.numerics import ratio


class Averages(NamedTuple):
    """The rows as they were given. Results for each row are read through them."""

    heads: Array  # the row that holds each one's mean
    y: Array
    weights: Array

    def total(self, values: Array) -> Array:
        return jax.ops.segment_sum(values, self.heads, len(self.heads))

    def spread(self, columns: Array) -> Array:
        """From what a result takes of each mean, along the last axis, to what it takes of each row."""
        shares = ratio(self.weights, self.total(self.weights)[self.heads])
        return columns[..., self.heads] * shares.reshape(*[1] * (columns.ndim - 1), -1)

    @property
    def merges(self) -> Array:
        return jnp.any(self.heads != jnp.arange(len(self.heads)))


def averaged(curve: Problem, heads: Array, shared: Any = 0.0, copies: Any = 1) -> tuple[Problem, Averages]:
    """The problem of the means, where rows share this part of their variance and each has these copies."""
    y, weights = curve.y, curve.design.weights
    rows = Averages(jnp.where(weights > 0, heads, jnp.arange(len(y))), y, weights)

    def of_means() -> Problem:
        totals, counts = rows.total(weights), rows.total(1.0 * (weights > 0))
        means = y + ratio(rows.total(weights * (y - y[rows.heads])), totals)
        return reweight(replace(curve, y=means), totals / (copies + jnp.maximum(counts - copies, 0) * shared))

    return jax.lax.cond(in_any_curve(rows.merges), of_means, lambda: curve), rows


def cv(problem: Problem, value: Array, rows: Averages) -> Array:
    """The rows that are averaged are left out together."""
    misses = left_out(problem.y - problem.fitted(value), problem.leverage(value))
    squares = live_squares(rows.weights, misses[rows.heads] + (rows.y - problem.y[rows.heads]))
    return jnp.where(rows.merges, squares, criteria.cv(problem, value))
