"""The basis of an additive model. Like terms share one loop, so twenty compile as fast as two."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.bases.basis import Basis, Variable
from jaxsmooth.engines.bases.pieces import ROW_WIDTH
from jaxsmooth.engines.bases.products import Located, Spline, cell_moments
from jaxsmooth.seam import Design
from jaxsmooth.support.loops import chunk_length, fold_chunks, map_chunks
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
        blocks: list[list[Any]] = [[None] * len(own) for _ in own]
        for i, first in enumerate(self.stacks):
            for j, second in enumerate(self.stacks[i:], i):
                block = _between(first, second, design)
                if i == j:
                    diagonal = jnp.einsum("ab,akl->akbl", jnp.eye(first.count), own[i])
                    block += block.transpose(2, 3, 0, 1) + diagonal
                blocks[j][i], blocks[i][j] = block.transpose(2, 3, 0, 1), block
        return self.join([jnp.moveaxis(self.join(row), -1, 0) for row in blocks])


def _between(first: Stack, second: Stack, design: Design) -> Array:
    """BᵀWB between two stacks, as (term, function, term, function). Within one, each pair comes once."""
    pairs = np.triu_indices(first.count, 1) if first is second else np.indices((first.count, second.count))
    left, right = (index.ravel() for index in pairs)
    total = jnp.zeros((first.count, first.basis.size, second.count, second.basis.size))
    if not len(left):
        return total

    if not (isinstance(first.basis, Spline) and isinstance(second.basis, Spline)):

        def add_rows(total: Array, x: Array, weights: Array) -> Array:
            return total + jnp.einsum("nak,nbl->akbl", weights[:, None, None] * first.rows(x), second.rows(x))

        width = total.shape[0] * total.shape[1] + total.shape[2] * total.shape[3]
        sums = fold_chunks(add_rows, total, design.x, design.weights, width)[left, :, right]
        return total.at[left, :, right].set(sums)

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
