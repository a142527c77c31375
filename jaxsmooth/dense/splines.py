"""Smoother matrices of penalised regressions."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxsmooth.checks import definition, require_matrix_size
from jaxsmooth.dense.scores import weights_or_ones
from jaxsmooth.penalty import split
from jaxsmooth.status import Status


@definition("rank")
def penalized(
    basis: ArrayLike,
    penalty: ArrayLike,
    lam: ArrayLike,
    weights: ArrayLike | None = None,
    rank: int | None = None,
) -> Array:
    """L = B(BᵀWB + λP)⁻¹BᵀW, and NaN where that inverse does not exist.

    Solved as written, a large λ swamps the null space of P. So the null space is separated, and the
    QR factorisation of [√W B; √λ E], with P = EᵀE, brings the system to the identity.
    """
    basis = jnp.asarray(basis, float)
    require_matrix_size(len(basis), len(basis))
    weights = weights_or_ones(weights, len(basis))
    parts = split(jnp.asarray(penalty, float), rank)
    columns, penalty = basis @ parts.coordinates, jnp.minimum(lam, 1e200) * parts.penalty

    stacked = jnp.vstack([jnp.sqrt(weights)[:, None] * columns, jnp.diag(jnp.sqrt(jnp.diag(penalty)))])
    upper = jnp.linalg.qr(jax.lax.stop_gradient(stacked), mode="r")
    inverse = solve_triangular(upper, jnp.eye(len(upper)))
    columns = columns @ inverse
    weighted = columns.T * weights[None]
    matrix = columns @ jnp.linalg.solve(weighted @ columns + inverse.T @ penalty @ inverse, weighted)

    regular = jnp.all(jnp.abs(jnp.diag(upper)) > 1e-14 * jnp.linalg.norm(upper, axis=0))
    return jnp.where(regular & (parts.status == Status.OK), matrix, jnp.nan)
