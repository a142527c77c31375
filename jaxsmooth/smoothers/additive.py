"""Additive models: an intercept, plus a smooth or straight term for each column or group of columns."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxsmooth.basis import knot_sequence
from jaxsmooth.checks import MAX_BASIS_SIZE, require_basis_size
from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.engines.penalized.bases import Variable
from jaxsmooth.engines.penalized.penalties import Diagonal
from jaxsmooth.engines.penalized.pieces import Pieces
from jaxsmooth.engines.penalized.products import Spline
from jaxsmooth.engines.penalized.stacks import Stack, Sum
from jaxsmooth.numerics import without
from jaxsmooth.seam import Design, Problem, Smoother
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.several import FEWER_KNOTS, Block, OfSplines, outline_all
from jaxsmooth.smoothers.tensor import Tensor, spline_block
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import Several, pytree, traced


@pytree
class Linear(Smoother):
    """A term of `Additive` that is a straight line, with no penalty. Its one coefficient is the slope."""

    tuned: ClassVar[str] = "lam"
    penalized: ClassVar[bool] = True
    lam: ClassVar[None] = None
    size: ClassVar[int] = 2

    @property
    def max_deriv(self) -> int:
        return 1

    def with_value(self, value: Any) -> Self:
        return self

    def prepare(self, design: Design) -> Problem:
        raise TypeError("Linear is a term of an additive model. Use Additive([Linear()]).")

    def outline(self, origin: Array | None) -> tuple[Self, Array]:
        start = jnp.zeros(()) if origin is None else origin  # the one row with weight, so the line is 0 there
        return self, jnp.stack([start, start + jnp.maximum(jnp.abs(start), 1)])

    @property
    def is_outlined(self) -> bool:
        return True

    def block(self, design: Design) -> Block:
        bounds = jax.lax.stop_gradient((design.levels[0], design.levels[design.level_count - 1]))
        pieces = _Line.build(knot_sequence(jnp.zeros(0), bounds, 1), 1, 2)
        # Centred, or a far x would make the line nearly collinear with the intercept.
        total, moment = jax.lax.stop_gradient(pieces.project(design.x, design.weights))
        basis = Spline(pieces=pieces, directions=jnp.eye(2).at[0, 1].set(-moment / total))
        status, gram = flag(design.level_count < 2, Status.TOO_FEW_X), basis.gram(design, jnp.eye(2))
        return Block(self, status, basis, gram, jnp.ones(2, bool), jnp.zeros((0, 2)), jnp.zeros((0, 2, 2)))


@pytree
class _Line(Pieces):
    @property
    def variables(self) -> list[Variable]:
        return []  # no basis is finer

    def coefficients(self, theta: Array) -> Array:
        return theta[1:]


@pytree
class Additive(OfSplines):
    """y = α + Σ fⱼ(xⱼ), with every λ chosen together. Each term sums to zero over the data.

    `fit.terms[j]` is the fit of one term. `fit.coef` is α, followed by each term's coefficients.

    Attributes:
        terms: `PSpline`, `Linear` and `Tensor` terms, which take the columns of x from left to right.
            To use a variable twice, as for a trend and a season, repeat its column. A spline with its
            own `lam` keeps it, and the rest are tuned.
    """

    terms: Any = traced(ndim=0, kw_only=False)

    def __post_init__(self) -> None:
        if isinstance(self.terms, Several):
            return
        if not isinstance(self.terms, list | tuple) or not self.terms:
            raise TypeError(f"`terms` must be a list such as [PSpline(), Linear()], not {self.terms!r}.")
        for j, term in enumerate(self.terms):
            if not isinstance(term, PSpline | Linear | Tensor):
                raise TypeError(f"`terms[{j}]` is {term!r}. Use a PSpline(), a Linear() or a Tensor(…).")
            if any(spline.nullity == 0 for spline in _splines(term)):
                raise ValueError(
                    f"`terms[{j}]` has a penalty of `order` 0, which would shrink the intercept. "
                    'Raise `order`; at degree 0, use penalty="difference".'
                )
        object.__setattr__(self, "terms", Several(self.terms))

    @property
    def lams(self) -> list[Any]:
        return [spline.lam for term in self.terms for spline in _splines(term)]

    def with_lams(self, lams: Iterator[Any]) -> Self:
        return dataclasses.replace(self, terms=Several([_with_lams(term, lams) for term in self.terms]))

    @property
    def term_columns(self) -> list[Any]:
        indices = iter(range(3 * len(self.terms)))
        return [
            tuple(next(indices) for _ in term.margins) if isinstance(term, Tensor) else next(indices)
            for term in self.terms
        ]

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

    def outline(self, origin: Array | None) -> tuple[Self, Array]:
        terms, x = outline_all(self.terms, origin, self.term_columns)
        return dataclasses.replace(self, terms=terms), x

    @property
    def is_outlined(self) -> bool:
        return all(term.is_outlined for term in self.terms)

    def prepare(self, design: Design) -> AdditiveProblem:
        terms, columns = self.with_lams(iter([None] * len(self.lams))).terms, self.term_columns
        alike: dict[Any, list[int]] = {}
        for j, term in enumerate(terms):
            leaves, structure = jax.tree.flatten(term)
            alike.setdefault((structure, *map(jnp.shape, leaves)), []).append(j)
        groups = list(alike.values())
        places = {j: (g, member) for g, group in enumerate(groups) for member, j in enumerate(group)}

        def stacked_block(group: list[int]) -> Block:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(terms[j] for j in group))
            items = (stacked, np.array([columns[j] for j in group]))
            return jax.lax.map(lambda item: _block(item[0], item[1], design), items)

        def of_term(j: int, field: str) -> Any:
            return jax.tree.map(lambda leaf: leaf[places[j][1]], getattr(blocks[places[j][0]], field))

        blocks = [stacked_block(group) for group in groups]
        basis = Sum(
            stacks=tuple(
                Stack(basis=block.basis, columns=tuple(columns[j] for j in group))
                for block, group in zip(blocks, groups, strict=True)
            )
        )
        informed = basis.join([jnp.diagonal(block.gram, 0, 1, 2) > 0 for block in blocks])
        gram = basis.gram_from(design, [block.gram for block in blocks])
        causes = jnp.stack([of_term(j, "status") for j in range(len(terms))])
        placed = Additive(Several(of_term(j, "smoother") for j in range(len(terms))))
        owners = [j for group in groups for j in group for _ in _splines(terms[j])]
        return AdditiveProblem.build(
            self.lams,
            jnp.max(causes),
            order=np.argsort(owners, kind="stable").tolist(),
            smoother=placed.with_lams(iter(self.lams)),
            design=design,
            basis=basis,
            gram=without(gram, ~jnp.outer(informed, informed)),
            root=None,
            penalties=_penalties(blocks, basis),
            causes=causes,
            places=tuple(places[j] for j in range(len(terms))),
        )


def _splines(term: Any) -> tuple[PSpline, ...]:
    return term.margins if isinstance(term, Tensor) else (term,) * isinstance(term, PSpline)


def _with_lams(term: Any, lams: Iterator[Any]) -> Any:
    if isinstance(term, Tensor):
        return term.with_lams(lams)
    return term.with_value(next(lams)) if isinstance(term, PSpline) else term


def _block(term: Any, columns: Array, design: Design) -> Block:
    design = design.of_column(design.x[:, columns], design.levels[columns])
    if isinstance(term, PSpline):
        placed, status = term.place(design)
        return spline_block(placed, status, *placed.build(), design)
    return term.block(design)


def _penalties(blocks: list[Block], basis: Sum) -> Diagonal:
    def spread(weights: Array) -> Array:
        count, each, size = weights.shape
        return jnp.einsum("ab,ajk->ajbk", jnp.eye(count), weights).reshape(count * each, count * size)

    weights = block_diag(*(spread(block.weights[..., 1:]) for block in blocks))
    return Diagonal(
        free=basis.join([block.free for block in blocks]),
        weights=jnp.pad(weights, ((0, 0), (1, 0))),
        changes=tuple(block.changes[..., 1:, 1:] for block in blocks),
    )
