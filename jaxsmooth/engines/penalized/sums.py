"""The sums over the data that every penalised fit starts from."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.engines.bases.basis import Basis
from jaxsmooth.seam import Design
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.numerics import EPS, without


class Gram(NamedTuple):
    """The sums that do not depend on y."""

    matrix: Array  # BᵀWB
    root: Array | None = None  # a fixed F with FᵀF = BᵀWB, for a basis whose columns may be nearly collinear
    columns: Array | None = None  # Bᵀ1, by which an additive model centres its terms once the rows are gone

    @property
    def diagonal(self) -> Array:
        return jnp.diag(self.matrix)

    def times(self, theta: Array) -> tuple[Array, Array]:
        """Gθ and θᵀGθ. Through the root they stay accurate for a large θ that the rows hardly see."""

        def plain(matrix: Array, theta: Array) -> tuple[Array, Array]:
            return matrix @ theta, theta @ matrix @ theta

        if self.root is None:
            return plain(self.matrix, theta)
        image = self.root @ theta
        return with_derivatives((image @ self.root, image @ image), plain, self.matrix, theta)

    def product(self, thetas: Array) -> Array:
        return self.matrix @ thetas

    def informed(self, informed: Array) -> "Gram":
        """With exact zeros for the other unknowns."""
        return self._replace(matrix=without(self.matrix, ~jnp.outer(informed, informed)))


def rooted_gram(basis: Basis, design: Design) -> Gram:
    root = linalg.qr_upper(stop_gradient(basis).root(stop_gradient(design)))
    return Gram(with_derivatives(root.T @ root, type(basis).own_gram, basis, design), root)


def gram_root(gram: Array) -> Array:
    """F with FᵀF = gram. Eigenvalues at the rounding level give rows of exact zeros."""
    scale = jnp.sqrt(jnp.diag(gram))
    inverse = jnp.where(scale > 0, 1 / scale, 0)
    values, vectors = linalg.eigh(gram * inverse[:, None] * inverse[None])
    return jnp.sqrt(jnp.where(values > 16 * EPS * values[-1], values, 0))[:, None] * vectors.T * scale[None]


class Residuals(NamedTuple):
    """Sums of the residuals r from a pilot fit. Sums of y itself would cancel on precise data."""

    pilot: Array  # its θ
    products: Array  # BᵀWr
    squares: Array  # rᵀWr

    def about(self, pilot: Array, gram: Gram) -> "Residuals":
        """The sums of the residuals from another pilot."""
        step = self.pilot - pilot
        pull, size = gram.times(step)
        return Residuals(pilot, self.products + pull, self.squares + 2 * step @ self.products + size)


def residual_sums(basis: Basis, design: Design, y: Array, pilot: Array | None) -> Residuals:
    residuals = y if pilot is None else y - basis.evaluate(design.x, pilot, 0)
    if design.storage.is_shared and design.correlation is None:  # then the curves need no pass to weigh them
        products = residuals @ (design.weights[:, None] * basis.rows(design.x, 0))
    else:
        products = basis.project(design.x, design.weigh(residuals))
    pilot = jnp.zeros_like(products) if pilot is None else pilot
    return Residuals(pilot, products, design.squares(residuals))
