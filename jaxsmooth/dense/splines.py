"""Smoother matrices of penalised regressions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike

from jaxsmooth import linalg
from jaxsmooth.basis import bspline, knot_sequence
from jaxsmooth.dense.scores import weights_or_ones
from jaxsmooth.penalty import derivative_root, split
from jaxsmooth.status import Status
from jaxsmooth.support.checks import definition, require_matrix_size


@definition("rank")
def penalized(
    basis: ArrayLike,
    penalty: ArrayLike | Sequence[ArrayLike],
    lam: ArrayLike,
    weights: ArrayLike | None = None,
    rank: int | None = None,
) -> Array:
    """L = B(BᵀWB + λP)⁻¹BᵀW, and NaN where that inverse does not exist.

    A list of penalties takes one λ each, and λP is their weighted sum.

    Solved as written, a large λ swamps the null space of P. So the null space is separated, and the
    QR factorisation of [√W B; √λ E], with P = EᵀE, brings the system to the identity.
    """
    basis = jnp.asarray(basis, float)
    require_matrix_size(len(basis), len(basis))
    weights = weights_or_ones(weights, len(basis))
    penalty = jnp.asarray(penalty, float)
    if penalty.ndim == 3:
        penalty, lam = jnp.tensordot(jnp.asarray(lam, float), penalty, 1), 1.0
    parts = split(penalty, rank)
    columns, penalty = basis @ parts.coordinates, jnp.minimum(lam, 1e200) * parts.penalty

    stacked = jnp.vstack([jnp.sqrt(weights)[:, None] * columns, jnp.diag(jnp.sqrt(jnp.diag(penalty)))])
    upper = linalg.qr_upper(stacked)
    inverse = linalg.inverse_factor(upper)
    columns = columns @ inverse
    weighted = columns.T * weights[None]
    matrix = columns @ linalg.solve(weighted @ columns + inverse.T @ penalty @ inverse, weighted)

    regular = jnp.all(jnp.abs(jnp.diag(upper)) > 1e-14 * jnp.linalg.norm(upper, axis=0))
    return jnp.where(regular & (parts.status == Status.OK), matrix, jnp.nan)


def smoothing_spline(x: ArrayLike, lam: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """B(BᵀWB + λΩ)⁻¹BᵀW, for cubic B-splines with a knot at each distinct x and the penalty ∫f″².

    The number of knots sets the shapes, so x and the weights must not be traced; λ may be.
    """
    live = np.ones(np.shape(x), bool) if weights is None else np.asarray(weights) > 0
    levels = np.unique(np.asarray(x, float)[live])
    if len(levels) < 2:
        raise ValueError(Status.TOO_FEW_X.message)
    require_matrix_size(len(live), len(live))
    knots, bounds = levels[1:-1], levels[[0, -1]]
    return _smoothing_spline(bspline(x, knots, bounds), knots, bounds, lam, weights)


@definition()
def _smoothing_spline(basis: Array, knots: Any, bounds: Any, lam: ArrayLike, weights: Any) -> Array:
    """Ω is never formed, since that would square its condition number. Its root E goes into the QR."""
    # A line's B-spline coefficients are its values at the knot averages. Lines replace the end B-splines.
    sequence = knot_sequence(knots, bounds, 3) - bounds[0]
    averages = (sequence[1:-3] + sequence[2:-2] + sequence[3:-1]) / 3
    columns = jnp.column_stack([basis.sum(axis=1), basis @ averages, basis[:, 1:-1]])
    root = jnp.pad(derivative_root(knots, bounds, 3, 2)[:, 1:-1], ((0, 0), (2, 0)))
    scale = jnp.sqrt(weights_or_ones(weights, len(basis)))[:, None]
    stacked = jnp.vstack([scale * columns, jnp.sqrt(jnp.minimum(lam, 1e200)) * root])
    orthogonal, upper = linalg.qr(stacked)
    return columns @ linalg.solve_triangular(upper, (orthogonal[: len(basis)] * scale).T)


def additive(
    bases: Sequence[ArrayLike], penalties: Sequence[ArrayLike], weights: ArrayLike | None = None
) -> Array:
    """L for an intercept plus terms that each sum to zero over the data.

    Each term has a basis matrix that spans the constants, and a penalty that includes its λ.
    """
    columns, blocks = [jnp.ones((jnp.shape(bases[0])[0], 1))], [jnp.zeros((1, 1))]
    live = weights_or_ones(weights, len(columns[0])) > 0
    for basis, penalty in zip(bases, penalties, strict=True):
        sums = live @ jnp.asarray(basis, float)
        # A reflection takes the sums to the first axis, so its other columns are orthogonal to them.
        mirror = sums.at[0].add(jnp.copysign(jnp.linalg.norm(sums), sums[0]))
        centred = (jnp.eye(len(sums)) - 2 * jnp.outer(mirror, mirror) / (mirror @ mirror))[:, 1:]
        columns.append(jnp.matmul(basis, centred))
        blocks.append(centred.T @ penalty @ centred)
    return penalized(jnp.hstack(columns), block_diag(*blocks), 1.0, weights)
