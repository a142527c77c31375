"""The basis of an additive model. Like terms share one loop, so twenty compile as fast as two."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.bases.basis import Basis, Variable
from jaxsmooth.engines.bases.pieces import DENSE_ROWS, ROW_WIDTH
from jaxsmooth.engines.bases.products import Located, Spline, cell_moments
from jaxsmooth.seam import Design
from jaxsmooth.support.loops import chunk_length, fold_chunks, map_chunks
from jaxsmooth.support.programs import in_haste
from jaxsmooth.trees import pytree, static


@pytree
class Stack:
    """Terms of one shape, along the leading axis of a basis whose first function is the constant 1."""

    basis: Basis
    columns: tuple = static()  # of x, for each term: an index, or a tuple of them
    centred: bool = static()  # whether each sums to zero over the data
    anchors: Array | None = None  # if not, the functions' values where it is 0, unless those are 0 too

    @property
    def count(self) -> int:
        return len(self.columns)

    def anchor(self, means: Array) -> Array:
        """What each term takes from its functions, given their means over the data."""
        return means * self.centred if self.anchors is None else self.anchors

    def pick(self, x: Array) -> Array:
        """Each term's part of x, along the leading axis."""
        return jnp.moveaxis(x[:, np.array(self.columns)], 1, 0)

    @property
    def variables(self) -> list[Variable]:
        return [v._replace(column=np.ravel(c)[v.column]) for c in self.columns for v in self.basis.variables]

    def bins(self, x: Array, splits: Array) -> Array:
        terms = self.basis, self.pick(x), splits[: len(self.variables)].reshape(self.count, -1)
        return jax.lax.map(lambda term: term[0].bins(*term[1:]), terms).reshape(-1, len(x))

    def locate(self, x: Array) -> Located:
        """For a stack of splines."""
        return jax.lax.map(lambda term: term[0].locate(term[1]), (self.basis, self.pick(x)))

    def project(self, x: Array, values: Array) -> Array:
        terms = (self.basis, np.array(self.columns))
        return jax.lax.map(lambda term: term[0].project(x[:, term[1]], values), terms)

    def rows(self, x: Array) -> Array:
        """Shape (n, terms, size)."""
        return jax.vmap(lambda basis, x: basis.rows(x, 0), out_axes=1)(self.basis, self.pick(x))


@pytree
class Sum(Basis):
    """The unknowns are the intercept, then those of each stack's terms without their constants."""

    stacks: tuple[Stack, ...]

    @property
    def starts(self) -> np.ndarray:
        """Where each stack's unknowns start, and where the last ends."""
        return np.cumsum([1] + [stack.count * (stack.basis.size - 1) for stack in self.stacks])

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    def level_of(self, x: Array) -> Array:
        """Which level's effects any folded directions stand for in each row."""
        return jnp.zeros(len(x))

    def split(self, theta: Array) -> list[Array]:
        """For each stack, its terms' unknowns, with 0 for their constants."""
        parts = zip(self.stacks, jnp.split(theta, self.starts[:-1])[1:], strict=True)
        return [jnp.pad(part.reshape(stack.count, -1), ((0, 0), (1, 0))) for stack, part in parts]

    def join(self, parts: list[Array]) -> Array:
        """One last axis, from each stack's last two. The first constant is the intercept."""
        rest = [part[..., 1:].reshape(*part.shape[:-2], -1) for part in parts]
        return jnp.concatenate([parts[0][..., 0, :1], *rest], axis=-1)

    @property
    def variables(self) -> list[Variable]:
        return [variable for stack in self.stacks for variable in stack.variables]

    def bins(self, x: Array, splits: Array) -> Array:
        starts = np.cumsum([0] + [len(stack.variables) for stack in self.stacks])
        stacks = zip(self.stacks, starts, strict=False)
        return jnp.vstack([stack.bins(x, splits[start:]) for stack, start in stacks if stack.variables])

    def rows(self, x: Array, deriv: int) -> Array:
        return self.join([stack.rows(x) for stack in self.stacks])

    def project(self, x: Array, values: Array) -> Array:
        return self.join([stack.project(x, values) for stack in self.stacks])

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        def total(x: Array) -> Array:
            result = jnp.full(len(x), theta[0])
            for stack, own in zip(self.stacks, self.split(theta), strict=True):
                result, _ = jax.lax.scan(add, result, (stack.basis, stack.pick(x), own))
            return result

        def add(result: Array, term: tuple) -> tuple[Array, None]:
            basis, x, theta = term
            return result + basis.evaluate(x, theta, 0), None

        return map_chunks(total, x, chunk_length(len(x), ROW_WIDTH))

    def own_gram(self, design: Design) -> Array:
        def of_term(term: tuple) -> Array:
            return term[0].own_gram(replace(design, x=design.x[:, term[1]]))

        own = [jax.lax.map(of_term, (stack.basis, np.array(stack.columns))) for stack in self.stacks]
        return self.gram_from(design, own)

    def gram_from(self, design: Design, own: list[Array]) -> Array:
        """BᵀWB, given each term's own."""
        pairs = [
            (i, j) for i in range(len(own)) for j in range(i, len(own)) if i < j or self.stacks[i].count > 1
        ]
        are_cells = [isinstance(stack.basis, Spline) for stack in self.stacks]
        if in_haste() and not all(are_cells):  # a pass over the rows is then needed anyway
            are_cells = [len(design.x) > DENSE_ROWS and own for own in are_cells]
        by_cells = [(i, j) for i, j in pairs if are_cells[i] and are_cells[j]]
        between = self._by_rows([pair for pair in pairs if pair not in by_cells], design)
        between |= {(i, j): _by_cells(self.stacks[i], self.stacks[j], design) for i, j in by_cells}

        blocks: list[list[Any]] = [[None] * len(own) for _ in own]
        for i, stack in enumerate(self.stacks):
            blocks[i][i] = jnp.einsum("ab,akl->akbl", jnp.eye(stack.count), own[i])
        for (i, j), block in between.items():
            if i == j:
                blocks[i][i] += block + block.transpose(2, 3, 0, 1)
            else:
                blocks[j][i], blocks[i][j] = block.transpose(2, 3, 0, 1), block
        return self.join([jnp.moveaxis(self.join(row), -1, 0) for row in blocks])

    def _by_rows(self, pairs: list[tuple[int, int]], design: Design) -> dict[tuple[int, int], Array]:
        """BᵀWB between stacks, as (term, function, term, function). Within one, each pair comes once."""
        used = {i: (self.stacks[i].count, self.stacks[i].basis.size) for pair in pairs for i in pair}

        def add(totals: dict, x: Array, weights: Array) -> dict:
            rows = {i: self.stacks[i].rows(x) for i in used}
            weighted = {i: weights[:, None, None] * rows[i] for i in {i for i, _ in pairs}}
            return {
                (i, j): totals[i, j] + jnp.einsum("nak,nbl->akbl", weighted[i], rows[j]) for i, j in pairs
            }

        if not pairs:
            return {}
        zeros = {(i, j): jnp.zeros(used[i] + used[j]) for i, j in pairs}
        totals = fold_chunks(add, zeros, design.x, design.weights, sum(map(math.prod, used.values())))
        later = {i: ~np.tri(count, dtype=bool)[:, None, :, None] for i, (count, _) in used.items()}
        return {(i, j): total * later[i] if i == j else total for (i, j), total in totals.items()}


def _by_cells(first: Stack, second: Stack, design: Design) -> Array:
    """The same for two stacks of splines, from the moments in each cell between their knots."""
    pairs = np.triu_indices(first.count, 1) if first is second else np.indices((first.count, second.count))
    left, right = (index.ravel() for index in pairs)
    total = jnp.zeros((first.count, first.basis.size, second.count, second.basis.size))
    tables = [jax.vmap(lambda basis: basis.table)(stack.basis) for stack in (first, second)]

    def add_cells(sums: Array, x: Array, weights: Array) -> Array:
        pieces, terms = first.locate(x)
        others = (pieces, terms) if first is second else second.locate(x)
        located = [(pieces, weights[None, :, None] * terms), others]

        @jax.checkpoint
        def pair(_: None, terms: Any) -> tuple[None, Array]:
            places = [(piece[k], powers[k]) for (piece, powers), k in zip(located, terms, strict=True)]
            moments = cell_moments(places, [table.shape[1] for table in tables])
            one, other = (t[k].reshape(-1, t.shape[-1]) for t, k in zip(tables, terms, strict=True))
            return None, one.T @ moments @ other

        # A scatter runs on one core, so two pairs go side by side.
        return sums + jax.lax.scan(pair, None, (left, right), unroll=2)[1]

    width = 2 * tables[0].shape[2] * tables[1].shape[2]
    start = jnp.zeros((len(left), first.basis.size, second.basis.size))
    sums = fold_chunks(add_cells, start, design.x, design.weights, width)
    return total.at[left, :, right].set(sums)
