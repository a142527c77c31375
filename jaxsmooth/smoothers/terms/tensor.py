"""Surfaces: products of splines in two or three variables."""

import math
from functools import reduce
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.bases.products import Product, Spline
from jaxsmooth.engines.bases.varying import Subset, centring
from jaxsmooth.engines.penalized.additive import name_constant_columns
from jaxsmooth.engines.penalized.joint import JointProblem, SeveralPenalties
from jaxsmooth.engines.penalized.model import Placed
from jaxsmooth.engines.penalized.penalties import Diagonal
from jaxsmooth.engines.penalized.sums import Gram
from jaxsmooth.seam import Design, Problem
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.several import FEWER_KNOTS, Composite
from jaxsmooth.smoothers.terms.term import Block, Term
from jaxsmooth.status import Status
from jaxsmooth.support.checks import require_basis_size
from jaxsmooth.trees import Several, pytree, traced


@pytree
class Tensor(Composite, Term):
    """A surface in two or three variables, with a λ for each direction.

    The basis holds every product of its margins' functions. Each margin's penalty is integrated over
    the other variables: by default λ₁∫∫(∂²f/∂x₁²)² + λ₂∫∫(∂²f/∂x₂²)². So no choice of units matters.

    Attributes:
        margins: A `PSpline` for each column of x. One with its own `lam` keeps it, and the rest are tuned.
    """

    margins: Any = traced(ndim=0, kw_only=False)

    parts_field: ClassVar[str] = "margins"

    def __post_init__(self) -> None:
        if isinstance(self.margins, Several):
            return
        listed = isinstance(self.margins, list | tuple)
        if not (listed and all(isinstance(margin, PSpline) for margin in self.margins)):
            raise TypeError(f"`margins` must be a list of jaxsmooth.PSpline, not {self.margins!r}.")
        if len(self.margins) not in (2, 3):
            raise ValueError(f"Tensor takes two or three `margins`, not {len(self.margins)}.")
        if any(margin.shapes for margin in self.margins):
            raise ValueError("A surface takes no `shape`. Leave it out, or give each variable its own term.")
        object.__setattr__(self, "margins", Several(self.margins))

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

    @property
    def width(self) -> int:
        return len(self.margins)

    @property
    def penalizes_constant(self) -> bool:
        return any(margin.penalizes_constant for margin in self.margins)

    def describe(self, names: list[str]) -> str:
        return f"te({', '.join(names)})"

    def prepare(self, design: Design) -> Problem:
        block = self.block(design)
        return self._placed(block).problem(design, Gram(block.gram))

    def fixed_model(self, origin: Array) -> Placed:
        return self._placed(self.fixed_block(origin))

    def _placed(self, block: Block) -> Placed:
        penalties = Diagonal(free=block.free, weights=block.weights, changes=(block.changes[None],))
        model = _Surface.of(self.lams, basis=block.basis, penalties=penalties)
        return Placed(block.smoother, block.status, model)

    def block(self, design: Design) -> Block:
        block = self._product([m.integrated_block(design.of_columns(j)) for j, m in enumerate(self.margins)])
        return block._replace(gram=block.basis.own_gram(design))

    def fixed_block(self, origin: Array) -> Block:
        return self._product([margin.integrated_block(None) for margin in self.margins])

    def _product(self, margins: list[Any]) -> Block:
        basis = Product(margins=tuple(margin.basis for margin in margins))
        # The penalty in one direction, with the integrals of products in the others.
        own = [margin.changes[0] + jnp.diag(margin.weights[0]) for margin in margins]
        factors = [[p if i == j else m.gram for i, m in enumerate(margins)] for j, p in enumerate(own)]
        penalties = jnp.stack([reduce(jnp.kron, row) for row in factors])
        return Block(
            smoother=self.with_parts(margin.smoother for margin in margins),
            status=jnp.max(jnp.stack([margin.status for margin in margins])),
            basis=basis,
            gram=reduce(jnp.kron, [margin.gram for margin in margins]),
            free=reduce(jnp.kron, [margin.free * 1 for margin in margins]) > 0,
            weights=stop_gradient(jnp.stack([reduce(jnp.kron, map(jnp.diag, row)) for row in factors])),
            changes=penalties - stop_gradient(penalties),
        )


@pytree
class Interaction(Tensor):
    """A term of `Additive`: a `Tensor` without its main effects, which then need terms of their own.

    It holds the products of the margins' functions, each less its mean over the data. Its penalty is the
    `Tensor`'s, for the surface less its averages along each variable.
    """

    centred: ClassVar[bool] = False
    has_fixed_basis: ClassVar[bool] = False
    fixed_block, fixed_model, prepare = Term.fixed_block, Term.fixed_model, Term.prepare

    @property
    def size(self) -> int:
        return 1 + math.prod(margin.size - 1 for margin in self.margins)

    def describe(self, names: list[str]) -> str:
        return f"ti({', '.join(names)})"

    def block(self, design: Design) -> Block:
        def margin(j: int) -> Block:
            block = self.margins[j].integrated_block(design.of_columns(j))
            means = block.basis.project(design.x[:, j], (design.weights > 0) / design.n)
            return block._replace(basis=Spline.along(block.basis, centring(means)))

        whole = self._product([margin(j) for j in range(self.width)])
        varies = np.indices([margin.size for margin in self.margins]).all(axis=0)
        kept = np.append(0, np.flatnonzero(varies))
        basis = Subset(whole=whole.basis, kept=tuple(kept.tolist()))
        parts = whole.free[kept], whole.weights[:, kept], whole.changes[:, kept[:, None], kept[None]]
        return Block(whole.smoother, whole.status, basis, basis.own_gram(design), *parts)


@pytree
class _Surface(SeveralPenalties):
    def gram(self, design: Design) -> Gram:
        return Gram(self.basis.own_gram(design))

    def explain(self, problem: JointProblem, status: Status) -> str:
        columns = list(range(problem.design.x.shape[1]))
        collinear = f" Columns {columns} of `x` are collinear, or too few rows differ."
        return name_constant_columns(problem.design, columns) or collinear * (status == Status.UNDETERMINED)
