"""A straight line as a term."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.basis import knot_sequence
from jaxsmooth.engines.bases.basis import Variable
from jaxsmooth.engines.bases.pieces import Pieces
from jaxsmooth.engines.bases.products import Spline
from jaxsmooth.seam import Design
from jaxsmooth.smoothers.terms.term import Block, Unpenalized
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree


@pytree
class Linear(Unpenalized):
    """A term of `Additive` that is a straight line, with no penalty. Its one coefficient is the slope."""

    size: ClassVar[int] = 2
    max_deriv: ClassVar[int] = 1
    has_fixed_basis: ClassVar[bool] = True

    def block(self, design: Design) -> Block:
        line = _Line.between(design.levels[0], design.levels[design.level_count - 1])
        block = self._centred(line, line.project(design.x, design.weights))
        status = flag(design.level_count < 2, Status.TOO_FEW_X)
        return block._replace(status=status, gram=block.basis.own_gram(design))

    def fixed_block(self, origin: Array) -> Block:
        line = _Line.between(origin, origin + jnp.maximum(jnp.abs(origin), 1))
        return self._centred(line, line.rows(origin[None], 0)[0])

    def _centred(self, line: Pieces, sums: Array) -> Block:
        """Uncentred, a far x would make the line nearly collinear with the intercept."""
        basis = Spline(pieces=line, directions=jnp.eye(2).at[0, 1].set(-stop_gradient(sums[1] / sums[0])))
        return self._block(basis, jnp.eye(2))


@pytree
class _Line(Pieces):
    @classmethod
    def between(cls, *bounds: Array) -> Self:
        return cls.build(knot_sequence(jnp.zeros(0), stop_gradient(jnp.stack(bounds)), 1), 1, 2)

    @property
    def variables(self) -> list[Variable]:
        return []  # no basis is finer

    def coefficients(self, theta: Array) -> Array:
        return theta[1:]
