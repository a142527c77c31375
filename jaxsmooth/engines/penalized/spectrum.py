"""Coordinates in which both BᵀWB and one penalty are diagonal (Demmler and Reinsch)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.status import Status, flag
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.numerics import ratio


class Spectrum(NamedTuple):
    """Along the `directions`, BᵀWB is diag(eigenvalues) and P is diag(~free)."""

    directions: Array
    eigenvalues: Array  # 1 where free, and 0 where the data say nothing
    free: Array
    stable: Array  # directions whose values at the data come without heavy cancellation
    limits: Array  # the least and the most df
    extremes: Array  # df is linear in λ below the first, and in 1/λ above the second
    status: Array
    matrices: tuple[Array, ...]  # that pair in full, to carry derivatives; empty when frozen


def diagonalize(root: Array, penalty: Array, free: Array, gram: Callable[..., Array], *args: Any) -> Spectrum:
    """For a penalty that is 0 on the leading, `free` unknowns, and definite on the rest.

    `root` is a fixed F with FᵀF = BᵀWB. For derivatives, gram(*args, directions) is BᵀWB between those.
    """
    identity, held = jnp.eye(len(penalty)), ~free[:, None] & ~free[None]

    # First make the penalty the identity, then the penalised columns orthogonal to the free ones.
    unit = _graded_whitener(root, jnp.where(held, stop_gradient(penalty), identity), free)
    columns = root @ unit
    norms = jnp.linalg.norm(columns, axis=0)
    # With the largest columns first, the QR algorithm finds even the smallest singular values accurately.
    ranking = jnp.argsort(jnp.where(free, -jnp.inf, -norms))
    unit, upper = unit[:, ranking], linalg.qr_upper(columns[:, ranking])
    determined = jnp.all(~free | (jnp.abs(jnp.diag(upper)) > 1e-11 * norms))

    # The nullity may be traced, so the free block stays in, decoupled and too large to mix.
    block = jnp.where(held, upper, 0)
    block += jnp.diag(free * (2 * jnp.linalg.norm(block) + 1e-150))
    singular, rotation = linalg.svd(block)
    rotation = jnp.where(held, rotation.T, identity)
    mixing = linalg.solve_triangular(jnp.where(free[:, None], upper, identity), rotation)
    directions = unit @ mixing

    # A singular value is null if it lies within the rounding error of the products that made it.
    summands = jnp.abs(root) @ (jnp.abs(unit) @ jnp.abs(mixing))
    survives = jnp.where(free, 1, singular) / jnp.linalg.norm(summands, axis=0)
    eigenvalues = jnp.where(free, 1, jnp.where(survives > 1e-12, singular**2, 0))
    shrunk = jnp.where(free, 0, eigenvalues)
    sums = jnp.stack([free, eigenvalues > 0, shrunk, ratio(1.0, shrunk)]) @ jnp.ones(len(free))

    def matrices(args: tuple, penalty: Array, along: Array) -> tuple[Array, Array]:
        return gram(*args, along), along.T @ penalty @ along

    # The comparison is always true. It makes `vmap` map both diagonals, as `with_derivatives` needs.
    diagonals = jnp.diag(eigenvalues), jnp.diag(1.0 * (~free & (eigenvalues >= 0)))
    extremes = jnp.where(sums[2] > 0, jnp.stack([1 / sums[3], sums[2]]), 1)
    stable, status = free | (survives > 1e-6), flag(~determined, Status.UNDETERMINED)
    pair = with_derivatives(diagonals, matrices, args, penalty, directions)
    return Spectrum(directions, eigenvalues, free, stable, sums[:2], extremes, status, pair)


def _graded_whitener(root: Array, penalty: Array, free: Array) -> Array:
    """S with SᵀPS = I, whose columns mix each unknown only with those that the data inform less.

    So an unknown in a knot interval without data keeps a column of exact zeros in `root` @ S.
    """
    order = jnp.argsort(jnp.where(free, -1, jnp.sum(root**2, axis=0) / jnp.diag(penalty)))
    inverse = jnp.argsort(order)
    return linalg.whitener(penalty[order][:, order])[inverse][:, inverse]
