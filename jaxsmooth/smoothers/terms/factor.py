"""Terms with no penalty that are 0 where their columns are: factors, and columns that are coded already."""

import math
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxsmooth.engines.bases.factors import Columns, Contrasts
from jaxsmooth.seam import Design
from jaxsmooth.smoothers.modelled import Coding
from jaxsmooth.smoothers.terms.term import Block, Unpenalized
from jaxsmooth.support.checks import require_count
from jaxsmooth.trees import pytree, static


@pytree
class Factor(Unpenalized):
    """A term of `Additive` with a coefficient for each level but the first, whose effect is 0.

    Its column holds the codes 0, 1, 2, …, or in a frame any text, categories or booleans.

    Attributes:
        levels: Their number, which a transformation needs. A tuple makes the interaction of several
            factors, with a column for each: the products of their indicators, without the main effects.
    """

    levels: Any = static(default=None, kw_only=False)

    centred: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if isinstance(self.levels, list):
            object.__setattr__(self, "levels", tuple(self.levels))
        for count in self._counts:
            if count is not None:
                require_count(count, "levels", 2)

    @property
    def _counts(self) -> tuple:
        return self.levels if isinstance(self.levels, tuple) else (self.levels,)

    @property
    def width(self) -> int:
        return len(self._counts)

    @property
    def codings(self) -> dict[int, Coding]:
        return dict(enumerate(map(Coding, self._counts)))

    def with_levels(self, counts: dict[int, int]) -> Self:
        return replace(self, levels=tuple(counts.values()) if self.width > 1 else counts[0])

    @property
    def size(self) -> int:
        return 1 + math.prod(count - 1 for count in self._counts)

    def coefficient_names(self, names: list[str], levels: list[Any]) -> list[str]:
        contrasts = [
            [f"{name}[T.{level}]" for level in own[1:]] for name, own in zip(names, levels, strict=True)
        ]
        return [":".join(parts) for parts in product(*contrasts)]

    def regressors(self, x: np.ndarray) -> np.ndarray:
        cells = np.array(list(product(*(range(1, count) for count in self._counts))))
        return 1.0 * np.all(x[:, None] == cells[None], axis=2)

    def block(self, design: Design) -> Block:
        return self._block(basis := Contrasts(levels=self._counts), basis.own_gram(design))


@pytree
class Parametric(Unpenalized):
    """The columns of a formula's unpenalised term, each with its coefficient."""

    columns: int = static()

    centred: ClassVar[bool] = False
    x_ndim: ClassVar[int] = 2

    @property
    def width(self) -> int:
        return self.columns

    @property
    def size(self) -> int:
        return 1 + self.columns

    def block(self, design: Design) -> Block:
        basis = Columns(centre=stop_gradient(design.weights @ design.x / jnp.sum(design.weights)))
        anchor = basis.rows(jnp.zeros((1, self.columns)), 0)[0]
        return self._block(basis, basis.own_gram(design))._replace(anchor=anchor)
