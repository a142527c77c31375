"""An additive model whose random effects on one factor are eliminated level by level.

With K other unknowns and q effects in each level, BᵀWB + P is an arrow: a K × K corner, a border, and a
q × q block for each level. Its inverse is UUᵀ + TTᵀ, where U has K columns and T is block-diagonal. The
whitener here is U beside T folded to q columns. So time and memory are linear in the levels.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth import linalg
from jaxsmooth.engines.bases.basis import correlated_gram
from jaxsmooth.engines.bases.grouped import Grouped
from jaxsmooth.engines.penalized.additive import AdditiveModel, AdditiveProblem
from jaxsmooth.engines.penalized.model import square_root
from jaxsmooth.engines.penalized.penalties import Diagonal, Traces
from jaxsmooth.seam import Design, ScanPlan
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.loops import block_length
from jaxsmooth.support.numerics import without
from jaxsmooth.trees import pytree, static


class Arrow(NamedTuple):
    """BᵀWB, in place of a `Gram`. Its arrays may be NumPy's."""

    matrix: Array  # the corner
    border: Array  # (q, levels, K + q): the rows of the effects, without the zeros of other levels
    root: None = None
    columns: None = None

    @property
    def diagonal(self) -> Array:
        blocks = self.border[..., len(self.matrix) :]
        return jnp.append(jnp.diag(self.matrix), jnp.diagonal(blocks, 0, 0, 2).T)

    def product(self, thetas: Any) -> Any:
        """BᵀWB @ a matrix."""
        size, xp = len(self.matrix), thetas.__array_namespace__()
        cross, effects = self.border[..., :size].reshape(-1, size), thetas[size:]
        within = _times(self.border[..., size:], effects.reshape(*self.border.shape[:2], -1))
        rest = cross @ thetas[:size] + within.reshape(effects.shape)
        return xp.concatenate([self.matrix @ thetas[:size] + cross.T @ effects, rest])

    def times(self, theta: Array) -> tuple[Array, Array]:
        product = self.product(theta[:, None])[:, 0]
        return product, theta @ product

    def informed(self, informed: Array) -> "Arrow":
        """With exact zeros for the other unknowns of the corner."""
        idle = jnp.pad(~informed, (0, len(self.border)))
        return Arrow(
            without(self.matrix, ~jnp.outer(informed, informed)), without(self.border, idle[None, None])
        )


# Each level's matrix is held as (rows, levels, columns). So few rows need no LAPACK, and fuse.


def _times(left: Any, right: Any) -> Any:
    return sum(left[..., j, None] * right[None, j] for j in range(len(right)))


def _transposed(matrices: Array) -> Array:
    return jnp.swapaxes(matrices, 0, 2)


def _whiteners(matrices: Array) -> Array:
    """Each level's upper triangular T with TTᵀ its inverse, by Gram and Schmidt."""
    columns: list[Array] = []
    for j in range(len(matrices)):
        column, size = jnp.zeros(matrices.shape[:2]).at[j].set(1), matrices[j, :, j]
        for earlier in columns:
            overlap = jnp.sum(earlier * matrices[..., j], axis=0)
            column, size = column - earlier * overlap[None], size - overlap**2
        columns.append(column * jax.lax.rsqrt(size)[None])
    return jnp.stack(columns, axis=2)


@pytree
class Bordered(Diagonal):
    """The last penalties are identities on the effects. Only the others have `changes`, and a `matrix`."""

    effects_shape: tuple[int, int] = static()

    @property
    def corner(self) -> Diagonal:
        count, levels = self.effects_shape
        size = len(self.free) - count * levels
        return Diagonal(free=self.free[:size], weights=self.weights[:-count, :size], changes=self.changes)

    def matrix(self, lam: Array) -> Array:
        return self.corner.matrix(lam[: -self.effects_shape[0]])

    def times(self, lam: Array, columns: Array) -> Array:
        if not self.changes:
            return self._times(lam, columns)
        size = len(self.corner.free)
        corner = self.corner.times(lam[: -self.effects_shape[0]], columns[:size])
        return self._times(lam, columns).at[:size].set(corner)

    def log_det(self, lam: Array) -> Array:
        count, levels = self.effects_shape
        return self.corner.log_det(lam[:-count]) + levels * jnp.sum(jnp.log(lam[-count:]))


@pytree
class MixedModel(AdditiveModel):
    basis: Grouped

    def gram(self, design: Design) -> Any:
        return Arrow(self.basis.dense.own_gram(design), self.basis.border(design.x[:, None], design.weights))

    def gram_from(self, design: Design, own: list[Array]) -> Any:
        dense: Any = self.basis.dense
        corner = dense.gram_from(design, own) if own else dense.own_gram(design)
        return Arrow(corner, self.basis.border(design.x[:, None], design.weights))

    @property
    def problem_type(self) -> type[AdditiveProblem]:
        return MixedProblem


@pytree
class MixedProblem(AdditiveProblem):
    model: MixedModel
    sums: Arrow  # type: ignore[assignment]

    def _by_level(self, array: Array) -> Array:
        """The rows of the effects, as (q, levels, …)."""
        return array[len(self.gram) :].reshape(*self.model.basis.effects_shape, *array.shape[1:])

    def _unfold(self, whitener: Array) -> tuple[Array, Array]:
        """U and T."""
        return whitener[:, : len(self.gram)], self._by_level(whitener[:, len(self.gram) :])

    def _fold(self, shared: Array, local: Array) -> Array:
        return jnp.hstack([shared, jnp.pad(local.reshape(-1, len(local)), ((len(self.gram), 0), (0, 0)))])

    def _eliminate(self, penalty: Array, diagonal: Array) -> Array:
        """The whitener, with this matrix added to the corner and the rest of this diagonal to the blocks."""
        size, border = len(self.gram), self.sums.border
        local = _whiteners(
            border[..., size:] + self._by_level(diagonal)[..., None] * np.eye(len(border))[:, None]
        )
        half = _times(_transposed(local), border[..., :size])
        corner = linalg.whitener(self.gram + penalty - half.reshape(-1, size).T @ half.reshape(-1, size))
        return self._fold(jnp.vstack([corner, -_times(local, half).reshape(-1, size) @ corner]), local)

    def _factor(self, lam: Array) -> Array:
        return self._eliminate(self.penalties.matrix(lam), lam @ self.penalties.diagonals())

    def _rough_whitener(self) -> Array:
        return self._eliminate(jnp.diag(self._ridge()[: len(self.gram)]), self._ridge())

    def whitener(self, lam: Array, factor: Any = None) -> Array:
        return self._factor(lam)

    def _pivots(self, whitener: Array) -> Array:
        shared, local = self._unfold(whitener)
        return jnp.append(jnp.diag(shared), jnp.diagonal(local, 0, 0, 2).T)

    def _divide(self, whitener: Array, rows: Array) -> Array:
        (shared, local), columns = self._unfold(whitener), jnp.atleast_2d(rows).T
        within = _times(local, _times(_transposed(local), self._by_level(columns)))
        within = jnp.pad(within.reshape(-1, columns.shape[1]), ((len(self.gram), 0), (0, 0)))
        return rows @ shared @ shared.T + within.T.reshape(rows.shape)

    def _traces(self, lam: Array, whitener: Array) -> Traces:
        """√P V √P is YYᵀ + Δ, with Δ in blocks. Each trace is that of YYᵀ, and a sum over the levels."""
        diagonals = lam[:, None] * self.penalties.diagonals()
        size = len(self.gram)
        count = len(self.sums.border)
        total = jnp.sum(diagonals, axis=0)
        shared, local = self._unfold(jnp.sqrt(total)[:, None] * whitener)
        shares = diagonals[:-count, :size] / (total + self.model.free)[None, :size]
        corner, effects, delta = shared[:size], self._by_level(shared), _times(local, _transposed(local))

        def in_blocks(left: Array, right: Array) -> Array:
            return jnp.sum(left[:, :, None] * jnp.swapaxes(right, 0, 1)[None], axis=3)

        def of_effects(blocks: Array) -> Array:
            return jnp.pad(jnp.sum(blocks, axis=1), (len(shares), 0))

        own = jnp.concatenate([corner.T[None] @ (shares[..., None] * corner[None]), effects.mT @ effects])
        every, moved = jnp.sum(own, axis=0), _times(delta, effects)
        near, square, mixed = in_blocks(effects, effects), _times(delta, delta), in_blocks(moved, effects)
        second = jnp.einsum("ikl,jkl->ij", own, own) + of_effects(delta * (2 * near + delta))
        crossed = jnp.pad(jnp.einsum("ikl,jkl->ij", effects.mT @ moved, own), ((len(shares), 0), (0, 0)))
        twice = in_blocks(effects @ every[None], effects) + mixed + _transposed(mixed) + square
        third = jnp.einsum("ikl,jkl->ij", own, own @ every[None]) + crossed + crossed.T
        third += of_effects(delta * twice + near * square)
        return Traces(jnp.einsum("jkk->j", own) + jnp.diag(of_effects(delta)), second, third)

    def draw_along(self, root: Array, key: Array) -> Array:
        (shared, local), normals = self._unfold(root), jax.random.normal(key, (len(root),))
        within = _times(local, self._by_level(normals[:, None])).ravel()
        return (shared @ normals[: len(self.gram)]).at[len(self.gram) :].add(within)

    def covariance_of(self, coefficients: Callable[[Array], Array], value: Array) -> Array:
        root = jax.vmap(coefficients, 1, 1)(self.exact_whitener(value))
        count, levels = self.model.basis.effects_shape
        shared, local = root[:, :-count], root[:, -count:]
        level = coefficients(jnp.pad(np.tile(np.arange(levels, dtype=float), count), (len(self.gram), 0)))
        return shared @ shared.T + jnp.where(level[:, None] == level[None], local @ local.T, 0)

    def sampling_root(self, value: Array, factors: Array | None) -> Array:
        """It leaves out how changing noise, and doubt about a variance, couple U with T."""
        whitener, basis = without(self.exact_whitener(value), self._idle()[:, None]), self.model.basis
        (shared, local), lam, count = self._unfold(whitener), self._bias_lams(value), len(self.sums.border)
        filling = jnp.eye(len(self.gram)) - shared.T @ self.penalties.times(lam, shared)
        extra = jnp.broadcast_to(-jnp.diag(lam[-count:])[:, None], local.shape)
        if factors is not None:
            x, weights = self.design.x, self.design.weights * (factors - 1)
            filling += basis.gram(replace(self.design, weights=weights), shared)
            z = basis.multipliers(x)
            products = weights[:, None, None] * z[:, :, None] * z[:, None]
            extra += jnp.swapaxes(jax.ops.segment_sum(products, basis.level_of(x), local.shape[1]), 0, 1)
        within = (1 + 1e-9) * np.eye(count)[:, None] + _times(_transposed(local), _times(extra, local))
        return self._fold(shared @ square_root(filling), _times(local, _times(within, _whiteners(within))))

    def rows_of(self, value: Array, functionals: Array) -> Array:
        whitener = without(self.exact_whitener(value), self._idle()[:, None])
        return self._rows_from(self._divide(whitener, functionals))

    def correlated(self, design: Design) -> Self:
        basis, correlation = self.model.basis, design.correlation
        assert correlation is not None
        (diagonal, between), earlier = correlation.tridiagonal(), design.x[correlation.previous]
        pairs = [design.x, design.x], [design.x, earlier], [earlier, design.x]
        points = jnp.concatenate([jnp.stack(pair, axis=1) for pair in pairs])
        border = basis.border(points, jnp.concatenate([diagonal, -between, -between]))
        sums = Arrow(correlated_gram(basis.dense, design, jnp.eye(len(self.gram))), border)
        across = flag(jnp.any(basis.level_of(design.x) != basis.level_of(earlier)), Status.ACROSS_LEVELS)
        return replace(self, design=design, sums=self._informed(sums), status=worst(self.status, across))

    @property
    def scan_plan(self) -> ScanPlan:
        plan, entries = super().scan_plan, int(np.prod(self.sums.border.shape[-3:]))
        most = block_length(2 * entries)
        cost = plan.row_cost + entries / self.design.weights.shape[-1]
        blocks: Any = {name: min(getattr(plan, name), most) for name in ("block", "totals_block")}
        return plan._replace(row_cost=cost, **blocks)
