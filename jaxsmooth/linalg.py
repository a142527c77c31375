"""Factorisations that are safe under `vmap`.

On a CPU, a batched LAPACK call holds a thread of XLA's pool while it waits for the others. Once every
thread holds such a call, which takes two on two cores, the program hangs (seen in jaxlib 0.10.2). So
there these functions take one matrix at a time. On other platforms they stay batched.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.lax import stop_gradient

from jaxsmooth.support import jacobi
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.programs import in_haste
from jaxsmooth.trees import take

_SMALL, _MANY_SMALL = 16, 32  # rows for which a call to LAPACK takes longer than its work, and such matrices
_MANY_SVDS = 8  # take about as many launches as Jacobi's sweeps, which serve any number


def _one_at_a_time(function: Callable[..., Any], *arrays: Array) -> Any:
    """The function's value, with no derivative."""
    arrays, singly = stop_gradient(arrays), sequential_vmap(function)
    # Under a caller's `jit` the data may lie on a CPU after all, which only the compiler knows.
    return singly(*arrays) if on_cpu() else jax.lax.platform_dependent(*arrays, cpu=singly, default=function)


def qr_upper(matrix: Array) -> Array:
    """The R of a QR factorisation, with no derivative."""
    return _one_at_a_time(lambda a: jnp.linalg.qr(a, mode="r"), matrix)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and their vectors, with no derivative."""
    return _one_at_a_time(lambda a: tuple(jnp.linalg.eigh(a)), matrix)


def svd(matrix: Array) -> tuple[Array, Array]:
    """Singular values and Vᵀ, with no derivative. The QR algorithm keeps a graded matrix's small values."""
    return _svd_by_qr(matrix) if on_cpu() else take(_svd_of_each(stop_gradient(matrix)[None]), 0)


def _svd_by_qr(matrix: Array) -> tuple[Array, Array]:
    algorithm = jax.lax.linalg.SvdAlgorithm.QR
    return _one_at_a_time(lambda a: tuple(jax.lax.linalg.svd(a, algorithm=algorithm)[1:]), matrix)


@custom_vmap
def _svd_of_each(matrices: Array) -> tuple[Array, Array]:
    return jax.vmap(_svd_by_qr)(matrices) if len(matrices) < _MANY_SVDS else jacobi.svd(matrices)


@_svd_of_each.def_vmap
def _svd_of_more(size: int, mapped: list[bool], matrices: Array) -> tuple:
    found = _svd_of_each(matrices.reshape(-1, *matrices.shape[2:]))
    return tuple(part.reshape(size, -1, *part.shape[1:]) for part in found), (True, True)


def _solve_by(routine: Callable, transposed: Callable, matrix: Array, right: Array) -> Array:
    solvers = [lambda _, b, f=f: _one_at_a_time(f, matrix, b) for f in (routine, transposed)]
    return jax.lax.custom_linear_solve(lambda x: matrix @ x, right, *solvers)


@jax.jit
def solve(matrix: Array, right: Array) -> Array:
    return _solve_by(jnp.linalg.solve, lambda a, b: jnp.linalg.solve(a.T, b), matrix, right)


@jax.jit
def solve_triangular(matrix: Array, right: Array) -> Array:
    """The solution for a matrix that is 0 below its diagonal."""
    return _solve_by(partial(_substitute, 0), partial(_substitute, 1), matrix, right)


def _substitute(trans: int, matrix: Array, right: Array) -> Array:
    """From 1,024 entries OpenBLAS wakes its threads, which then spin on the cores that XLA needs."""
    solve = partial(jax.scipy.linalg.solve_triangular, matrix, trans=trans)
    if right.ndim == 1 or not 0 < right.size <= 4096 or in_haste() or not on_cpu():
        return solve(right)
    step = max(1023 // len(matrix), 1)
    return jnp.hstack([solve(right[:, start : start + step]) for start in range(0, right.shape[1], step)])


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    """The lower factor, from the lower triangle of a symmetric matrix."""
    return _one_at_a_time(partial(jax.lax.linalg.cholesky, symmetrize_input=False), matrix)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    lower, (change,) = cholesky(*primals), tangents
    inverse = inverse_factor(lower.T).T
    whitened = inverse @ (change + change.T) @ inverse.T / 2
    return lower, lower @ (whitened * (jnp.tri(len(lower)) - jnp.eye(len(lower)) / 2))


def log_det(matrix: Array) -> Array:
    """log|matrix|, for a positive definite one."""
    return 2 * jnp.sum(jnp.log(jnp.diag(cholesky(matrix))))


def inverse_factor(upper: Array) -> Array:
    return solve_triangular(upper, jnp.eye(len(upper)))


def whitener(matrix: Array) -> Array:
    """The upper triangular S with SSᵀ = matrix⁻¹."""
    return inverse_factor(cholesky(matrix).T)


def small_whitener(matrix: Array) -> Array:
    """`whitener`. On a CPU, a `vmap` over many small matrices fills the vector lanes with them."""
    if len(matrix) > _SMALL or in_haste() or not on_cpu():
        return whitener(matrix)
    return with_derivatives(_whitener_of_each(stop_gradient(matrix)[None])[0], whitener, matrix)


@custom_vmap
def _whitener_of_each(matrices: Array) -> Array:
    """Eliminating beside the identity leaves the inverse factor there. Only the entries in play are held."""
    count, size, _ = matrices.shape
    if count < _MANY_SMALL:
        return jax.lax.map(whitener, matrices)
    rest, columns = jnp.moveaxis(matrices, 0, -1), []
    for left in range(size, 0, -1):
        scale = jax.lax.rsqrt(rest[0, :1])
        row = jnp.concatenate([rest[0, 1:] * scale, scale])
        rest = jnp.pad(rest[1:, 1:], ((0, 0), (0, 1), (0, 0))) - row[: left - 1, None] * row[None]
        columns.append(jnp.pad(row[left - 1 :], ((0, left - 1), (0, 0))))
    return jnp.stack(columns).T


@_whitener_of_each.def_vmap
def _whitener_of_more(size: int, mapped: list[bool], matrices: Array) -> tuple[Array, bool]:
    return _whitener_of_each(matrices.reshape(-1, *matrices.shape[2:])).reshape(matrices.shape), True


@jax.custom_jvp
def qr(matrix: Array) -> tuple[Array, Array]:
    """The thin Q and R, for full column rank."""
    return _one_at_a_time(lambda a: tuple(jnp.linalg.qr(a)), matrix)


@qr.defjvp
def _qr_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    q, r = qr(*primals)
    moved = tangents[0] @ inverse_factor(r)
    within = q.T @ moved
    # Q turns by an antisymmetric matrix, which leaves R the upper triangular rest.
    stretch = jnp.triu(within) + jnp.tril(within, -1).T
    return (q, r), (moved - q @ stretch, stretch @ r)
