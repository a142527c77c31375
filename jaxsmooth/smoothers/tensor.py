"""Surfaces: products of splines in two or three variables."""

import dataclasses
import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.checks import require_basis_size
from jaxsmooth.engines.penalized.additive import name_constant_columns
from jaxsmooth.engines.penalized.joint import JointProblem
from jaxsmooth.engines.penalized.penalties import Diagonal
from jaxsmooth.engines.penalized.products import Product, Spline
from jaxsmooth.engines.penalized.spectral import diagonalize
from jaxsmooth.seam import Design
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.several import FEWER_KNOTS, Block, OfSplines, outline_all
from jaxsmooth.status import Status
from jaxsmooth.trees import Several, pytree, traced


@pytree
class Tensor(OfSplines):
    """A surface in two or three variables, with a λ for each direction.

    The basis holds every product of its margins' functions. Each margin's penalty is integrated over
    the other variables: by default λ₁∫∫(∂²f/∂x₁²)² + λ₂∫∫(∂²f/∂x₂²)². So no choice of units matters.

    Attributes:
        margins: A `PSpline` for each column of x. One with its own `lam` keeps it, and the rest are tuned.
    """

    margins: Any = traced(ndim=0, kw_only=False)

    def __post_init__(self) -> None:
        if isinstance(self.margins, Several):
            return
        if not isinstance(self.margins, list | tuple) or not all(
            isinstance(m, PSpline) for m in self.margins
        ):
            raise TypeError(f"`margins` must be a list of jaxsmooth.PSpline, not {self.margins!r}.")
        if len(self.margins) not in (2, 3):
            raise ValueError(f"Tensor takes two or three `margins`, not {len(self.margins)}.")
        object.__setattr__(self, "margins", Several(self.margins))

    @property
    def lams(self) -> list[Any]:
        return [margin.lam for margin in self.margins]

    def with_lams(self, lams: Iterator[Any]) -> Self:
        return dataclasses.replace(self, margins=Several([m.with_value(next(lams)) for m in self.margins]))

    @property
    def max_deriv(self) -> tuple[int, ...]:
        return tuple(margin.degree for margin in self.margins)

    def period_of(self, column: int) -> Any:
        return self.margins[column].period

    @property
    def size(self) -> int:
        return math.prod(margin.size for margin in self.margins)

    def check_columns(self, count: int) -> None:
        if count != len(self.margins):
            raise ValueError(
                f"`x` has {count} columns, but Tensor has {len(self.margins)} `margins`. Give one for each."
            )
        require_basis_size(self.size, FEWER_KNOTS)
        self.check_lams()

    def outline(self, origin: Array | None) -> tuple[Self, Array]:
        margins, x = outline_all(self.margins, origin, range(len(self.margins)))
        return dataclasses.replace(self, margins=margins), x

    @property
    def is_outlined(self) -> bool:
        return all(margin.is_outlined for margin in self.margins)

    def prepare(self, design: Design) -> JointProblem:
        block = self.block(design)
        return _Surface.build(
            self.lams,
            block.status,
            smoother=block.smoother,
            design=design,
            basis=block.basis,
            gram=block.gram,
            root=None,
            penalties=Diagonal(free=block.free, weights=block.weights, changes=(block.changes[None],)),
        )

    def block(self, design: Design) -> Block:
        margins = [
            _margin(margin, design.of_column(design.x[:, j], design.levels[j]))
            for j, margin in enumerate(self.margins)
        ]
        basis = Product(margins=tuple(margin.basis for margin in margins))
        # The penalty in one direction, with the integrals of products in the others.
        factors = [
            [m.changes[0] + jnp.diag(m.weights[0]) if m is along else m.gram for m in margins]
            for along in margins
        ]
        penalties = jnp.stack([reduce(jnp.kron, row) for row in factors])
        return Block(
            smoother=dataclasses.replace(self, margins=Several(margin.smoother for margin in margins)),
            status=jnp.max(jnp.stack([margin.status for margin in margins])),
            basis=basis,
            gram=basis.own_gram(design),
            free=reduce(jnp.kron, [margin.free * 1 for margin in margins]) > 0,
            weights=stop_gradient(jnp.stack([reduce(jnp.kron, map(jnp.diag, row)) for row in factors])),
            changes=penalties - stop_gradient(penalties),
        )


def spline_block(placed: PSpline, status: Array, basis: Any, penalty: Array, design: Design) -> Block:
    """A spline in the coordinates that make both its penalty and its sums over the design diagonal."""
    problem = diagonalize(placed, design, status, basis, penalty, placed.nullity)
    gram, penalty = problem.matrices  # type: ignore[misc]
    scale = jnp.ones(len(gram))
    if placed.nullity:
        scale = scale.at[0].set(1 / problem.directions[0, 0])
    return Block(
        smoother=placed,
        status=problem.status,
        basis=Spline.along(basis, problem.directions * scale[None]),
        gram=gram * jnp.outer(scale, scale),
        free=problem.free,
        weights=~problem.free[None] * 1.0,
        changes=(penalty - stop_gradient(penalty))[None],
    )


def _margin(margin: PSpline, design: Design) -> Block:
    """A block whose `gram` holds the integrals of products, in place of sums over the data."""
    placed, status = margin.place(design)
    basis, penalty = placed.build()
    basis = Spline.along(basis, jnp.eye(len(penalty)))
    moved, nodes = basis.quadrature()
    block = spline_block(placed, status, moved, penalty, nodes)
    idle = jnp.diag(block.gram) == 0  # among coinciding knots: any penalty holds such an unknown at 0
    return block._replace(
        basis=dataclasses.replace(basis, directions=block.basis.directions), gram=block.gram + jnp.diag(idle)
    )


@pytree
class _Surface(JointProblem):
    def explain(self, status: Status) -> str:
        return name_constant_columns(self.design, range(self.design.x.shape[1])) or (
            f" Columns {list(range(self.design.x.shape[1]))} of `x` are collinear, or too few rows differ."
            if status == Status.UNDETERMINED
            else ""
        )
