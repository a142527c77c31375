"""Splines that can be combined, and their products across variables.

On each cell between the knots of several variables, a product of splines is a polynomial. So its sums
over the data follow from a few moments in each cell.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.basis import row_products, wrap
from jaxsmooth.engines.bases.basis import Basis, BasisCurve, Variable
from jaxsmooth.engines.bases.export import to_ppoly
from jaxsmooth.engines.bases.pieces import Pieces, sum_by, term_products
from jaxsmooth.seam import Design
from jaxsmooth.support.loops import chunk_length, fold_chunks, map_chunks
from jaxsmooth.support.numerics import gauss_legendre
from jaxsmooth.trees import pytree, static

Located = tuple[Array, Array]  # each row's piece, and the polynomial terms there


@pytree
class Spline(Basis):
    """Combinations of the unknowns of some pieces, which repeat beyond their bounds if `periodic`."""

    pieces: Pieces
    directions: Array
    periodic: bool = static(default=False)

    @classmethod
    def along(cls, basis: Any, directions: Array) -> "Spline":
        """Combinations of the unknowns of some `Pieces`, or of another spline."""
        if isinstance(basis, Spline):
            return replace(basis, directions=basis.directions @ directions)
        return cls(pieces=basis, directions=directions)

    @classmethod
    def closed(cls, pieces: Pieces) -> Self:
        """The periodic splines among pieces whose knots repeat. Their first unknown stays the constant."""
        cycle, order = len(pieces.breaks) - 1, pieces.order
        # The unknowns of one cycle remain, but for one that the derivative's mean of 0 fixes.
        kept = np.r_[: min(order, 1), order : order + cycle - min(order, 1)]
        fixed = np.setdiff1d(np.arange(pieces.size), kept)
        directions = jnp.eye(pieces.size)[:, kept]
        if len(fixed):
            gaps = jnp.stack([(c := pieces.to_bspline(k))[cycle] - c[0] for k in range(pieces.degree)])
            gaps /= jnp.max(jnp.abs(stop_gradient(gaps[:, fixed])), axis=1, keepdims=True)
            directions = directions.at[fixed].set(-linalg.solve(gaps[:, fixed], gaps[:, kept]))
        return cls(pieces=pieces, directions=directions, periodic=True)

    @property
    def size(self) -> int:
        return self.directions.shape[-1]

    @property
    def table(self) -> Array:
        """Shape (pieces, degree + 1, size): the coefficients of the polynomial terms."""
        return self.pieces.values @ self.directions

    def _inside(self, x: Array) -> Array:
        return wrap(x, (self.pieces.breaks[0], self.pieces.breaks[-1])) if self.periodic else x

    def locate(self, x: Array, power: int = 1) -> Located:
        """For a product of `power` such splines."""
        degree = power * self.pieces.degree
        return self.pieces.terms(self._inside(x), degree, degree + 1)

    @property
    def variables(self) -> list[Variable]:
        return self.pieces.variables

    def bins(self, x: Array, splits: Array) -> Array:
        return self.pieces.bins(self._inside(x), splits)

    def rows(self, x: Array, deriv: int) -> Array:
        return self.pieces.rows(self._inside(x), deriv) @ self.directions

    def coefficients(self, theta: Array) -> Array:
        coefficients = self.pieces.coefficients(self.directions @ theta)
        return coefficients[: self.size] if self.periodic else coefficients

    def root(self, design: Design) -> Array:
        wrapped = replace(design, x=self._inside(design.x), levels=design.levels[:0])  # no longer in order
        return self.pieces.root(wrapped if self.periodic else design) @ self.directions

    def gram(self, design: Design, directions: Array) -> Array:
        return self.pieces.gram(replace(design, x=self._inside(design.x)), self.directions @ directions)

    def project(self, x: Array, values: Array) -> Array:
        return self.pieces.project(self._inside(x), values) @ self.directions

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        return self.pieces.evaluate(self._inside(x), self.directions @ theta, deriv)

    def squares(self, x: Array, directions: Array, variances: Array, deriv: int) -> Array:
        return self.pieces.squares(self._inside(x), self.directions @ directions, variances, deriv)

    def to_scipy(self, theta: Array) -> Any:
        curve = to_ppoly(BasisCurve(basis=self, theta=theta), self.pieces.breaks, self.pieces.degree)
        return type(curve)(curve.c[:, 1:-1], curve.x[1:-1], "periodic") if self.periodic else curve

    def quadrature(self) -> tuple[Self, Design]:
        """The spline moved to start at 0, and points and weights whose sums are its products' integrals."""
        lower = self.pieces.breaks[0]  # nodes among timestamps would be rounded
        frames = self.pieces.frames.at[:, :2].add(-lower)
        pieces = replace(self.pieces, sequence=self.pieces.sequence - lower, frames=frames)
        x, weights = gauss_legendre(pieces.breaks, pieces.degree + 1)
        count = jnp.array(len(x))
        design = Design(x=x, weights=weights, levels=x, level_count=count, n=count)
        return replace(self, pieces=pieces), design


def cell_moments(located: Sequence[Located], counts: Sequence[int]) -> Array:
    """Σ Π terms in each cell, with an axis of (piece, term) pairs for each variable."""
    cell, products = located[0]
    for (piece, terms), count in zip(located[1:], counts[1:], strict=True):
        cell = cell * count + piece
        products = products[..., None] * jnp.expand_dims(terms, range(1, products.ndim))
    widths, axes = products.shape[1:], np.arange(2 * len(counts)).reshape(2, -1)
    sums = sum_by(cell, products, math.prod(counts))
    return sums.reshape(*counts, *widths).transpose(axes.T.ravel()).reshape(np.multiply(counts, widths))


@pytree
class Product(Basis):
    """Every product of one function from each margin, with the last margin's index running fastest."""

    margins: tuple[Spline, ...]

    @property
    def size(self) -> int:
        return math.prod(margin.size for margin in self.margins)

    @property
    def variables(self) -> list[Variable]:
        return [margin.variables[0]._replace(column=j) for j, margin in enumerate(self.margins)]

    def bins(self, x: Array, splits: Array) -> Array:
        return jnp.vstack([margin.bins(x[:, j], splits[j:]) for j, margin in enumerate(self.margins)])

    def _margin_rows(self, x: Array, deriv: int | tuple[int, ...]) -> list[Array]:
        orders = deriv if isinstance(deriv, tuple) else (deriv,) * len(self.margins)
        return [margin.rows(x[:, j], orders[j]) for j, margin in enumerate(self.margins)]

    def rows(self, x: Array, deriv: int) -> Array:
        return reduce(row_products, self._margin_rows(x, deriv))

    def coefficients(self, theta: Array) -> Array:
        for margin in self.margins:
            theta = jax.vmap(margin.coefficients)(theta.reshape(margin.size, -1).T).ravel()
        return theta

    def own_gram(self, design: Design) -> Array:
        tables = [margin.table for margin in self.margins]
        counts, widths = [len(table) for table in tables], [2 * table.shape[1] - 1 for table in tables]

        def add(total: Array, x: Array, weights: Array) -> Array:
            (piece, terms), *others = (margin.locate(x[:, j], 2) for j, margin in enumerate(self.margins))
            return total + cell_moments([(piece, weights[:, None] * terms), *others], counts)

        zeros = jnp.zeros(np.multiply(counts, widths))
        sums = fold_chunks(add, zeros, design.x, design.weights, math.prod(widths))
        for table in tables:
            pairs = jnp.einsum("pki,plj,klm->pmij", table, table, term_products(table.shape[1] - 1))
            sums = jnp.tensordot(sums, pairs.reshape(-1, *pairs.shape[2:]), (0, 0))
        return sums.transpose(np.arange(sums.ndim).reshape(-1, 2).T.ravel()).reshape(self.size, self.size)

    def project(self, x: Array, values: Array) -> Array:
        def add(total: Array, x: Array, values: Array) -> Array:
            *others, last = self._margin_rows(x, 0)
            return total + (reduce(row_products, others, values[:, None]).T @ last).ravel()

        return fold_chunks(add, jnp.zeros(self.size), x, values, self.size // self.margins[-1].size)

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        def surface(x: Array) -> Array:
            *others, last = self._margin_rows(x, deriv)
            return jnp.sum(reduce(row_products, others) * (last @ theta.reshape(-1, last.shape[1]).T), axis=1)

        return map_chunks(surface, x, chunk_length(len(x), self.size // self.margins[-1].size))
