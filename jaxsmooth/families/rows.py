"""One curve's response, and what a flat curve through it shows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.bases.pieces import ROW_WIDTH
from jaxsmooth.engines.systems.system import System
from jaxsmooth.families.family import Family
from jaxsmooth.seam import Design
from jaxsmooth.support.derivatives import slopes
from jaxsmooth.support.loops import chunk_length, fold_chunks
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import zeros_like

T = TypeVar("T")


class Start(NamedTuple):
    level: Array
    logs: Array  # of the family's open parameters
    scale: Array  # the information at weight 1
    constant: Array  # the log-likelihood that the search leaves out
    bins: tuple | None  # the x, weights, y and offset of a few rows that stand in for many


def level_of(family: Family, y: Array, weights: Array, offset: Array) -> Array:
    """About the constant that fits the rows along the last axis. It is infinite if all lie at one end."""
    shares = weights * ratio(1.0, jnp.sum(weights, axis=-1, keepdims=True))
    middle = jnp.sum(shares * offset, axis=-1, keepdims=True)
    shift = family.predictor(jnp.sum(shares * family.mean(offset - middle), axis=-1)) + middle[..., 0]
    return family.predictor(jnp.sum(weights * y, axis=-1) / jnp.sum(weights, axis=-1)) - shift


class Rows:
    """The response, with harmless values in the rows of weight 0."""

    def __init__(self, design: Design, y: Array, offset: Any) -> None:
        self.design, self.live, self._given = design, design.weights > 0, (y, offset)
        self.weights, self.y = jnp.where(self.live, design.weights, 1), jnp.where(self.live, y, 0.5)
        self.offset = jnp.where(self.live, offset, 0)

    def others(self, x: Array, weights: Array, y: Array, offset: Any) -> "Rows":
        """A part of them, or their bins. The design keeps the counts of the whole."""
        return Rows(replace(self.design, x=x, weights=weights), y, offset)

    def each(self, method: Callable[..., Array], eta: Array) -> Array:
        """One of a family's functions of y, η and the weight, and 0 in those rows."""
        return jnp.where(self.live, method(self.y, jnp.where(self.live, eta, 0), self.weights), 0)

    def summed(self, function: Callable[["Rows"], T]) -> T:
        """function(self), which gives sums over the rows, from parts that stay in the cache."""
        design, size = self.design, chunk_length(len(self.y), ROW_WIDTH)
        if len(self.y) <= size:
            return function(self)

        def of_part(index: Array, weights: Array) -> T:
            x, y, offset = (
                jax.lax.dynamic_slice_in_dim(own, index[0], size) if jnp.ndim(own) else own
                for own in (design.x, *self._given)
            )
            return function(self.others(x, weights, y, offset))

        def add(total: T, *part: Array) -> T:
            return jax.tree.map(jnp.add, total, of_part(*part))

        index = jnp.arange(len(self.y))
        zeros = zeros_like(lambda: of_part(index[:size], design.weights[:size]))
        return fold_chunks(add, zeros, index, design.weights, ROW_WIDTH)

    def start(self, family: Family, system: System) -> Start:
        bins = None if family._open else self._bins(family, system)  # merged rows hide their spread
        few = self if bins is None else self.others(*bins)
        weights = few.design.weights
        level = level_of(family, few.y, weights, few.offset)
        level = jnp.where(jnp.isinf(level), 3 * jnp.sign(level) - jnp.mean(few.offset, where=few.live), level)
        guess = family.guess(few.y, level + few.offset, weights)
        logs = jnp.log(jnp.clip(jnp.array([guess.get(name, 1.0) for name in family._open]), *family.limits))
        filled = family._with_logs(logs)
        information = slopes(lambda eta: few.each(filled.kernel, eta), level + few.offset, 2)[2]

        def lacking(rows: Rows) -> Array:
            eta, kept = level + rows.offset, filled._varying if family._open else filled.kernel
            return jnp.sum(rows.each(filled.log_density, eta) - rows.each(kept, eta))

        return Start(
            level, logs, jnp.sum(jnp.abs(information)) / jnp.sum(weights), self.summed(lacking), bins
        )

    def _bins(self, family: Family, system: System) -> tuple | None:
        if (x := system.nodes()) is None:
            return None
        offset = self._given[1]
        middle = self.design.weights @ self.offset / jnp.sum(self.design.weights)

        def share_out(rows: Rows) -> Array:
            values = [jnp.ones_like(rows.y), rows.y]
            values += [family.mean(rows.offset - middle)] if jnp.ndim(offset) else []
            return system.share_out(rows.design.x, rows.design.weights[:, None] * jnp.stack(values, axis=1))

        totals, *sums = self.summed(share_out).T
        totals = jnp.where(totals > 1e-9 * self.design.mean_weight, totals, 0)
        y, *means = (ratio(own, totals) for own in sums)
        return x, totals, y, family.predictor(means[0]) + middle if means else jnp.asarray(offset)
