"""Penalised splines for many curves that each have their own design.

Diagonalising each curve's pair of matrices would take most of the time. In B-spline coordinates both
are banded, so a λ costs one O(K) elimination, in which the curves and the λ fill the vector lanes.

The penalty's null space replaces a few coefficients, as a border to the band, so no λ is large enough
to leak rounding error into it. Nearly tied knots, empty intervals and very precise data are still beyond
these coordinates. Each curve measures its own conditioning, and is diagonalised if that is poor.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.bases.basis import BasisCurve
from jaxsmooth.engines.bases.pieces import Pieces, term_integrals
from jaxsmooth.engines.penalized import band
from jaxsmooth.engines.penalized.model import Placed, Use
from jaxsmooth.engines.penalized.spectral import OnePenalty, Response, SpectralProblem
from jaxsmooth.engines.penalized.spectrum import Spectrum
from jaxsmooth.seam import Design, ScanPlan, Totals
from jaxsmooth.seam.problem import with_y
from jaxsmooth.status import Status, flag
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.loops import block_length, sparingly
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import filled_in, pytree, select, static

T = TypeVar("T")
MAX_SIZE = 100  # beyond it, even equally spaced knots fail the next limit
_MAX_CONDITION = 1e7  # times the rounding unit, it bounds the relative error
_LEAST_NOISE = 1e-5  # the share of the squares that the roughest fit must leave


class System(NamedTuple):
    """The sums, each scaled to be near 1. N spans the null space, and r is y less its mean."""

    gram: Array  # the band of BᵀWB, without the coefficients that N replaces
    penalty: Array  # the band of P, with 1 on the diagonal for those
    border: Array  # BᵀW[BN, r], without them
    corner: Array  # [BN, r]ᵀW[BN, r]
    null: Array  # N
    mean: Array
    scales: Array  # what BᵀWB and P were divided by
    base: Array  # the log-determinant at λ = ∞
    whole: tuple[Array, ...]  # the two bands, BᵀWr and rᵀWr, with no border
    shift: Array  # what the change to the border's coordinates adds to a log-determinant
    trusted: Array

    def mixed(self, lam: Array) -> tuple[Array, Array]:
        """a and b with a + b = 1, so that aBᵀWB + bP is a multiple of BᵀWB + λP."""
        lam = lam * (self.scales[1] / self.scales[0])
        return 1 / (1 + lam), lam / (1 + lam)

    def likelihood(self, lam: Array) -> tuple[Array, Array]:
        a, b = self.mixed(lam)
        found = band.eliminate(a, self.gram, b, self.penalty, self.border, self.corner)
        return found.rest * self.scales[0], found.log_det - len(self.gram) * jnp.log(b) - self.base

    def quick_likelihood(self, lam: Array) -> tuple[Array, Array]:
        """The same with no border: half the work, but only about six digits at the largest λ of a scan."""
        (a, b), (gram, penalty, *rest) = self.mixed(lam), self.whole
        found, order = band.eliminate(a, gram, b, penalty, *rest), self.null.shape[1]
        log_det = found.log_det + self.shift - order * jnp.log(a) - (len(gram) - order) * jnp.log(b)
        return found.rest * self.scales[0], log_det - self.base

    def coefficients(self, lam: Array) -> Array:
        """Those of the B-splines, for r."""
        a, b = self.mixed(lam)
        factor = band.eliminate(a, self.gram, b, self.penalty, self.border, self.corner)
        free, held = band.back_substitute(a, factor)
        return held + jnp.sum(self.null * free[None], axis=1)


@pytree
class BandedProblem(SpectralProblem):
    """To save memory it holds no model, and a spectrum only where the system is not trusted."""

    smoother: Any  # a PSpline, which can build the model again
    model: OnePenalty = filled_in()
    system: System
    is_frozen: bool = static(default=False)
    is_quick: bool = static(default=False)

    def _whole(self) -> SpectralProblem:
        """The usual problem, for derivatives in the data and for whatever needs more than a solve."""
        return with_y(self.smoother.prepare(self.design), self.y)

    def _fast(self, compute: Callable[[Self, Array], T], definition: Callable[..., T], value: Array) -> T:
        if self.is_frozen:
            return compute(self, value)
        result = compute(self.frozen(), stop_gradient(value))
        return with_derivatives(result, lambda p, value: definition(p._whole(), value), self, value)

    def _totals(self, value: Array) -> Totals:
        lam = self._finite(value)
        likelihood = self.system.quick_likelihood if self.is_quick else self.system.likelihood
        (squares, log_det), slopes = jax.jvp(likelihood, (lam,), (lam,))
        log_det = jnp.where(value == 0, jnp.inf, log_det)
        banded = Totals(squares - slopes[0], self.spectrum.limits[0] - slopes[1], squares, log_det)
        return select(self.system.trusted, banded, SpectralProblem.totals(self, value))

    def totals(self, value: Array) -> Totals:
        return self._fast(BandedProblem._totals, SpectralProblem.totals, value)

    def _theta(self, value: Array) -> Array:
        coefficients = self.system.coefficients(self._finite(value))
        banded = self.basis.from_bspline(coefficients).at[0].add(self.system.mean)
        return select(self.system.trusted, banded, SpectralProblem.theta(self, value))

    @property
    def basis(self) -> Pieces:
        return self.smoother.model().basis

    def curve(self, value: Array) -> BasisCurve:
        theta = self._fast(BandedProblem._theta, SpectralProblem.theta, value)
        return _OwnCurve(basis=self.basis, theta=theta)

    def with_covariance(self, use: Use, value: Array, *arrays: Array, at_data: bool = False) -> Array:
        return self._whole().with_covariance(use, value, *arrays, at_data=at_data)

    def debiased(self, value: Array, deriv: int) -> tuple[Any, Array]:
        return self._whole().debiased(value, deriv)

    def frozen(self) -> Self:
        return replace(stop_gradient(self), is_frozen=True)

    def for_scan(self) -> Self:
        return replace(self, is_quick=True)

    @property
    def scan_plan(self) -> ScanPlan:
        return ScanPlan(block=block_length(4 * self.design.weights.shape[-1]), totals_block=block_length(64))


@pytree
class _OwnCurve(BasisCurve):
    basis: Pieces

    def __call__(self, x: Array, deriv: int) -> Array:
        return self.basis.evaluate_one(x, self.theta, deriv)


def banded_problem(placed: Placed, design: Design, y: Array, penalty: Array) -> BandedProblem:
    """The problem for a placed spline, and the band of its penalty on the B-spline coefficients."""
    smoother, status, model = placed
    pieces: Any = model.basis
    fixed, design_fixed, y_fixed = stop_gradient((smoother, design, y))
    system, extremes = _system(stop_gradient(pieces), stop_gradient(penalty), design_fixed, y_fixed)

    def blank() -> tuple[Spectrum, Response]:
        zeros, free = jnp.zeros(pieces.size), jnp.arange(pieces.size) < pieces.order
        limits, ok = jnp.array([pieces.order, pieces.size], float), flag(False, Status.OK)
        spectrum = Spectrum(jnp.diag(zeros), zeros, free, free, limits, jnp.ones(2), ok, matrices=())
        return spectrum, Response(zeros, zeros, jnp.zeros(()), jnp.zeros(()), zeros)

    def diagonalized(_: tuple, smoother: Any, design: Design, y: Array) -> tuple[Spectrum, Response]:
        whole = with_y(smoother.prepare(design), y).frozen()
        return whole.spectrum, whole.response

    block = 1 if on_cpu() else block_length(8 * pieces.size**2)
    spectrum, response = sparingly(
        ~system.trusted, diagonalized, blank(), fixed, design_fixed, y_fixed, block=block
    )
    spectrum = spectrum._replace(extremes=jnp.where(system.trusted, extremes, spectrum.extremes))
    problem = BandedProblem(smoother=smoother, design=design, status=status, spectrum=spectrum, system=system)
    return replace(problem, status=jnp.maximum(status, spectrum.status), y=y, response=response)


def derivative_band(pieces: Pieces) -> Array:
    """The band of ∫(f⁽ᵒʳᵈᵉʳ⁾)²."""
    degree, order = pieces.degree, pieces.order
    # The derivative comes from differences of coefficients. Those of the cₖ would cancel on a short piece.
    derived: Any = np.eye(degree + 1)[:, :, None]
    for k in range(1, order + 1):
        reach = np.add.outer(np.arange(degree + 1 - k), np.arange(len(pieces.breaks) - 1))
        derived = (derived[1:] - derived[:-1]) * ratio(1.0, pieces.spans(k))[reach][:, None]
    shares = jnp.moveaxis(pieces.shares(order), 0, -1)
    terms: Any = sum(shares[:, k, None] * derived[None, k] for k in range(len(derived)))
    integrals = term_integrals(degree - order)[:, :, None] * jnp.diff(pieces.breaks)[None, None]
    return band.gather_band(terms, integrals)


def difference_band(pieces: Pieces) -> Array:
    """The band of the sum of squared differences."""
    differences = np.diff(np.eye(pieces.size), pieces.order, axis=0)
    matrix = differences.T @ differences
    return jnp.array([np.pad(np.diag(matrix, k), (0, k)) for k in range(pieces.degree + 1)]).T


def _system(pieces: Pieces, penalty: Array, design: Design, y: Array) -> tuple[System, Array]:
    """The system, and the `extremes` of its spectrum."""
    size, order, weights = pieces.size, pieces.order, design.weights
    mean = jnp.sum(weights * y) / jnp.sum(weights)
    shares, grams = jnp.moveaxis(pieces.shares(0), 0, -1), pieces.piece_grams(design)
    gram = band.gather_band(shares, jnp.moveaxis(grams[1:-1], 0, -1))
    moments = pieces.moments(design.x, weights * (y - mean), pieces.degree)
    products = band.gather_vector(shares, moments[1:-1].T)

    logs = jnp.log(jnp.stack([gram[:, 0], penalty[:, 0]]))
    scales = jnp.exp(jnp.mean(logs, axis=1))
    gram, products, penalty = gram / scales[0], products / scales[0], penalty / scales[1]
    squares = jnp.sum(weights * (y - mean) ** 2) / scales[0]
    null = pieces.to_bspline(0, jnp.eye(size, order))
    border = jnp.column_stack([band.times_band(gram, null), products])
    rows = jnp.sum(null[:, :, None] * border[:, None], axis=0)
    corner = jnp.vstack([rows, jnp.append(rows[:, -1], squares)])

    replaced = np.linspace(0, size - 1, order).round().astype(int)
    kept = ~np.isin(np.arange(size + pieces.degree), replaced)
    mask = kept[:size, None] & kept[np.add.outer(np.arange(size), np.arange(pieces.degree + 1))]
    diagonal = np.arange(pieces.degree + 1)[None] == 0
    bordered = (gram * mask, jnp.where(mask, penalty, diagonal), border * kept[:size, None], corner)
    plain = (gram, penalty, border * np.eye(order + 1)[-1:], jnp.eye(order + 1).at[-1, -1].set(squares))

    # tr A⁻¹B is the slope of log|A + tB|. These give the spectrum's two sums and two condition numbers.
    def trace(a: Array, slope: Array, first: Array, second: Array, *rest: Array) -> tuple[Array, ...]:
        def at(a: Array, b: Array) -> tuple[Array, Array]:
            found = band.eliminate(a, first, b, second, *rest)
            return found.log_det, found.rest

        (log_det, rest_), (result, _) = jax.jvp(at, (a, 1 - a), (slope, 1 - slope))
        return result, log_det, rest_

    # The border's sums are as large as all the data's, and must cancel down to the replaced coefficients'
    # own. So those count at that full size in the condition number.
    sizes = jnp.where(kept[:size, None], gram, jnp.sum(gram[:, 0])) * diagonal
    cases = [bordered, plain, (bordered[1] * diagonal, bordered[1], *plain[2:]), (gram, sizes, *plain[2:])]
    a = jnp.array([0.0, 1, 0, 1])
    traces, log_dets, rests = jax.vmap(trace)(a, 1 - a, *map(jnp.stack, zip(*cases, strict=True)))
    trusted = (
        jnp.all((traces > 0) & jnp.isfinite(log_dets))
        & jnp.all(traces[2:] < _MAX_CONDITION)
        & (rests[1] > _LEAST_NOISE * squares)
        & (design.level_count > size)
        & (grams[0, 0, 0] + grams[-1, 0, 0] == 0)  # no rows lie beyond the bounds
        & (jnp.sum(jnp.abs(logs - jnp.log(scales)[:, None])) < 250)  # no product of pivots can overflow
    )
    whole = (gram, penalty, products[:, None], squares[None, None])
    shift = 2 * jnp.log(jnp.abs(jnp.linalg.det(jnp.eye(3).at[:order, :order].set(null[replaced]))))
    usable = System(*bordered, null, mean, scales, log_dets[0], whole, shift, trusted)
    # In place of an untrusted system, the identity keeps NaN out of the derivatives in λ.
    identity = jax.tree.map(jnp.zeros_like, usable)._replace(
        gram=diagonal, penalty=diagonal, corner=jnp.eye(order + 1), scales=1, whole=(diagonal, diagonal, 0, 1)
    )
    return select(trusted, usable, identity), jnp.stack([1 / traces[1], traces[0]]) * (scales[0] / scales[1])
