"""Additive models: an intercept, plus a smooth or straight term for each column or group of columns."""

from collections.abc import Callable
from itertools import chain, count, islice, repeat
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxsmooth.engines.bases.stacks import Stack, Sum
from jaxsmooth.engines.penalized.additive import AdditiveModel
from jaxsmooth.engines.penalized.model import Placed
from jaxsmooth.engines.penalized.penalties import Diagonal
from jaxsmooth.engines.penalized.sums import Gram
from jaxsmooth.seam import Design, Problem
from jaxsmooth.smoothers.several import FEWER_KNOTS, Composite
from jaxsmooth.smoothers.terms.term import Block, Term
from jaxsmooth.support.checks import MAX_BASIS_SIZE, require_basis_size
from jaxsmooth.support.numerics import without
from jaxsmooth.trees import Several, pytree, traced


@pytree
class Additive(Composite):
    """y = α + Σ fⱼ(xⱼ), with every λ chosen together. Each term sums to zero over the data.

    `fit.terms[j]` is the fit of one term. `fit.coef` is α, followed by each term's coefficients.

    Attributes:
        terms: `PSpline`, `Linear` and `Tensor` terms, which take the columns of x from left to right.
            To use a variable twice, as for a trend and a season, repeat its column. A spline with its
            own `lam` keeps it, and the rest are tuned.
    """

    terms: Any = traced(ndim=0, kw_only=False)

    parts_field: ClassVar[str] = "terms"

    def __post_init__(self) -> None:
        if isinstance(self.terms, Several):
            return
        if not isinstance(self.terms, list | tuple) or not self.terms:
            raise TypeError(f"`terms` must be a list such as [PSpline(), Linear()], not {self.terms!r}.")
        for j, term in enumerate(self.terms):
            if not isinstance(term, Term):
                raise TypeError(f"`terms[{j}]` is {term!r}. Use a PSpline(), a Linear() or a Tensor(…).")
            if term.penalizes_constant:
                raise ValueError(
                    f"`terms[{j}]` has a penalty of `order` 0, which would shrink the intercept. "
                    'Raise `order`; at degree 0, use penalty="difference".'
                )
        object.__setattr__(self, "terms", Several(self.terms))

    @property
    def term_columns(self) -> list[Any]:
        """Each term's columns of x: an index, or a tuple of them."""
        indices = count()
        return [next(indices) if t.x_ndim == 1 else tuple(islice(indices, t.width)) for t in self.terms]

    @property
    def size(self) -> int:
        return 1 + sum(term.size - 1 for term in self.terms)

    def finer(self, column: int, distinct: int) -> list["Additive"]:
        j = next(j for j, own in enumerate(self.term_columns) if column in np.ravel(own))
        before, after = self.terms[:j], self.terms[j + 1 :]
        models = [Additive([*before, term, *after]) for term in self.terms[j].finer(0, distinct)]
        return [model for model in models if model.size <= MAX_BASIS_SIZE]

    def check_columns(self, count: int) -> None:
        needed = sum(np.size(columns) for columns in self.term_columns)
        if count != needed:
            raise ValueError(
                f"`x` has {count} columns, but the `terms` take {needed}: one for each PSpline, Linear and "
                "margin of a Tensor. To use a variable in two terms, repeat its column."
            )
        require_basis_size(self.size, FEWER_KNOTS)
        self.check_lams()

    def prepare(self, design: Design) -> Problem:
        placed, blocks = self._placed(lambda term, columns: term.block(design.of_columns(columns)))
        basis: Any = placed.model.basis
        informed = basis.join([jnp.diagonal(block.gram, 0, 1, 2) > 0 for block in blocks])
        gram = basis.gram_from(design, [block.gram for block in blocks])
        return placed.problem(design, Gram(without(gram, ~jnp.outer(informed, informed))))

    def fixed_model(self, origin: Array) -> Placed:
        return self._placed(lambda term, columns: term.fixed_block(origin[columns]))[0]

    def _placed(self, block_of: Callable[[Term, Array], Block]) -> tuple[Placed, list[Block]]:
        """The model, and the stacked blocks of each group of like terms."""
        terms, columns = self.with_lams(repeat(None)).terms, self.term_columns
        alike: dict[Any, list[int]] = {}
        for j, term in enumerate(terms):
            leaves, structure = jax.tree.flatten(term)
            alike.setdefault((structure, *map(jnp.shape, leaves)), []).append(j)
        groups = list(alike.values())
        places = {j: (g, member) for g, group in enumerate(groups) for member, j in enumerate(group)}

        def stacked_block(group: list[int]) -> Block:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(terms[j] for j in group))
            return jax.lax.map(lambda item: block_of(*item), (stacked, np.array([columns[j] for j in group])))

        def of_term(j: int, field: str) -> Any:
            return jax.tree.map(lambda leaf: leaf[places[j][1]], getattr(blocks[places[j][0]], field))

        blocks = [stacked_block(group) for group in groups]
        stacks = [
            Stack(basis=block.basis, columns=tuple(columns[j] for j in own), centred=terms[own[0]].centred)
            for block, own in zip(blocks, groups, strict=True)
        ]
        basis, owners = Sum(stacks=tuple(stacks)), [j for own in groups for j in own for _ in terms[j].lams]
        lams = [zip(np.ravel(columns[j]).tolist(), t.lams, strict=False) for j, t in enumerate(self.terms)]
        model = AdditiveModel.of(
            self.lams,
            np.argsort(owners, kind="stable").tolist(),
            basis=basis,
            penalties=_penalties(blocks, basis),
            causes=jnp.stack([of_term(j, "status") for j in range(len(terms))]),
            places=tuple(places[j] for j in range(len(terms))),
            unchecked=tuple(column for column, lam in chain(*lams) if lam is not None),
        )
        placed = self.with_parts(of_term(j, "smoother") for j in range(len(terms)))
        return Placed(placed.with_lams(iter(self.lams)), jnp.max(model.causes), model), blocks


def _penalties(blocks: list[Block], basis: Sum) -> Diagonal:
    def on_diagonal(weights: Array) -> Array:
        count, each, size = weights.shape
        return jnp.einsum("ab,ajk->ajbk", jnp.eye(count), weights).reshape(count * each, count * size)

    weights = block_diag(*(on_diagonal(block.weights[..., 1:]) for block in blocks))
    free, changes = basis.join([b.free for b in blocks]), tuple(b.changes[..., 1:, 1:] for b in blocks)
    return Diagonal(free=free, weights=jnp.pad(weights, ((0, 0), (1, 0))), changes=changes)
