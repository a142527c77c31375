"""Splines as polynomial pieces, so that sums over the data never form the n × K basis.

The unknowns θ are not B-spline coefficients, which lose the penalty when knots nearly coincide. They
are `order` constants of integration, then the B-spline coefficients of the derivative of that order.
So the penalty's null space is exactly the first `order` unknowns.

On each knot interval a spline of degree d is Σ cₖ sᵈ⁻ᵏtᵏ, where t runs from 0 to 1 and s = 1 − t. The
terms are never negative, so their sums do not cancel. Two more pieces, with s = 1, continue it as a
straight line beyond each bound.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.bases.basis import Basis, BasisCurve, Variable
from jaxsmooth.engines.bases.export import to_ppoly
from jaxsmooth.engines.bases.piece_roots import hankel, piece_roots
from jaxsmooth.seam import Design
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.loops import fold_chunks, in_any_curve
from jaxsmooth.support.numerics import ratio, sum_each
from jaxsmooth.support.programs import in_haste
from jaxsmooth.trees import pytree, static

# Up to this many points, dense rows are faster: a batch of curves becomes one matrix product.
DENSE_ROWS = 4096
ROW_WIDTH = 64  # the entries to allow a row, which gives the chunks on which one spline is fastest
_RUN = 128  # levels


@pytree
class Places:
    """In place of x, what `locate` gave for it, so that several passes need search only once."""

    found: tuple[Array, Array, Array]

    def __len__(self) -> int:
        return len(self.found[0])


@pytree
class Pieces(Basis):
    sequence: Array  # the full knot sequence
    degree: int = static()
    order: int = static()
    frames: Array  # (pieces, 3): the left end, the right end and dt/dx
    values: Array  # (pieces, degree + 1, size): the cₖ of each unknown

    @classmethod
    def build(cls, sequence: Array, degree: int, order: int) -> Self:
        breaks = sequence[degree : len(sequence) - degree]
        left, right = jnp.append(breaks[0], breaks), jnp.append(breaks, breaks[-1])
        outer = np.isin(np.arange(len(left)), [0, len(breaks)])
        rates = ratio(1.0, jnp.where(outer, breaks[-1] - breaks[0], right - left))
        frames = jnp.stack([left, right, rates], 1)
        pieces = cls(sequence=sequence, degree=degree, order=order, frames=frames, values=frames)
        return replace(pieces, values=pieces._tabulate(0))

    @property
    def size(self) -> int:
        return len(self.sequence) - self.degree - 1

    @property
    def breaks(self) -> Array:
        return self.sequence[self.degree : len(self.sequence) - self.degree]

    def coefficients(self, theta: Array) -> Array:
        return self.to_bspline(0) @ theta

    def to_scipy(self, theta: Array) -> Any:
        return to_ppoly(BasisCurve(basis=self, theta=theta), self.breaks, self.degree)

    def to_bspline(self, deriv: int, thetas: Any = None) -> Array:
        """The matrix from θ to the B-spline coefficients of a derivative, or its product with `thetas`."""
        thetas = np.eye(self.size) if thetas is None else thetas
        matrix = jnp.asarray(thetas[self.order :])
        for k in range(self.order, deriv, -1):
            # Summing outward from the middle keeps a far knot's size out of the other coefficients.
            count = self.size - k
            after, step = np.ogrid[: count + 1, :count]
            outward = (step < after) * 1.0 - (step < count // 2)
            matrix = (outward * self.spans(k)[None]) @ matrix + thetas[k - 1 : k]
        for k in range(self.order + 1, deriv + 1):
            matrix = jnp.diff(matrix, axis=0) * ratio(1.0, self.spans(k))[:, None]
        return matrix

    def from_bspline(self, coefficients: Array) -> Array:
        """θ. It is accurate only where no knots nearly coincide."""
        constants = []
        for k in range(1, self.order + 1):
            constants.append(coefficients[(self.size - k) // 2])
            coefficients = jnp.diff(coefficients) * ratio(1.0, self.spans(k))
        return jnp.append(jnp.array(constants), coefficients)

    def spans(self, k: int) -> Array:
        """Differences among the coefficients of derivative k − 1, over those of derivative k."""
        if k > self.degree:
            return jnp.ones(self.size - k)
        return (self.sequence[self.degree + 1 : -k] - self.sequence[k : self.size]) / (self.degree + 1 - k)

    def _inner(self, matrix: Array, deriv: int) -> Array:
        """The cₖ inside the bounds, from a derivative's B-spline coefficients."""
        reach = np.add.outer(np.arange(len(self.breaks) - 1), np.arange(self.degree - deriv + 1))
        return self.shares(deriv) @ matrix[reach]

    def shares(self, deriv: int) -> Array:
        """On each interval, the cₖ of each B-spline that reaches it, by de Boor's blossom."""
        degree = self.degree - deriv
        first = np.arange(len(self.breaks) - 1)[:, None]
        around = self.sequence[first + deriv + np.arange(2 * degree + 2)][:, None]
        shares: Any = np.eye(degree + 1)[None, None]  # interval, k, stage of the blossom, B-spline
        for level in range(1, degree + 1):
            rightward = (level <= np.arange(degree + 1))[None, :, None]
            at = jnp.where(rightward, around[..., degree + 1, None], around[..., degree, None])
            left, right = around[..., level : degree + 1], around[..., degree + 1 : -level]
            shares = (right - at)[..., None] * shares[:, :, :-1] + (at - left)[..., None] * shares[:, :, 1:]
            shares *= ratio(1.0, right - left)[..., None]
        binomials = np.array([math.comb(degree, k) for k in range(degree + 1)], float)
        shares = shares[:, :, 0] * binomials[None, :, None]
        return jnp.broadcast_to(shares, (len(first), degree + 1, degree + 1))

    @partial(jax.jit, static_argnames="deriv")  # traced once, for the many programs that use it
    def _tabulate(self, deriv: int, thetas: Array | None = None) -> Array:
        breaks = self.breaks
        inner = self._inner(self.to_bspline(deriv, thetas), deriv)
        first, last = jnp.sum(breaks[1:-1] <= breaks[0]), jnp.sum(breaks[1:-1] < breaks[-1])

        def ends(table: Array) -> Array:
            return jnp.stack([table[first, 0], table[last, -1]])

        terms = [ends(inner)] if deriv < 2 else []
        if deriv == 0 and self.degree > 0:
            terms.append(ends(self._inner(self.to_bspline(1, thetas), 1)) * (breaks[-1] - breaks[0]))
        terms += [jnp.zeros((2, inner.shape[2]))] * (inner.shape[1] - len(terms))
        outer = jnp.stack(terms, axis=1)
        return jnp.concatenate([outer[:1], inner, outer[1:]])

    def _table(self, deriv: int) -> Array:
        return self.values if deriv == 0 else self._tabulate(deriv)

    def locate(self, x: Array) -> tuple[Array, Array, Array]:
        """The piece that holds each x, and s and t there."""
        if isinstance(x, Places):
            return x.found
        breaks = self.breaks
        edges = jnp.where(breaks < breaks[-1], breaks, jnp.inf)  # the upper bound closes the last interval
        if len(edges) < 256:
            piece = jnp.sum(x[None] >= edges[:, None], axis=0, dtype=jnp.int32)
        else:
            piece = jnp.searchsorted(edges, x, side="right")
        piece = jnp.where(x > breaks[-1], len(breaks), piece)
        return piece, *self._within(piece, x)

    def _within(self, piece: Array, x: Array) -> tuple[Array, Array]:
        left, right, rate = jnp.moveaxis(_take(self.frames, piece), -1, 0)
        return jnp.where((piece == 0) | (piece == len(self.breaks)), 1, (right - x) * rate), (x - left) * rate

    @property
    def variables(self) -> list[Variable]:
        return [Variable(0, self.frames.shape[-2] - 2, self.degree)]

    def bins(self, x: Array, splits: Array) -> Array:
        piece, _, t = self.locate(x)
        count = splits[0].astype("int32")
        # An x on an edge, as on an even grid, must fall on the same side of it in any units.
        part = jnp.clip(t * count + 1e-3, 0, count - 1).astype("int32")
        return jnp.clip((piece - 1) * count + part, 0, (len(self.frames) - 2) * count - 1)[None]

    def terms(self, x: Array, degree: int, count: int, centres: Array | None = None) -> tuple[Array, Array]:
        """The piece that holds each x, and the first `count` terms there: sᵈ⁻ᵏtᵏ, or (t − centre)ᵏ."""
        piece, s, t = self.locate(x)
        if centres is not None:
            s, t = jnp.ones_like(s), t - _take(centres, piece)
        factors = [jnp.where(k < np.arange(count)[None], t[:, None], s[:, None]) for k in range(degree)]
        return piece, math.prod(factors, start=jnp.ones((len(x), count)))

    def moments(self, x: Array, weights: Array, degree: int, centres: Array | None = None) -> Array:
        """Σ w × those terms in each piece."""
        width = degree + 2 - degree % 2  # rows of even length vectorise

        def add(total: Array, x: Array, weights: Array) -> Array:
            piece, terms = self.terms(x, degree, width, centres)
            return total + sum_by(piece, weights[:, None] * terms, len(total))

        return fold_chunks(add, jnp.zeros((len(self.values), width)), x, weights, ROW_WIDTH)[:, : degree + 1]

    def _design_moments(self, design: Design, degree: int) -> Array:
        """`moments` of its rows. If those are untied and equal in weight, its sorted levels are faster."""
        x, weights, weight = design.x, design.weights, design.mean_weight
        plain = partial(self.moments, x, weights, degree)
        is_long = len(x) > 8 * _RUN * len(self.frames)
        if not (is_long and design.levels.shape == x.shape and on_cpu()) or in_haste():
            return plain()
        differ = (design.level_count < design.n) | jnp.any((weights > 0) & (weights != weight))
        return jax.lax.cond(
            in_any_curve(differ), plain, lambda: weight * self._in_runs(design.levels, degree)
        )

    def _in_runs(self, levels: Array, degree: int) -> Array:
        """Nearly every run of levels lies in one piece, and so needs no search and no scatter."""
        runs = jnp.pad(levels, (0, -len(levels) % _RUN), constant_values=jnp.inf).reshape(-1, _RUN)
        piece, count = self.locate(runs[:, 0])[0], len(self.frames)
        whole = (piece == self.locate(runs[:, -1])[0]) & (runs[:, -1] < jnp.inf)
        s, t = self._within(piece[:, None], runs)
        sums = jnp.stack(sum_each(*(s ** (degree - k) * t**k for k in range(degree + 1)), axis=1), axis=1)
        cut = jnp.flatnonzero(~whole & (runs[:, 0] < jnp.inf), size=count, fill_value=len(runs))
        rest = runs.at[cut].get(mode="fill", fill_value=np.inf).ravel()
        rest = self.moments(jnp.where(rest < jnp.inf, rest, levels[0]), 1.0 * (rest < jnp.inf), degree)
        return rest + sum_by(piece, jnp.where(whole[:, None], sums, 0), count)

    @jax.jit
    def _polynomial(self, x: Array, table: Array) -> Array:
        piece, s, t = self.locate(x)
        degree, shape = table.shape[1] - 1, (-1,) + (1,) * (table.ndim - 2)
        powers = [(s ** (degree - k) * t**k).reshape(shape) for k in range(degree + 1)]
        terms = [power * _take(table[:, k], piece) for k, power in enumerate(powers)]
        return sum(terms[1:], terms[0])

    def piece_grams(self, design: Design) -> Array:
        return self.moments(design.x, design.weights, 2 * self.degree)[:, hankel(self.degree)]

    def rows(self, x: Array, deriv: int) -> Array:
        return self._polynomial(x, self._table(deriv))

    def root(self, design: Design) -> Array:
        x, weights, degree = design.x, design.weights, 2 * self.degree
        roots = piece_roots(self._design_moments(design, degree), partial(self.moments, x, weights, degree))
        return (roots @ self.values).reshape(-1, self.size)

    def gram(self, design: Design, directions: Array) -> Array:
        table = self.values @ directions
        return jnp.einsum("pki,pkl,plj->ij", table, self.piece_grams(design), table)

    def cross_gram(self, x: Array, earlier: Array, weights: Array, directions: Array) -> Array:
        # Along ascending x both pieces only rise, so their sum tells the pairs of pieces apart.
        (piece, one), (before, other) = (self.terms(at, self.degree, self.degree + 1) for at in (x, earlier))
        pair, count = jnp.where(weights != 0, piece + before, -1), 2 * len(self.values)
        sums = jax.ops.segment_sum((weights[:, None] * one)[:, :, None] * other[:, None], pair, count)
        pieces = jnp.maximum(jax.ops.segment_max(piece, pair, count), 0)
        table = self.values @ directions
        return jnp.einsum("pki,pkl,plj->ij", table[pieces], sums, table[jnp.arange(count) - pieces])

    def project(self, x: Array, values: Array) -> Array:
        if len(x) <= DENSE_ROWS:
            return super().project(x, values)
        return jnp.einsum("pk,pki->i", self.moments(x, values, self.degree), self.values)

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        if len(x) <= DENSE_ROWS:
            return super().evaluate(x, theta, deriv)
        return self._polynomial(x, self._table(deriv) @ theta)

    def evaluate_one(self, x: Array, theta: Array, deriv: int) -> Array:
        """`evaluate` without the table of every unknown, for a basis that no other curve shares."""
        return self._polynomial(x, self._tabulate(deriv, theta[:, None])[..., 0])

    def squares(self, x: Array, directions: Array, variances: Array, deriv: int) -> Array:
        if len(x) <= DENSE_ROWS:
            return super().squares(x, directions, variances, deriv)
        table = self._table(deriv) @ directions
        products = jnp.einsum("pki,pli,klm->pmi", table, table, term_products(self.degree - deriv))
        return self._polynomial(x, products @ variances)

    def roughness(self) -> Array:
        """∫(f⁽ᵒʳᵈᵉʳ⁾)² as a matrix in the penalised unknowns."""
        degree = self.degree - self.order
        table = self._inner(jnp.eye(self.size - self.order), self.order)
        weighted = jnp.diff(self.breaks)[:, None, None] * (term_integrals(degree)[None] @ table)
        matrix = jnp.einsum("pki,pkj->ij", table, weighted)
        # Among coinciding knots a B-spline vanishes. Any penalty then holds its idle unknown at 0.
        return matrix + jnp.diag(jnp.diag(matrix) == 0)


def term_integrals(degree: int) -> np.ndarray:
    """The integrals, over 0 ≤ t ≤ 1, of the products of the terms sᵈ⁻ᵏtᵏ."""
    integrals = np.array([1 / ((2 * degree + 1) * math.comb(2 * degree, k)) for k in range(2 * degree + 1)])
    return integrals[hankel(degree)]


def term_products(degree: int) -> np.ndarray:
    """1 at [k, l, m] where terms k and l multiply to term m of twice the degree."""
    return np.eye(2 * degree + 1)[hankel(degree)]


def sum_by(index: Array, values: Array, count: int) -> Array:
    """`segment_sum` for indices that are known to be in range, which spares it a pass over them."""
    sums = jnp.zeros((count, *values.shape[index.ndim :]))
    return sums.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _take(table: Array, piece: Array) -> Array:
    return table.at[piece].get(mode="promise_in_bounds", wrap_negative_indices=False)
