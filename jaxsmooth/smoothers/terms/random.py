"""Random intercepts and slopes."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp

from jaxsmooth.engines.bases.factors import Effects
from jaxsmooth.seam import Design
from jaxsmooth.smoothers.modelled import Coding
from jaxsmooth.smoothers.terms.term import Block, Term
from jaxsmooth.status import Status, flag
from jaxsmooth.support.checks import MAX_MATRIX_ENTRIES, require_count
from jaxsmooth.trees import pytree, static, traced


@pytree
class Random(Term):
    """A term of `Additive` with an independent N(0, σ²/λ) effect for each level of a factor.

    Its first column holds the codes 0, 1, 2, …, or in a frame any text, categories or booleans. In a
    prediction, any other is a new level: its effect is 0, and its variance is added.

    Attributes:
        levels: Their number, which a transformation needs.
        slope: Whether each effect is a slope in a second column.
        factor: A name. Terms with one name share the column of codes that the first of them takes.
        lam: λ ≥ 0, or None to have it chosen.
    """

    levels: int | None = static(default=None, kw_only=False)
    slope: bool = static(default=False)
    factor: str | None = static(default=None)
    lam: Any = traced(default=None, ndim=0)

    centred: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.levels is not None:
            remedy = "Number the levels 0, 1, 2, …, or give them as a categorical column."
            require_count(self.levels, "levels", 1, MAX_MATRIX_ENTRIES // 10, remedy)

    @property
    def width(self) -> int:
        return 1 + self.slope

    @property
    def codings(self) -> dict[int, Coding]:
        return {0: Coding(self.levels, is_open=True)}

    def with_levels(self, counts: dict[int, int]) -> Self:
        return replace(self, levels=counts[0])

    @property
    def basis(self) -> Effects:
        assert self.levels is not None
        return Effects(levels=self.levels)

    @property
    def size(self) -> int:
        return self.basis.size

    def describe(self, names: list[str]) -> str:
        return f"re({', '.join(names)})"

    def block(self, design: Design) -> Block:
        changes = jnp.zeros((1, self.size, self.size))
        return self.sparse_block()._replace(gram=self.basis.own_gram(design), changes=changes)

    def sparse_block(self) -> Block:
        """Without the two matrices, which grow with the square of the levels."""
        held, none = jnp.arange(self.size) > 0, jnp.zeros(0)
        return Block(self, flag(False, Status.OK), self.basis, none, ~held, held[None] * 1.0, none)
