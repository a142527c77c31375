"""Bases made from a term's basis: times a number, once for each level of a factor, or a part of it."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxsmooth.basis import row_products
from jaxsmooth.engines.bases.basis import Basis, Variable
from jaxsmooth.engines.bases.factors import as_codes
from jaxsmooth.engines.bases.pieces import DENSE_ROWS
from jaxsmooth.seam import Design
from jaxsmooth.trees import pytree, static


@pytree
class Varying(Basis):
    """The constant, then copies of the `inner` functions, each times a function of the last column of x."""

    inner: Basis
    shape: tuple[int, int] = static()  # the copies, and the functions in each

    @property
    def size(self) -> int:
        return 1 + self.shape[0] * self.shape[1]

    def multipliers(self, by: Array) -> Array:
        """Shape (n, copies). No two are other than 0 in one row."""
        return by[:, None]

    @property
    def functions(self) -> Array:
        """Those of a copy, as combinations of the inner ones."""
        return jnp.eye(self.inner.size)

    def _inner_x(self, x: Array) -> Array:
        return x[:, 0] if x.shape[1] == 2 else x[:, :-1]

    def _thetas(self, theta: Array) -> Array:
        return theta[1:].reshape(self.shape) @ self.functions.T

    @property
    def variables(self) -> list[Variable]:
        return self.inner.variables

    def bins(self, x: Array, splits: Array) -> Array:
        return self.inner.bins(self._inner_x(x), splits)

    def rows(self, x: Array, deriv: Any) -> Array:
        own = self.inner.images(self._inner_x(x), self.functions, deriv)
        constant = jnp.full((len(x), 1), 0.0 if np.any(deriv) else 1.0)
        return jnp.hstack([constant, row_products(self.multipliers(x[:, -1]), own)])

    def _is_short(self, x: Array) -> bool:
        """Whether to form the rows, which takes the least code."""
        return len(x) <= DENSE_ROWS and self.size <= 256

    def evaluate(self, x: Array, theta: Array, deriv: Any) -> Array:
        if self._is_short(x):
            return super().evaluate(x, theta, deriv)

        def add(total: Array, copy: tuple[Array, Array]) -> tuple[Array, None]:
            return total + copy[0] * self.inner.evaluate(self._inner_x(x), copy[1], deriv), None

        start = jnp.full(len(x), 0.0 if np.any(deriv) else theta[0])
        return jax.lax.scan(add, start, (self.multipliers(x[:, -1]).T, self._thetas(theta)))[0]

    def project(self, x: Array, values: Array) -> Array:
        if self._is_short(x):
            return super().project(x, values)
        sums = jax.lax.map(
            lambda by: self.inner.project(self._inner_x(x), by * values), self.multipliers(x[:, -1]).T
        )
        return jnp.append(jnp.sum(values), sums @ self.functions)

    def own_gram(self, design: Design) -> Array:
        if self._is_short(design.x):
            return super().own_gram(design)

        def of_copy(by: Array) -> Array:
            rows = replace(design, x=self._inner_x(design.x), weights=design.weights * by**2)
            return self.functions.T @ self.inner.own_gram(rows) @ self.functions

        grams = jax.lax.map(of_copy, self.multipliers(design.x[:, -1]).T)
        sums = self.project(design.x, design.weights)
        return block_diag(0.0, on_diagonal(grams)).at[0].set(sums).at[:, 0].set(sums)

    def coefficients(self, theta: Array) -> Array:
        return jax.vmap(self.inner.coefficients)(self._thetas(theta)).ravel()


@pytree
class ByLevel(Varying):
    """A copy for each level, of the functions less their means."""

    means: Array

    def multipliers(self, by: Array) -> Array:
        return jax.nn.one_hot(as_codes(by), self.shape[0])

    @property
    def functions(self) -> Array:
        return centring(self.means)[:, 1:]

    @property
    def variables(self) -> list[Variable]:
        """The levels lie end to end, so that their misfits cannot cancel."""
        return [own._replace(intervals=own.intervals * self.shape[0]) for own in self.inner.variables]

    def bins(self, x: Array, splits: Array) -> Array:
        intervals = np.array([own.intervals for own in self.inner.variables])
        counts = intervals * splits[: len(intervals)]
        level = jnp.clip(as_codes(x[:, -1]), 0, self.shape[0] - 1)
        return super().bins(x, splits) + jnp.outer(counts, level).astype("int32")


def centring(means: Array) -> Array:
    """The combinations that take its mean from each function but the constant."""
    return jnp.eye(len(means)).at[0, 1:].set(-means[1:])


def on_diagonal(blocks: Array) -> Array:
    """One block-diagonal matrix, from blocks along the leading axis."""
    count, rows, columns = blocks.shape
    return jnp.einsum("ab,ajk->ajbk", jnp.eye(count), blocks).reshape(count * rows, count * columns)


@pytree
class Subset(Basis):
    whole: Basis
    kept: tuple[int, ...] = static()

    @property
    def size(self) -> int:
        return len(self.kept)

    def _spread(self, theta: Array) -> Array:
        return jnp.zeros(self.whole.size).at[np.array(self.kept)].set(theta)

    @property
    def variables(self) -> list[Variable]:
        return self.whole.variables

    def bins(self, x: Array, splits: Array) -> Array:
        return self.whole.bins(x, splits)

    def rows(self, x: Array, deriv: int) -> Array:
        return self.whole.rows(x, deriv)[:, np.array(self.kept)]

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        return self.whole.evaluate(x, self._spread(theta), deriv)

    def project(self, x: Array, values: Array) -> Array:
        return self.whole.project(x, values)[np.array(self.kept)]

    def own_gram(self, design: Design) -> Array:
        return self.whole.own_gram(design)[np.ix_(self.kept, self.kept)]

    def coefficients(self, theta: Array) -> Array:
        return self.whole.coefficients(self._spread(theta))
