"""Penalised regression on the user's own basis."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.engines.bases.basis import Basis
from jaxsmooth.engines.penalized.joint import JointProblem, SeveralPenalties
from jaxsmooth.engines.penalized.model import Placed
from jaxsmooth.engines.penalized.penalties import Roots
from jaxsmooth.engines.penalized.spectral import OnePenalty
from jaxsmooth.penalty import Separated, split
from jaxsmooth.seam import Smoother
from jaxsmooth.smoothers.several import ManyPenalties, as_field, unstack
from jaxsmooth.status import Status
from jaxsmooth.support.checks import require_basis_size, require_count
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.trees import Several, pytree, static, traced


@pytree
class Penalized(ManyPenalties):
    """L = B(BᵀWB + λP)⁻¹BᵀW for your own arrays. Pass the basis matrix B as x, and its new rows as x_new.

    Attributes:
        penalty: P, symmetric and positive semi-definite, or a list of them for λP = Σ λⱼPⱼ.
        lam: λ ≥ 0, or None to have it chosen. A list of penalties takes a list, in which any may be None.
        rank: The rank of P, or of the sum. If None, it is estimated after scaling to a unit diagonal.
    """

    penalty: Any = traced(ndim=2, kw_only=False)
    lam: Any = traced(default=None, ndim=0)
    rank: int | None = static(default=None)

    x_ndim: ClassVar[int] = 2
    has_fixed_basis: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.rank is not None:
            require_count(self.rank, "rank", 0)
        if type(self.penalty) in (list, tuple) and any(np.ndim(item) >= 2 for item in self.penalty):
            object.__setattr__(self, "penalty", Several(self.penalty))
        if self._listed:
            object.__setattr__(self, "lam", as_field(self.lam))

    @property
    def _listed(self) -> bool:
        return isinstance(self.penalty, Several)

    @property
    def lams(self) -> list[Any]:
        return unstack(self.lam, len(self.penalty)) if self._listed else [self.lam]

    @property
    def value_shape(self) -> tuple[int, ...]:
        return super().value_shape if self._listed else ()

    @property
    def value(self) -> Any:
        return super().value if self._listed else self.lam

    def with_value(self, value: Any) -> Self:
        return super().with_value(value) if self._listed else Smoother.with_value(self, value)

    def check_columns(self, count: int) -> None:
        for j, penalty in enumerate(self.penalty if self._listed else [self.penalty]):
            if penalty.shape[-2:] != (count, count):
                raise ValueError(
                    f"The basis matrix has {count} columns, but `penalty{f'[{j}]' * self._listed}` has shape "
                    f"{penalty.shape[-2:]}. Give the penalty a row and a column for each basis function."
                )
        require_basis_size(count, "Use fewer columns.")
        if self.rank is not None and self.rank > count:
            raise ValueError(f"`rank` {self.rank} is above the size of `penalty`, {count}. Lower it.")
        if self._listed:
            self.check_lams()

    def fixed_model(self, origin: Array) -> Placed:
        if not self._listed:
            coordinates, penalty, nullity, status = split(self.penalty, self.rank)
            model = OnePenalty(basis=_Columns(coordinates=coordinates), penalty=penalty, nullity=nullity)
            return Placed(self, status, model)
        coordinates, penalties, causes = _separate(jnp.stack(self.penalty), self.rank)
        basis = _Columns(coordinates=coordinates)
        listed = _Listed.of(self.lams, basis=basis, penalties=penalties, causes=causes[:-1])
        return Placed(self, jnp.max(causes), listed)


def _separate(matrices: Array, rank: int | None) -> tuple[Array, Roots, Array]:
    """Coordinates, the penalties in them, and the status of each penalty and then of their sum.

    The coordinates set apart the common null space. They also make the penalties diagonal if any can,
    as for any two penalties, which shows where each one acts.
    """
    fixed, count = stop_gradient(matrices), len(matrices)
    sizes = jnp.max(jnp.abs(fixed), axis=(1, 2))
    sizes = jnp.where(sizes > 0, sizes, 1)[:, None, None]
    each, total = jax.vmap(lambda matrix: split(matrix, None))(fixed), split(jnp.sum(fixed / sizes, 0), rank)
    free = jnp.arange(len(total.penalty)) < total.nullity
    held = ~free[:, None] & ~free[None]

    coordinates = total.coordinates * jnp.where(free, 1, jnp.diag(total.penalty))[None] ** -0.5
    roots = jax.vmap(_root)(each) * (jnp.diagonal(fixed, 0, 1, 2) > 0)[:, None] @ coordinates[None]
    unequal = np.sqrt(np.arange(1.0, count + 1))[:, None, None]  # so that eigenvalues seldom tie
    blend = jnp.einsum("jrk,jrl->kl", roots * unequal / sizes, roots)
    rotation = jnp.where(held, linalg.eigh(jnp.where(held, blend, -jnp.diag(free * 1.0)))[1], jnp.diag(free))
    coordinates, roots = coordinates @ rotation, roots @ rotation[None]
    acts = (jnp.sum(roots**2, axis=1, keepdims=True) > 1e-18 * sizes) & ~free[None, None]

    def turned(matrices: Array, sizes: Array, coordinates: Array, free: Array) -> Array:
        """A change in the penalties can turn their null space."""
        moved = coordinates.T @ jnp.sum(matrices / sizes, axis=0) @ coordinates
        block = jnp.where(~free[:, None] & ~free[None], moved, jnp.diag(free))
        return coordinates - coordinates @ linalg.solve(block, moved * jnp.outer(~free, free))

    change = coordinates.T[None] @ (matrices - fixed) @ coordinates[None] * held[None]
    penalties = Roots(free=free, roots=roots * acts, changes=((change + change.mT)[None] / 2,))
    coordinates = with_derivatives(coordinates, turned, matrices, sizes, coordinates, free)
    return coordinates, penalties, jnp.append(each.status, total.status)


def _root(parts: Separated) -> Array:
    """E with EᵀE = P. The coordinates are an orthogonal matrix with scaled rows."""
    inverse = parts.coordinates.T / jnp.sum(parts.coordinates**2, axis=1)[None]
    return jnp.sqrt(jnp.diag(parts.penalty))[:, None] * inverse


@pytree
class _Listed(SeveralPenalties):
    basis: "_Columns"
    causes: Array  # each penalty's status

    def explain(self, problem: JointProblem, status: Status) -> str:
        if status == Status.UNDETERMINED:
            combinations, sizes = problem.collinearities()
            shares = np.linalg.norm(self.basis.coordinates @ (combinations / sizes[:, None]), axis=1)
            columns = np.flatnonzero(shares > 1e-7 * shares.max()).tolist()
            return f" The columns of `x` at fault are {columns}." * bool(columns)
        faulty = np.flatnonzero(self.causes == Status.BAD_PENALTY)
        return "".join(f" The fault is in `penalty[{j}]`." for j in faulty)


@pytree
class _Columns(Basis):
    coordinates: Array

    @property
    def size(self) -> int:
        return self.coordinates.shape[-1]

    def rows(self, x: Array, deriv: int) -> Array:
        return x @ self.coordinates

    def coefficients(self, theta: Array) -> Array:
        return self.coordinates @ theta

    def project(self, x: Array, values: Array) -> Array:
        return (values @ x) @ self.coordinates

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        return x @ self.coefficients(theta)
