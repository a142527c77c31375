"""P(λ) = Σ λⱼPⱼ, in forms that stay accurate however far apart the λ lie."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import block_diag

from jaxsmooth import linalg
from jaxsmooth.engines.bases.varying import on_diagonal
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.trees import pytree


class Traces(NamedTuple):
    """For a matrix V and the penalties Pⱼ, each with its λ."""

    first: Array  # tr VPᵢ
    second: Array  # tr VPᵢVPⱼ
    third: Array  # tr VPᵢVPⱼVP


def log_det_of(whitener: Array) -> Array:
    """log|A|, for a triangular S with SSᵀ = A⁻¹."""
    return log_det_from(jnp.diag(whitener))


def log_det_from(pivots: Array) -> Array:
    """The same, from the diagonal of S."""
    return -2 * jnp.sum(jnp.log(jnp.abs(pivots)))


def root_whitener(*roots: Array) -> Array:
    """Triangular S with SSᵀ = (Σ FᵀF)⁻¹ over the roots F, which squares no condition number."""
    return linalg.inverse_factor(linalg.qr_upper(jnp.vstack(roots)))


def follow_whitener(whitener: Array, matrix: Array) -> Array:
    """A fixed S with SSᵀ = matrix⁻¹, moving with the matrix, whose own factor may be inaccurate."""
    change = whitener.T @ (matrix - stop_gradient(matrix)) @ whitener
    return whitener @ linalg.whitener(jnp.eye(len(matrix)) + change)


@pytree
class Penalties(ABC):
    """J penalties on K unknowns. All are 0 on the `free` unknowns, and their sum is definite on the rest.

    Their special form holds in fixed coordinates, so it cannot follow a change in the knots or in a
    user's matrix. The `changes` do: they are zero, but carry those derivatives. Each has shape (blocks,
    penalties in a block, k, k), and the blocks run down the diagonal to its end.
    """

    free: Array
    changes: tuple[Array, ...] = ()

    @abstractmethod
    def diagonals(self) -> Array:
        """Shape (J, K), and exactly 0 where a penalty leaves an unknown alone."""

    @abstractmethod
    def each(self, lam: Array, theta: Array) -> Array:
        """λⱼPⱼθ, shape (J, K), without the changes."""

    @abstractmethod
    def root(self, lam: Array) -> Array:
        """E with EᵀE = P(λ), without the changes."""

    @abstractmethod
    def traces(self, lam: Array, whitener: Array) -> Traces:
        """With V = SSᵀ, for the whitener S."""

    @abstractmethod
    def own_traces(self, lam: Array) -> Traces:
        """With V = P(λ)⁺."""

    @abstractmethod
    def _matrix(self, lam: Array) -> Array: ...

    @abstractmethod
    def _times(self, lam: Array, columns: Array) -> Array: ...

    @abstractmethod
    def _whitener(self, lam: Array) -> Array:
        """Triangular S with SSᵀ the inverse of P(λ) plus 1 on each free unknown."""

    def _change(self, lam: Array) -> Array:
        blocks, start = [], 0
        for change in self.changes:
            count, each = change.shape[:2]
            weighted = jnp.einsum("bj,bjkl->bkl", lam[start:][: count * each].reshape(count, each), change)
            blocks.append(on_diagonal(weighted))
            start += count * each
        matrix = block_diag(*blocks)
        return jnp.pad(matrix, (len(self.free) - len(matrix), 0))

    def matrix(self, lam: Array) -> Array:
        return self._matrix(lam) + self._change(lam) if self.changes else self._matrix(lam)

    def times(self, lam: Array, columns: Array) -> Array:
        """P(λ) @ columns."""

        def defined(self: Penalties, lam: Array, columns: Array) -> Array:
            return self._times(lam, columns) + self._change(lam) @ columns

        product = self._times(lam, columns)
        return with_derivatives(product, defined, self, lam, columns) if self.changes else product

    def log_det(self, lam: Array) -> Array:
        """log|P(λ)|₊."""

        def defined(self: Penalties, lam: Array, whitener: Array) -> Array:
            return log_det_of(follow_whitener(whitener, self.matrix(lam)))

        whitener = stop_gradient(self)._whitener(stop_gradient(lam))
        return with_derivatives(log_det_of(whitener), defined, self, lam, whitener)


@pytree
class Diagonal(Penalties):
    weights: Array  # (J, K): the diagonal of each penalty

    def diagonals(self) -> Array:
        return self.weights

    def each(self, lam: Array, theta: Array) -> Array:
        return self.weights * jnp.outer(lam, theta)

    def root(self, lam: Array) -> Array:
        return jnp.diag(jnp.sqrt(lam @ self.weights))

    def traces(self, lam: Array, whitener: Array) -> Traces:
        total = lam @ self.weights
        shares, scaled = self._shares(lam), jnp.sqrt(total)[:, None] * whitener
        inverse = scaled @ scaled.T
        second, third = (shares @ (inverse * other) @ shares.T for other in (inverse, inverse @ inverse))
        return Traces(shares @ jnp.diag(inverse), second, third)

    def own_traces(self, lam: Array) -> Traces:
        shares = self._shares(lam)
        return Traces(jnp.sum(shares, axis=1), shares @ shares.T, shares @ shares.T)

    def _shares(self, lam: Array) -> Array:
        return lam[:, None] * self.weights / (lam @ self.weights + self.free)[None]

    def _matrix(self, lam: Array) -> Array:
        return jnp.diag(lam @ self.weights)

    def _times(self, lam: Array, columns: Array) -> Array:
        return (lam @ self.weights)[:, None] * columns

    def _whitener(self, lam: Array) -> Array:
        return jnp.diag((lam @ self.weights + self.free) ** -0.5)


@pytree
class Roots(Penalties):
    """Any penalties. In a sum of matrices, rounding a large one swamps a small one; in roots, far less so."""

    roots: Array  # (J, K, K): Eⱼ with EⱼᵀEⱼ = Pⱼ, scaled so that their sum has entries of order 1

    def diagonals(self) -> Array:
        return jnp.sum(self.roots**2, axis=1)

    def each(self, lam: Array, theta: Array) -> Array:
        return jnp.einsum("jr,jrk->jk", lam[:, None] * (self.roots @ theta), self.roots)

    def root(self, lam: Array) -> Array:
        return (jnp.sqrt(lam)[:, None, None] * self.roots).reshape(-1, len(self.free))

    def traces(self, lam: Array, whitener: Array) -> Traces:
        scaled = self.root(lam).reshape(self.roots.shape) @ whitener[None]
        each: Any = jnp.einsum("jrk,jrl->jkl", scaled, scaled)
        second, third = (jnp.einsum("ikl,jkl->ij", each, other) for other in (each, each @ each.sum(0)[None]))
        return Traces(jnp.einsum("jkk->j", each), second, third)

    def own_traces(self, lam: Array) -> Traces:
        return self.traces(lam, self._whitener(lam))

    def _matrix(self, lam: Array) -> Array:
        return jnp.einsum("jrk,jrl->kl", lam[:, None, None] * self.roots, self.roots)

    def _times(self, lam: Array, columns: Array) -> Array:
        return jnp.einsum("jrk,jrc->kc", self.roots, lam[:, None, None] * (self.roots @ columns[None]))

    def _whitener(self, lam: Array) -> Array:
        return root_whitener(self.root(lam), jnp.diag(self.free * 1.0))
