"""Sums that join each row's basis functions to those of the row before it, for correlated errors."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.seam import Design
from jaxsmooth.trees import block_length, map_blocks


def linked_gram(basis: Any, design: Design, directions: Array) -> Array:
    """BᵀWB between the given directions, for a tridiagonal W."""
    diagonal, between = design.links.tridiagonal()
    cross = basis.cross_gram(design.x, design.x[design.links.previous], between, directions)
    return basis.gram(dataclasses.replace(design, weights=diagonal), directions) - cross - cross.T


def dense_cross_gram(basis: Any, x: Array, earlier: Array, weights: Array, directions: Array) -> Array:
    size = min(len(x), max(1024, block_length(len(directions))))

    def chunks(array: Array, mode: str) -> Array:
        padding = [(0, -len(x) % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode).reshape(-1, size, *array.shape[1:])

    @jax.checkpoint
    def add(total: Array, chunk: tuple) -> tuple[Array, None]:
        one, other = (basis.rows(points, 0) @ directions for points in chunk[:2])
        return total + one.T @ (chunk[2][:, None] * other), None

    items = chunks(x, "edge"), chunks(earlier, "edge"), chunks(weights, "constant")
    return jax.lax.scan(add, jnp.zeros((directions.shape[1],) * 2), items)[0]


def hat_diagonal(basis: Any, design: Design, directions: Array, variances: Array) -> Array:
    """The diagonal of L, where (BᵀWB + P)⁻¹ has these variances along these directions."""
    own = basis.squares(design.x, directions, variances, 0)
    if design.links is None:
        return design.weights * own

    def covariance(pair: Array) -> Array:
        return jnp.prod(basis.rows(pair, 0) @ directions, axis=0) @ variances

    pairs = jnp.stack([design.x, design.x[design.links.previous]], axis=1)
    return design.links.leverage(own, map_blocks(covariance, pairs, block_length(8 * len(directions))))
