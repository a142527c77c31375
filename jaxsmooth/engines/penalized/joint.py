"""Any basis with several penalties: sums over the data once, then one factorisation for each λ.

The factor's value comes from fixed arrays, and its derivatives from those that carry them. A search
needs two derivatives in every λ at once, which traces give for little more than the factor itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.engines.bases.basis import correlated_gram
from jaxsmooth.engines.penalized.misfit import misfits
from jaxsmooth.engines.penalized.model import BasisProblem, Model, Placed, Use
from jaxsmooth.engines.penalized.penalties import (
    Penalties,
    Traces,
    follow_whitener,
    log_det_from,
    log_det_of,
    root_whitener,
)
from jaxsmooth.engines.penalized.sums import Gram, Residuals, gram_root, residual_sums
from jaxsmooth.seam import Design, ScanPlan, Totals
from jaxsmooth.seam.problem import ROUGHER
from jaxsmooth.seam.scoring import DF_MARGIN
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.loops import block_length, only_if
from jaxsmooth.support.numerics import EPS, without
from jaxsmooth.trees import filled_in, pytree, static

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
class SeveralPenalties(Model):
    penalties: Penalties
    given: Array  # (J,): the λ that are not tuned, and anything in place of the others
    tuned: tuple[int, ...] = static()  # the penalty that each entry of the value belongs to

    @classmethod
    def of(cls, lams: Sequence[Array | None], order: Sequence[int] = (), **fields: Any) -> Self:
        """`lams` has None for a tuned λ, and `order` lists each one's penalty."""
        order = list(order or range(len(lams)))
        given = jnp.array([1.0 if lams[i] is None else lams[i] for i in np.argsort(order)])
        tuned = tuple(j for j, lam in zip(order, lams, strict=True) if lam is None)
        return cls(given=given, tuned=tuned, **fields)

    @property
    def free(self) -> Array:
        return self.penalties.free

    def problem(self, design: Design, gram: Gram | None, **fields: Any) -> "JointProblem":
        gram = self.gram(design) if gram is None else gram
        return self.problem_type(design=design, model=self, sums=gram, **fields).assessed()

    @property
    def problem_type(self) -> type["JointProblem"]:
        return JointProblem

    def explain(self, problem: "JointProblem", status: Status) -> str:
        return ""


@pytree
class JointProblem(BasisProblem):
    model: SeveralPenalties
    sums: Gram  # exactly 0 along unknowns about which the data say nothing
    span: Array = filled_in()  # (2, J): log λ, rough then smooth
    free_log_det: Array = filled_in()  # log|XᵀWX|
    expansion: Expansion | None = None

    def assessed(self) -> Self:
        """The problem with what follows from its `sums`."""
        fixed = self.frozen()
        free = fixed._free_whitener()
        free_log_det = log_det_of(with_derivatives(free, follow_whitener, free, self._free_gram()))
        undetermined = flag(
            ~fixed._is_regular(jnp.diag(free), jnp.diag(fixed._free_gram())), Status.UNDETERMINED
        )
        status = worst(self.status, flag(~jnp.all(self.model.given >= 0), Status.BAD_VALUE), undetermined)
        return replace(self, status=status, span=fixed._find_span(), free_log_det=free_log_det)

    @property
    def gram(self) -> Array:
        return self.sums.matrix

    @property
    def penalties(self) -> Penalties:
        return self.model.penalties

    def _free_gram(self) -> Array:
        free = self.model.free[: len(self.gram)]
        return jnp.where(free[:, None] & free[None], self.gram, jnp.eye(len(free)))

    def _free_whitener(self) -> Array:
        if self.sums.root is None:
            return linalg.whitener(self._free_gram())
        free = self.model.free
        return root_whitener(self.sums.root * free[None], jnp.diag(~free * 1.0))

    def _free_directions(self) -> Array:
        """Orthonormal at the data, and 0 in place of each penalised unknown."""
        return self._free_whitener() * self.model.free[None, : len(self.gram)]

    def _is_regular(self, pivots: Array, diagonal: Array) -> Array:
        least = COLLINEAR if self.sums.root is None else COLLINEAR**2 * 100
        return jnp.all(pivots**2 * diagonal < 1 / least)

    # A whitener S has SSᵀ = A⁻¹. These are all the ways in which its form matters.

    def _pivots(self, whitener: Array) -> Array:
        """The diagonal of a triangular S."""
        return jnp.diag(whitener)

    def _divide(self, whitener: Array, rows: Array) -> Array:
        """rows @ A⁻¹."""
        return rows @ whitener @ whitener.T

    def _traces(self, lam: Array, whitener: Array) -> Traces:
        return self.penalties.traces(lam, whitener)

    def collinearities(self) -> tuple[np.ndarray, np.ndarray]:
        """Combinations of free unknowns that vanish at the data, in units of their columns' sizes, and
        those sizes. It runs on the host, to word an error."""
        gram = np.asarray(self._free_gram())
        scale = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
        values, vectors = np.linalg.eigh(gram / np.outer(scale, scale))
        return vectors[:, values < 10 * COLLINEAR], scale

    def _find_span(self) -> Array:
        """The ends of each λ's range. df is linear in a small λ and in 1/λ for a large one, and the
        ratios between the diagonals of BᵀWB and P estimate those two slopes."""
        information, weights = self.sums.diagonal[None], self.penalties.diagonals()
        acts = (weights > 0) & (information > 0)
        ratios = jnp.where(acts, information / weights, 1)
        total, inverse = (jnp.where(acts.any(1), jnp.sum(r, 1, where=acts), 1) for r in (ratios, 1 / ratios))
        if self.sums.root is not None:  # collinear columns hide their weakest combinations from the diagonal
            light = DF_MARGIN**2 / inverse
            whitener = self._factor(light) * (information > 0).T
            inverse = jnp.maximum(inverse, self.penalties.traces(light, whitener).first / light)
        return jnp.log(jnp.stack([DF_MARGIN / inverse, total / DF_MARGIN]))

    def _ridge(self) -> Array:
        """Just enough to keep collinear unknowns from growing huge, and idle ones at 0."""
        sizes = self.sums.diagonal
        return jnp.where(sizes > 0, _RIDGE * sizes, 1)

    def _rough_whitener(self) -> Array:
        """That of least squares, with no penalty."""
        return linalg.whitener(self.gram + jnp.diag(self._ridge()))

    def respond(self, y: Array) -> Residuals:
        def step(sums: Residuals, whitener: Array) -> tuple[Array, Array]:
            move = jnp.nan_to_num(self._divide(whitener, sums.products))
            return move, move @ sums.products > (1 - 1e-4) * sums.squares

        # The free unknowns go first, so that a high baseline never leaks into weakly determined ones.
        fixed = self.frozen()
        free, rough = fixed._free_directions(), fixed._rough_whitener()
        free = jnp.pad(free, [(0, length - len(free)) for length in rough.shape])
        return self._refined(y, step, jnp.stack([free, rough]))

    def respond_to(self, gram: Gram, sums: Residuals) -> Residuals:
        return sums

    def _sums(self, y: Array, pilot: Array | None) -> Residuals:
        sums = residual_sums(self.basis, self.design, y, pilot)
        return sums._replace(products=without(sums.products, self.sums.diagonal == 0))

    def _all(self, value: Array) -> Array:
        return self.model.given.at[np.array(self.model.tuned, int)].set(value)

    def lams(self, value: Array) -> Array:
        """Every λ, kept from 0 and ∞ by less than rounding can show."""
        rough, smooth = jnp.exp(self.span)
        return jnp.minimum(self._all(value) + rough * EPS, smooth * 1e9)

    def _factor(self, lam: Array) -> Array:
        if self.sums.root is None:
            return linalg.whitener(self.gram + self.penalties.matrix(lam))
        return root_whitener(self.penalties.root(lam), self.sums.root)

    def _corrected_factor(self, lam: Array) -> Array:
        """CholeskyQR2: where the normal equations lose digits, a second pass over the rows restores them."""
        whitener, design, sizes = self._factor(lam), self.design, jnp.diag(self.gram)
        if self.sums.root is not None or not design.storage.complete or design.correlation is not None:
            return whitener

        def corrected() -> Array:
            gram = self.basis.gram(design, without(whitener, (sizes == 0)[:, None]))
            return whitener @ linalg.whitener(gram + whitener.T @ self.penalties.times(lam, whitener))

        inflation = jnp.sum(whitener**2, axis=1) * (sizes + lam @ self.penalties.diagonals())
        return only_if(jnp.max(inflation) > _MAX_INFLATION, corrected, whitener)

    def whitener(self, lam: Array, factor: Callable[[Any, Array], Array] = _factor) -> Array:
        """Triangular S with SSᵀ = (BᵀWB + P(λ))⁻¹."""

        def defined(whitener: Array, gram: Array, penalties: Penalties, lam: Array) -> Array:
            return follow_whitener(whitener, gram + penalties.matrix(lam))

        whitener = factor(self.frozen(), stop_gradient(lam))
        return with_derivatives(whitener, defined, whitener, self.gram, self.penalties, lam)

    def exact_whitener(self, value: Array) -> Array:
        """For df and variances, which depend on the weakest directions. It is too slow for a search."""
        return self.whitener(self.lams(value), JointProblem._corrected_factor)

    def _solve(self, whitener: Array) -> tuple[Array, Array]:
        """θ, and its distance from the pilot. The pilot's free part may be huge, so it stays out of both."""
        pilot, products, _ = self.response
        held = jnp.where(self.model.free, 0, pilot)
        rest = self._divide(whitener, products + self.sums.times(held)[0])
        return (pilot - held) + rest, rest - held

    def theta(self, value: Array) -> Array:
        return self._solve(self.whitener(self.lams(value)))[0]

    def _shrinkage(self, lam: Array, whitener: Array) -> Array:
        """The diagonal of (BᵀWB + P)⁻¹P."""
        return jnp.sum(whitener * self.penalties.times(lam, whitener), axis=1)

    def unknown_dfs(self, value: Array) -> Array:
        """Each unknown's share of df."""
        return 1 - self._shrinkage(self.lams(value), self.exact_whitener(value))

    def curve_df(self, value: Array, total: Array) -> Array:
        return jnp.sum(self.unknown_dfs(value))

    def _totals(self, lam: Array, whitener: Array) -> Totals:
        _, products, squares = self.response
        theta, step = self._solve(whitener)
        rss = jnp.maximum(squares - 2 * step @ products + self.sums.times(step)[1], 0)
        penalty = theta @ self.penalties.times(lam, theta[:, None])[:, 0]
        log_det = log_det_from(self._pivots(whitener)) - self.penalties.log_det(lam) - self.free_log_det
        return Totals(rss, jnp.sum(1 - self._shrinkage(lam, whitener)), rss + penalty, log_det)

    def totals(self, value: Array) -> Totals:
        lam = self.lams(value)
        if self.expansion is not None:
            anchor, *series = self.expansion
            u = lam / anchor - 1
            return jax.tree.map(lambda value, slope, bend: value + (slope + bend @ u / 2) @ u, *series)
        totals: Any = self._totals(lam, self.whitener(lam))
        held = (self._all(value) > 0) * 1.0 @ self.penalties.diagonals() > 0
        return totals._replace(log_det=jnp.where(jnp.all(held | self.model.free), totals.log_det, jnp.inf))

    def near(self, value: Array) -> Self:
        """The frozen problem with the Taylor expansion of its totals about this value."""
        return replace(self, expansion=self._expansion(self.lams(value)))

    @jax.jit  # traced once for a search and a band
    def _expansion(self, lam: Array) -> Expansion:
        whitener = self._factor(lam)
        traces, own = self._traces(lam, whitener), self.penalties.own_traces(lam)
        theta, _ = self._solve(whitener)
        pulls = self.penalties.each(lam, theta)
        moves = self._divide(whitener, pulls)  # how θ falls as each λ grows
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
        return Expansion(lam, self._totals(lam, whitener), slopes, bends)

    def _penalty_times(self, value: Array, thetas: Array) -> Array:
        return self.penalties.times(self.lams(value), thetas)

    def debiased(self, value: Array, deriv: int) -> tuple[Self, Array]:
        model = replace(self.model, given=ROUGHER * self.model.given)
        return replace(self, model=model), super().debiased(value, deriv)[1]

    def with_covariance(self, use: Use, value: Array, *arrays: Array, at_data: bool = False) -> Array:
        whitener = without(self.exact_whitener(value), (at_data & self._idle())[:, None])
        return use(self, whitener, jnp.ones(whitener.shape[1]), *arrays)

    def _idle(self) -> Array:
        """The unknowns whose columns hold only rounding error at the data."""
        return self.sums.diagonal == 0

    def _informed(self, sums: Any) -> Any:
        """Another BᵀWB of the same rows, with the same exact zeros."""
        return sums.informed(jnp.diag(self.gram) > 0)

    def reweighted(self, design: Design) -> BasisProblem:
        gram = self._informed(self.model.gram(design))
        return Placed(self.smoother, self.status, self.model).problem(design, gram)

    def correlated(self, design: Design) -> Self:
        matrix = self._informed(Gram(correlated_gram(self.basis, design, jnp.eye(self.basis.size)))).matrix
        root = None if self.sums.root is None else gram_root(stop_gradient(matrix))
        return replace(self, design=design, sums=Gram(matrix, root))

    def df_limits(self) -> tuple[Array, Array]:
        most = jnp.minimum(jnp.sum(self.sums.diagonal > 0), self.design.level_count)
        return jnp.sum(self.model.free * 1.0), most * 1.0

    def log_span(self) -> tuple[Array, Array]:
        rough, smooth = self.span[:, np.array(self.model.tuned, int)]
        return rough, smooth

    def frozen(self) -> Self:
        fixed = stop_gradient(self)
        penalties = replace(fixed.penalties, changes=())
        return replace(fixed, model=replace(fixed.model, penalties=penalties))

    def objection(self, value: Array) -> Array:
        fixed = self.frozen()
        lam = fixed.lams(stop_gradient(value))
        diagonal = fixed.sums.diagonal + lam @ fixed.penalties.diagonals()
        regular = fixed._is_regular(fixed._pivots(fixed._factor(lam)), diagonal)
        return flag(~regular, Status.UNDETERMINED)

    def misfits(self) -> Array | None:
        whitener = self._rough_whitener()
        theta = self.response.pilot + self._divide(whitener, self.response.products)
        df = jnp.sum(1 - self._ridge() * jnp.sum(whitener**2, axis=1))
        held = jnp.where(self.model.free, 0, theta)
        return misfits(self, self.curve_of(theta), df, self.sums.times(held)[1])

    def explain(self, status: Status) -> str:
        return self.model.explain(self, status)

    @property
    def scan_plan(self) -> ScanPlan:
        block = block_length(self.gram.shape[-1] ** 2 // 2)
        rows = block_length(self.design.weights.shape[-1])
        cost = 1 + 4 * self.gram.shape[-1] ** 2 / (self.design.weights.shape[-1] or 1)  # a stream has none
        return ScanPlan(block=min(rows, block), totals_block=block, row_cost=cost, near=self.near)
