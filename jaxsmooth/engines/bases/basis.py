"""A finite basis, and the sums over the data that every penalised fit starts from."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsmooth import linalg
from jaxsmooth.seam import Curve, Design
from jaxsmooth.support.loops import chunk_length, fold_chunks, map_chunks
from jaxsmooth.trees import pytree

if TYPE_CHECKING:
    from scipy.interpolate import PPoly


class Variable(NamedTuple):
    """A column of x along which a basis is a spline."""

    column: int
    intervals: int
    degree: int


class Basis(ABC):
    """Functions b(x) with unknowns θ, as a pytree. B is the matrix of their values at the data.

    By default, work with a matrix of directions forms B a chunk at a time, so no n × K array is held.
    """

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def rows(self, x: Array, deriv: int) -> Array: ...

    def images(self, x: Array, directions: Array, deriv: int) -> Array:
        """The rows times a matrix."""
        return self.rows(x, deriv) @ directions

    def coefficients(self, theta: Array) -> Array:
        """θ in the coordinates that the user knows."""
        return theta

    @property
    def variables(self) -> list[Variable]:
        return []

    def bins(self, x: Array, splits: Array) -> Array:
        """For each of the `variables`, each row's bin when the intervals are cut into so many equal parts."""
        return jnp.zeros((0, len(x)), "int32")

    def root(self, design: Design) -> Array:
        """F with FᵀF = BᵀWB, and at least as many rows as columns."""

        def add(upper: Array, x: Array, weights: Array) -> Array:
            return linalg.qr_upper(jnp.vstack([jnp.sqrt(weights)[:, None] * self.rows(x, 0), upper]))

        return fold_chunks(add, jnp.zeros((self.size, self.size)), design.x, design.weights, self.size)

    def gram(self, design: Design, directions: Array) -> Array:
        """BᵀWB between the given directions."""
        return self._products(design.x[:, None], design.weights, directions)

    def own_gram(self, design: Design) -> Array:
        """BᵀWB."""
        return self.gram(design, jnp.eye(self.size))

    def cross_gram(self, x: Array, earlier: Array, weights: Array, directions: Array) -> Array:
        """Σ weights b(x) b(earlier)ᵀ between the directions, where `earlier` is each row's previous x."""
        return self._products(jnp.stack([x, earlier], axis=1), weights, directions)

    def _products(self, points: Array, weights: Array, directions: Array) -> Array:
        """Σ weights b(first) b(last)ᵀ between the directions, over the one or two points of each row."""

        def add(total: Array, points: Array, weights: Array) -> Array:
            rows = [self.images(x, directions, 0) for x in jnp.unstack(points, axis=1)]
            return total + rows[0].T @ (weights[:, None] * rows[-1])

        count = directions.shape[1]
        return fold_chunks(add, jnp.zeros((count, count)), points, weights, count)

    def project(self, x: Array, values: Array) -> Array:
        """Bᵀ values."""
        return values @ self.rows(x, 0)

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        return self.rows(x, deriv) @ theta

    def squares(self, x: Array, directions: Array, variances: Array, deriv: int) -> Array:
        """Σⱼ variancesⱼ (b(x)ᵀ directionsⱼ)²."""
        size = chunk_length(len(x), directions.shape[1])
        return map_chunks(lambda x: self.images(x, directions, deriv) ** 2 @ variances, x, size)

    def to_scipy(self, theta: Array) -> "PPoly":
        raise TypeError("Only a spline converts to SciPy. Use fit.coef or fit.predict(x_new).")


@pytree
class BasisCurve(Curve):
    basis: Basis
    theta: Array

    def __call__(self, x: Array, deriv: int) -> Array:
        return self.basis.evaluate(x, self.theta, deriv)

    @property
    def coef(self) -> Array:
        return self.basis.coefficients(self.theta)

    def to_scipy(self) -> "PPoly":
        return self.basis.to_scipy(self.theta)


def correlated_gram(basis: Basis, design: Design, directions: Array) -> Array:
    """BᵀWB between the given directions, for a tridiagonal W."""
    correlation = design.correlation
    assert correlation is not None
    diagonal, between = correlation.tridiagonal()
    cross = basis.cross_gram(design.x, design.x[correlation.previous], between, directions)
    return basis.gram(replace(design, weights=diagonal), directions) - cross - cross.T
