"""Any basis with several penalties: sums over the data once, then one factorisation for each λ.

The factor's value comes from fixed arrays, and its derivatives from those that carry them. A search
needs two derivatives in every λ at once, which traces give for little more than the factor itself.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.derivatives import with_derivatives
from jaxsmooth.engines.penalized.bases import (
    Basis,
    BasisCurve,
    Residuals,
    gram_root,
    hat_diagonal,
    linked_gram,
    residual_sums,
    weighted_rows,
)
from jaxsmooth.engines.penalized.misfit import misfits
from jaxsmooth.engines.penalized.penalties import Penalties, follow_whitener, log_det_of
from jaxsmooth.loops import block_length, when
from jaxsmooth.numerics import EPS, without
from jaxsmooth.seam import Design, Problem, Totals
from jaxsmooth.seam.problem import DF_MARGIN
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree, static

# A column counts as collinear when the others leave less than this share of its sum of squares.
COLLINEAR = 1e-12
_RIDGE = 1e-10
_MAX_INFLATION = 1e7  # a variance inflation factor, which multiplies the rounding error


class Expansion(NamedTuple):
    """Totals as quadratics in λ/anchor − 1."""

    anchor: Array
    values: Totals
    slopes: Totals
    bends: Totals


@pytree
class JointProblem(Problem):
    basis: Basis
    gram: Array  # BᵀWB, exactly 0 along unknowns about which the data say nothing
    root: Array | None  # a fixed F with FᵀF = BᵀWB, for a basis whose columns may be nearly collinear
    penalties: Penalties
    given: Array  # (J,): the λ that are not tuned, and anything in place of the others
    tuned: tuple[int, ...] = static()  # the penalty that each entry of the value belongs to
    span: Any = None  # (2, J): log λ, rough then smooth
    free_log_det: Any = None  # log|XᵀWX|
    expansion: Expansion | None = None
    has_all_rows: bool = static(default=True)  # a stream holds a sample of them, and a device its share

    @classmethod
    def build(cls, lams: Sequence[Any], status: Array, order: Sequence[int] = (), **fields: Any) -> Self:
        """The problem from its sums. `lams` has None for a tuned λ, and `order` lists each one's penalty."""
        order = list(order or range(len(lams)))
        given = jnp.array([1.0 if lams[i] is None else lams[i] for i in np.argsort(order)])
        tuned = tuple(j for j, lam in zip(order, lams, strict=True) if lam is None)
        return cls(given=given, tuned=tuned, status=status, **fields).assessed()

    def assessed(self) -> Self:
        """The problem with what follows from its `gram`."""
        fixed = self.frozen()
        free = fixed._free_whitener()
        free_log_det = with_derivatives(
            log_det_of(free), lambda p, s: log_det_of(follow_whitener(s, p._free_gram())), self, free
        )
        status = jnp.maximum(
            jnp.maximum(self.status, flag(~jnp.all(self.given >= 0), Status.BAD_VALUE)),
            flag(~fixed._is_regular(free, fixed._free_gram()), Status.UNDETERMINED),
        )
        return dataclasses.replace(self, status=status, span=fixed._find_span(), free_log_det=free_log_det)

    @property
    def free(self) -> Array:
        """Which unknowns no penalty holds."""
        return self.penalties.free

    def _free_gram(self) -> Array:
        free = self.free
        return jnp.where(free[:, None] & free[None], self.gram, jnp.eye(len(free)))

    def _free_whitener(self) -> Array:
        if self.root is None:
            return linalg.whitener(self._free_gram())
        free = self.free
        return linalg.inverse_factor(
            linalg.qr_upper(jnp.vstack([self.root * free[None], jnp.diag(~free * 1.0)]))
        )

    def _is_regular(self, whitener: Array, matrix: Array) -> Array:
        least = COLLINEAR if self.root is None else COLLINEAR**2 * 100
        return jnp.all(jnp.diag(whitener) ** 2 * jnp.diag(matrix) < 1 / least)

    def collinearities(self) -> tuple[np.ndarray, np.ndarray]:
        """Combinations of free unknowns that vanish at the data, in units of their columns' sizes, and
        those sizes. It runs on the host, to word an error."""
        gram = np.asarray(self._free_gram())
        scale = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
        values, vectors = np.linalg.eigh(gram / np.outer(scale, scale))
        return vectors[:, values < 10 * COLLINEAR], scale

    def _find_span(self) -> Array:
        """df is linear in a small λ and in the inverse of a large one, with slopes near these sums."""
        strength, weights = jnp.diag(self.gram)[None], self.penalties.diagonals()
        acts = (weights > 0) & (strength > 0)
        ratios = jnp.where(acts, strength / weights, 1)
        total, inverse = (jnp.where(acts.any(1), jnp.sum(r, 1, where=acts), 1) for r in (ratios, 1 / ratios))
        if self.root is not None:  # collinear columns hide their weakest combinations from the diagonal
            light = DF_MARGIN**2 / inverse
            whitener = self._factor(light) * (strength > 0).T
            inverse = jnp.maximum(inverse, self.penalties.traces(light, whitener).first / light)
        return jnp.log(jnp.stack([DF_MARGIN / inverse, total / DF_MARGIN]))

    def _ridge(self) -> Array:
        """Just enough to keep collinear unknowns from growing huge, and idle ones at 0."""
        sizes = jnp.diag(self.gram)
        return jnp.where(sizes > 0, _RIDGE * sizes, 1)

    def _rough_whitener(self) -> Array:
        """That of least squares, with no penalty."""
        return linalg.whitener(self.gram + jnp.diag(self._ridge()))

    def respond(self, y: Array) -> Residuals:
        fixed, fixed_y = self.frozen(), stop_gradient(y)

        def refine(sums: Residuals, whitener: Array) -> tuple[Residuals, None]:
            effects = jnp.nan_to_num(sums.products @ whitener)
            precise = effects @ effects > (1 - 1e-4) * sums.squares
            return when(precise, lambda r: fixed._sums(fixed_y, r.pilot + whitener @ effects), sums), None

        # The free unknowns go first, so that a high baseline never leaks into weakly determined ones.
        free, rough = fixed._free_whitener() * fixed.free[None], fixed._rough_whitener()
        response, _ = jax.lax.scan(refine, fixed._sums(fixed_y, None), jnp.stack([free, rough]))
        return with_derivatives(response, JointProblem._sums, self, y, response.pilot)

    def _sums(self, y: Array, pilot: Array | None) -> Residuals:
        sums = residual_sums(self.basis, self.design, y, pilot)
        return sums._replace(products=without(sums.products, jnp.diag(self.gram) == 0))

    def _all(self, value: Array) -> Array:
        return self.given.at[np.array(self.tuned, int)].set(value)

    def lams(self, value: Array) -> Array:
        """Every λ, kept from 0 and ∞ by less than rounding can show."""
        rough, smooth = jnp.exp(self.span)
        return jnp.minimum(self._all(value) + rough * EPS, smooth * 1e9)

    def _factor(self, lam: Array) -> Array:
        if self.root is None:
            return linalg.whitener(self.gram + self.penalties.matrix(lam))
        return linalg.inverse_factor(linalg.qr_upper(jnp.vstack([self.penalties.root(lam), self.root])))

    def _corrected_factor(self, lam: Array) -> Array:
        """CholeskyQR2: where the normal equations lose digits, a second pass over the rows restores them."""
        whitener, design, sizes = self._factor(lam), self.design, jnp.diag(self.gram)
        if self.root is not None or not self.has_all_rows or design.links is not None:
            return whitener

        def correct(whitener: Array) -> Array:
            gram = self.basis.gram(design, without(whitener, (sizes == 0)[:, None]))
            return whitener @ linalg.whitener(gram + whitener.T @ self.penalties.times(lam, whitener))

        inflation = jnp.sum(whitener**2, axis=1) * (sizes + lam @ self.penalties.diagonals())
        return when(jnp.max(inflation) > _MAX_INFLATION, correct, whitener)

    def whitener(self, lam: Array, factor: Callable[[Any, Array], Array] = _factor) -> Array:
        """Triangular S with SSᵀ = (BᵀWB + P(λ))⁻¹."""

        def defined(whitener: Array, gram: Array, penalties: Penalties, lam: Array) -> Array:
            return follow_whitener(whitener, gram + penalties.matrix(lam))

        whitener = factor(self.frozen(), stop_gradient(lam))
        return with_derivatives(whitener, defined, whitener, self.gram, self.penalties, lam)

    def exact_whitener(self, value: Array) -> Array:
        """For df and variances, which depend on the weakest directions. It is too slow for a search."""
        return self.whitener(self.lams(value), JointProblem._corrected_factor)

    def _times_gram(self, theta: Array) -> Array:
        if self.root is None:
            return self.gram @ theta
        return with_derivatives((self.root @ theta) @ self.root, jnp.matmul, self.gram, theta)

    def _solve(self, whitener: Array) -> tuple[Array, Array]:
        """θ, and its distance from the pilot. The pilot's free part may be huge, so it stays out of both."""
        pilot, products, _ = self.response
        held = jnp.where(self.free, 0, pilot)
        rest = whitener @ ((products + self._times_gram(held)) @ whitener)
        return (pilot - held) + rest, rest - held

    def theta(self, value: Array) -> Array:
        return self._solve(self.whitener(self.lams(value)))[0]

    def _shrinkage(self, lam: Array, whitener: Array) -> Array:
        """The diagonal of (BᵀWB + P)⁻¹P."""
        return jnp.sum(whitener * self.penalties.times(lam, whitener), axis=1)

    def unknown_dfs(self, value: Array) -> Array:
        """Each unknown's share of df."""
        return 1 - self._shrinkage(self.lams(value), self.exact_whitener(value))

    def curve_df(self, value: Array) -> Array:
        return jnp.sum(self.unknown_dfs(value))

    def _totals(self, lam: Array, whitener: Array) -> Totals:
        _, products, squares = self.response
        theta, step = self._solve(whitener)
        rss = jnp.maximum(squares - 2 * step @ products + step @ self._times_gram(step), 0)
        return Totals(
            rss=rss,
            df=jnp.sum(1 - self._shrinkage(lam, whitener)),
            penalized_rss=rss + theta @ self.penalties.times(lam, theta[:, None])[:, 0],
            log_det=log_det_of(whitener) - self.penalties.log_det(lam) - self.free_log_det,
        )

    def totals(self, value: Array) -> Totals:
        lam = self.lams(value)
        if self.expansion is not None:
            anchor, *series = self.expansion
            u = lam / anchor - 1
            return jax.tree.map(lambda value, slope, bend: value + (slope + bend @ u / 2) @ u, *series)
        totals: Any = self._totals(lam, self.whitener(lam))
        held = (self._all(value) > 0) * 1.0 @ self.penalties.diagonals() > 0
        return totals._replace(log_det=jnp.where(jnp.all(held | self.free), totals.log_det, jnp.inf))

    def near(self, value: Array) -> Self:
        lam = self.lams(value)
        whitener = self._factor(lam)
        traces, own = self.penalties.traces(lam, whitener), self.penalties.own_traces(lam)
        theta, _ = self._solve(whitener)
        pulls = self.penalties.each(lam, theta)
        moves = pulls @ whitener @ whitener.T  # how θ falls as each λ grows
        overlap = moves @ pulls.T
        # movesᵢ Pⱼ movesₖ
        triple = jnp.einsum("ijk,lk->ijl", jax.vmap(self.penalties.each, (None, 0))(lam, moves), moves)
        slopes = Totals(
            rss=2 * overlap.sum(1),
            df=traces.second.sum(1) - traces.first,
            penalized_rss=pulls @ theta,
            log_det=traces.first - own.first,
        )
        bends = Totals(
            rss=2 * (overlap - triple.sum(1) - triple.sum(2) - triple.sum(2).T),
            df=2 * (traces.second - traces.third),
            penalized_rss=-2 * overlap,
            log_det=own.second - traces.second,
        )
        return dataclasses.replace(self, expansion=Expansion(lam, self._totals(lam, whitener), slopes, bends))

    def curve(self, value: Array) -> BasisCurve:
        return BasisCurve(basis=self.basis, theta=self.theta(value))

    def _data_whitener(self, value: Array) -> Array:
        """The whitener without the unknowns whose columns hold only rounding error at the data."""
        return without(self.exact_whitener(value), (jnp.diag(self.gram) == 0)[:, None])

    def leverage(self, value: Array) -> Array:
        ones = jnp.ones(len(self.gram))
        return hat_diagonal(self.basis, self.design, self._data_whitener(value), ones)

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        return self.basis.squares(x, self.exact_whitener(value), jnp.ones(len(self.gram)), deriv)

    def draw_theta(self, key: Array, value: Array) -> Array:
        return self.whitener(self.lams(value)) @ jax.random.normal(key, (len(self.gram),))

    def twiced(self, value: Array) -> Self:
        if not self.design.streamed:
            return super().twiced(value)
        # By the normal equations, BᵀW times the residuals is P(λ)θ.
        pull = self.penalties.times(self.lams(value), self.theta(value)[:, None])[:, 0]
        return dataclasses.replace(
            self, response=self.response._replace(products=self.response.products + pull)
        )

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        return self.basis.evaluate(x, self.draw_theta(key, value), deriv)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        return self.rows_of(value, self.basis.rows(x, deriv))

    def rows_of(self, value: Array, functionals: Array) -> Array:
        """The rows l with lᵀy = functionals @ θ."""
        whitener = self._data_whitener(value)
        return weighted_rows(self.basis, self.design, functionals @ whitener @ whitener.T)

    def correlated(self, design: Design) -> Self:
        informed = jnp.diag(self.gram) > 0
        gram = without(
            linked_gram(self.basis, design, jnp.eye(len(informed))), ~jnp.outer(informed, informed)
        )
        root = None if self.root is None else gram_root(stop_gradient(gram))
        return dataclasses.replace(self, design=design, gram=gram, root=root)

    def df_limits(self) -> tuple[Array, Array]:
        most = jnp.minimum(jnp.sum(jnp.diag(self.gram) > 0), self.design.level_count)
        return jnp.sum(self.free * 1.0), most * 1.0

    def log_span(self) -> tuple[Array, Array]:
        rough, smooth = self.span[:, np.array(self.tuned, int)]
        return rough, smooth

    def frozen(self) -> Self:
        fixed = stop_gradient(self)
        return dataclasses.replace(fixed, penalties=dataclasses.replace(fixed.penalties, changes=()))

    def objection(self, value: Array) -> Array:
        fixed = self.frozen()
        lam = fixed.lams(stop_gradient(value))
        regular = fixed._is_regular(fixed._factor(lam), fixed.gram + fixed.penalties.matrix(lam))
        return flag(~regular, Status.UNDETERMINED)

    def misfits(self) -> Array | None:
        whitener = self._rough_whitener()
        theta = self.response.pilot + whitener @ (self.response.products @ whitener)
        df = jnp.sum(1 - self._ridge() * jnp.sum(whitener**2, axis=1))
        held = jnp.where(self.free, 0, theta)
        return misfits(self, BasisCurve(basis=self.basis, theta=theta), df, held @ self._times_gram(held))

    @property
    def block_size(self) -> int:
        return min(super().block_size, self.totals_block_size)

    @property
    def totals_block_size(self) -> int:
        return block_length(self.gram.shape[-1] ** 2 // 2)


def rooted_sums(basis: Basis, design: Design) -> dict[str, Any]:
    """The `gram` and `root` of a basis whose columns may be nearly collinear."""
    root = linalg.qr_upper(stop_gradient(basis).root(stop_gradient(design)))
    gram = with_derivatives(root.T @ root, lambda b, d: b.gram(d, jnp.eye(len(root))), basis, design)
    return {"gram": gram, "root": root}
