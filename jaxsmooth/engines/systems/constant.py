"""The one equation of a constant curve, which is what a test compares a fit with."""

import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.systems.system import Factor, System


class ConstantSystem(System):
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def zeros(self) -> Array:
        return jnp.zeros(1)

    def evaluate(self, unknowns: Array) -> Array:
        return jnp.broadcast_to(unknowns, (self.rows,))

    def project(self, column: Array) -> Array:
        return jnp.sum(column, keepdims=True)

    def sums(self, weights: Array) -> Array:
        return jnp.sum(weights)

    def factor(self, value: Array, sums: Array) -> Factor:
        return _Factor(jnp.where(sums > 0, sums, jnp.nan), self.rows)

    def pull(self, value: Array, unknowns: Array) -> Array:
        return jnp.zeros(1)

    def pulls(self, value: Array, unknowns: Array) -> Array:
        return jnp.zeros((0, 1))


class _Factor(Factor):
    """It has no determinant, so the family's parameters maximise the plain likelihood."""

    def __init__(self, total: Array, rows: int) -> None:
        self.total, self.rows = total, rows

    def divide(self, forces: Array) -> Array:
        return forces / self.total

    def step(self, unknowns: Array, force: Array) -> Array:
        return force / self.total

    def variances(self, rows: System) -> Array:
        return jnp.zeros(self.rows)

    def df(self) -> Array:
        return jnp.ones(())

    def log_det(self) -> Array:
        return jnp.zeros(())

    free_log_det = log_det

    def log_det_series(self) -> tuple[Array, Array, Array]:
        return jnp.zeros(()), jnp.zeros(0), jnp.zeros((0, 0))
