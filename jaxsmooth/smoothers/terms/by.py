"""A term that varies with a factor or a number."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, repeat
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmooth.engines.bases.varying import ByLevel, Varying, on_diagonal
from jaxsmooth.seam import Design
from jaxsmooth.smoothers.modelled import Coding
from jaxsmooth.smoothers.several import ManyPenalties, unstack
from jaxsmooth.smoothers.terms.term import Block, Term
from jaxsmooth.support.checks import require_count
from jaxsmooth.support.numerics import without
from jaxsmooth.trees import Several, pytree, static, traced


@pytree
class By(ManyPenalties, Term):
    """A term of `Additive` that varies with one more column, which follows the term's own.

    By a number z it is z × f(x), and is not centred. By a factor it is a curve for each level, on one set
    of knots. Each of those sums to zero over all the data, so add a `Factor` for their heights.

    Attributes:
        term: A `PSpline`, `Linear`, `Tensor` or `Interaction`.
        levels: Their number, if the column holds the codes 0, 1, 2, … of a factor. A frame's column of
            text, categories or booleans is always a factor.
        shared: Whether the levels have one λ.
        lam: Each level's λ in turn, of which any may be None. By default they take the term's own.
    """

    term: Any = traced(ndim=0, kw_only=False)
    levels: int | None = static(default=None)
    shared: bool = static(default=False)
    lam: Any = traced(default=None, ndim=0)

    centred: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.term, Term) or self.term.codings:
            raise TypeError(f"By takes a PSpline, Linear, Tensor or Interaction, not {self.term!r}.")
        if self.levels is not None:
            require_count(self.levels, "levels", 1)
        if self.lam is not None and not isinstance(self.lam, Several):
            lam = self.lam if isinstance(self.lam, list | tuple) or np.ndim(self.lam) else [self.lam]
            count = len(lam) if isinstance(lam, list | tuple) else np.shape(lam)[-1]
            object.__setattr__(self, "lam", Several(unstack(lam, count)))

    @property
    def width(self) -> int:
        return self.term.width + 1

    @property
    def codings(self) -> dict[int, Coding]:
        return {self.term.width: Coding(self.levels, may_be_number=True)}

    def with_levels(self, counts: dict[int, int]) -> Self:
        return replace(self, levels=counts[self.term.width])

    @property
    def _shape(self) -> tuple[int, int]:
        """The copies of the term, and the functions in each."""
        if self.levels is None:
            return 1, self.term.size
        return self.levels, self.term.size - 1

    @property
    def size(self) -> int:
        return 1 + self._shape[0] * self._shape[1]

    @property
    def max_deriv(self) -> Any:
        return self.term.max_deriv

    @property
    def penalizes_constant(self) -> bool:
        return self.levels is not None and self.term.penalizes_constant

    def period_of(self, column: int) -> Any:
        return self.term.period_of(column) if column < self.term.width else None

    @property
    def shapes(self) -> tuple[str, ...]:
        return self.term.shapes

    def constraints(self, basis: Any) -> jax.Array:
        copies, size = self._shape
        rows = jnp.kron(np.eye(copies), self.term.constraints(basis.inner)[:, -size:])
        return jnp.pad(rows, ((0, 0), (1, 0)))

    def describe(self, names: list[str]) -> str:
        own = self.term.describe(names[:-1])
        return f"{own[:-1]}, by={names[-1]})" if self.term.lams else f"{own}:{names[-1]}"

    def coefficient_names(self, names: list[str], levels: list[Any]) -> list[str]:
        return [f"{self.describe(names)}[{level}]" for level in levels[-1]]

    def regressors(self, x: np.ndarray) -> np.ndarray:
        return x[:, :1] * (x[:, 1:] == np.arange(self._shape[0]))

    def map_parts(self, function: Any) -> Self:
        return replace(self, term=function(self.term, range(self.term.width)))

    @property
    def lams(self) -> list[Any]:
        own = unstack(self.lam, len(self.term.lams) * (1 if self.shared else self._shape[0]))
        return [usual if lam is None else lam for lam, usual in zip(own, cycle(self.term.lams))]

    def with_lams(self, lams: Iterator[Any]) -> Self:
        taken = Several(next(lams) for _ in self.lams)
        lam = None if all(lam is None for lam in taken) else taken
        return replace(self, term=self.term.with_lams(repeat(None)), lam=lam)

    def finer(self, column: int, distinct: int) -> list[Self]:
        terms = self.term.finer(0, distinct) if self.lam is None else []
        return [replace(self, term=term) for term in terms]

    def block(self, design: Design) -> Block:
        if self.shared and self.levels is None:
            raise ValueError("`shared` would be ignored, since a number has no levels. Leave it out.")
        if self.levels is None and not self.term.lams:
            raise ValueError(
                "By(Linear()) needs a factor's `levels`. For two numbers, give Linear() their product."
            )
        own = design.of_columns(0 if self.term.x_ndim == 1 else np.arange(self.term.width))
        inner, (copies, size) = self.term.block(own), self._shape
        basis = Varying(inner=inner.basis, shape=self._shape)
        if self.levels is not None:
            means = inner.basis.project(own.x, (own.weights > 0) / own.n) * self.term.centred
            basis = ByLevel(inner=inner.basis, shape=self._shape, means=means)

        informed = jnp.append(True, jnp.tile(jnp.diag(inner.gram)[-size:] > 0, copies))
        takes = np.ones((1, copies)) if self.shared else np.eye(copies)  # which λ each copy takes
        weights = jnp.kron(takes, inner.weights[:, -size:])
        changes = jnp.einsum("ta,jkl->tjakl", takes, inner.changes[:, -size:, -size:])
        changes = jax.vmap(on_diagonal)(changes.reshape(len(weights), copies, size, size))
        return Block(
            smoother=replace(self, term=inner.smoother),
            status=inner.status,
            basis=basis,
            gram=without(basis.own_gram(design), ~jnp.outer(informed, informed)),
            free=jnp.append(True, jnp.tile(inner.free[-size:], copies)),
            weights=jnp.pad(weights, ((0, 0), (1, 0))),
            changes=jnp.pad(changes, ((0, 0), (1, 0), (1, 0))),
        )
