"""The bases of factors and of plain columns. As in any term, the first function is the constant 1."""

import math
from abc import abstractmethod

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.bases.basis import Basis
from jaxsmooth.engines.bases.pieces import sum_by
from jaxsmooth.seam import Design
from jaxsmooth.trees import pytree, static


def as_codes(x: Array) -> Array:
    return stop_gradient(x).astype("int32")


@pytree
class Columns(Basis):
    """The columns of x, less a centre. Left uncentred, a far x would be nearly collinear with 1."""

    centre: Array

    @property
    def size(self) -> int:
        return 1 + self.centre.shape[-1]

    def rows(self, x: Array, deriv: int) -> Array:
        return jnp.hstack([jnp.ones((len(x), 1)), x[:, : self.size - 1] - self.centre[None]])

    def coefficients(self, theta: Array) -> Array:
        return theta[1:]


class Indicators(Basis):
    """At any x, one function beside the constant is not 0. So a pass over the rows is a gather."""

    @abstractmethod
    def locate(self, x: Array) -> tuple[Array, Array]:
        """That function's index, and its value."""

    def rows(self, x: Array, deriv: int) -> Array:
        index, value = self.locate(x)
        return (jax.nn.one_hot(index, self.size) * value[:, None]).at[:, 0].set(1)

    def images(self, x: Array, directions: Array, deriv: int) -> Array:
        index, value = self.locate(x)
        return directions[:1] + value[:, None] * directions[index]

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        index, value = self.locate(x)
        return theta[0] + value * theta[index]

    def project(self, x: Array, values: Array) -> Array:
        index, value = self.locate(x)
        return sum_by(index, value * values, self.size).at[0].set(jnp.sum(values))

    def own_gram(self, design: Design) -> Array:
        sums = self.project(design.x, design.weights)
        squares = self.project(design.x, design.weights * self.locate(design.x)[1])
        return jnp.diag(squares).at[0].set(sums).at[:, 0].set(sums)


@pytree
class Contrasts(Indicators):
    """Each level but the first, or for several factors each combination of such levels."""

    levels: tuple[int, ...] = static()

    @property
    def size(self) -> int:
        return 1 + math.prod(count - 1 for count in self.levels)

    def locate(self, x: Array) -> tuple[Array, Array]:
        codes = as_codes(x).reshape(len(x), -1).T - 1
        index = jnp.ravel_multi_index(tuple(codes), [count - 1 for count in self.levels], mode="clip")
        return 1 + index, jnp.where(jnp.all(codes >= 0, axis=0), 1.0, 0.0)

    def coefficients(self, theta: Array) -> Array:
        return theta[1:]


@pytree
class Effects(Indicators):
    """Each level, times any second column. A last, spare level has no rows, and stands for a new one."""

    levels: int = static()

    @property
    def size(self) -> int:
        return self.levels + 2

    def level_of(self, codes: Array) -> Array:
        return as_codes(jnp.where((codes >= 0) & (codes < self.levels), codes, self.levels))

    def locate(self, x: Array) -> tuple[Array, Array]:
        if x.ndim == 1:
            return 1 + self.level_of(x), jnp.ones(len(x))
        return 1 + self.level_of(x[:, 0]), x[:, 1]

    def coefficients(self, theta: Array) -> Array:
        return theta[1:-1]
