"""Penalised splines for many curves that each have their own design.

Diagonalising each curve's pair of matrices would take most of the time. In B-spline coordinates both
are banded, so a λ costs one O(K) elimination, in which the curves and the λ fill the vector lanes.

The penalty's null space replaces a few coefficients, as a border to the band, so no λ is large enough
to leak rounding error into it. Nearly tied knots, empty intervals and very precise data are still beyond
these coordinates. Each curve measures its own conditioning, and is diagonalised if that is poor.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.lax import stop_gradient

from jaxsmooth.derivatives import with_derivatives
from jaxsmooth.engines.penalized.bases import BasisCurve
from jaxsmooth.engines.penalized.elimination import (
    back_substitute,
    eliminate,
    gather_band,
    gather_vector,
    times_band,
)
from jaxsmooth.engines.penalized.pieces import Pieces, term_integrals
from jaxsmooth.engines.penalized.spectral import Response, SpectralProblem
from jaxsmooth.loops import block_length, when
from jaxsmooth.numerics import ratio
from jaxsmooth.seam import Design, Problem, Smoother, Totals
from jaxsmooth.trees import pytree, static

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
        found = eliminate(a, self.gram, b, self.penalty, self.border, self.corner)
        return found.rest * self.scales[0], found.log_det - len(self.gram) * jnp.log(b) - self.base

    def quick_likelihood(self, lam: Array) -> tuple[Array, Array]:
        """The same with no border: half the work, but only about six digits at the largest λ of a scan."""
        (a, b), (gram, penalty, *rest) = self.mixed(lam), self.whole
        found, order = eliminate(a, gram, b, penalty, *rest), self.null.shape[1]
        log_det = found.log_det + self.shift - order * jnp.log(a) - (len(gram) - order) * jnp.log(b)
        return found.rest * self.scales[0], log_det - self.base

    def coefficients(self, lam: Array) -> Array:
        """Those of the B-splines, for r."""
        a, b = self.mixed(lam)
        free, held = back_substitute(a, eliminate(a, self.gram, b, self.penalty, self.border, self.corner))
        return held + jnp.sum(self.null * free[None], axis=1)


@pytree
class BandedProblem(SpectralProblem):
    """It holds no basis, and the spectrum only of a curve whose system is not trusted."""

    system: System
    is_frozen: bool = static(default=False)
    is_quick: bool = static(default=False)

    def _whole(self) -> Problem:
        """The usual problem, for derivatives in the data and for whatever needs more than a solve."""
        return self.smoother.prepare(self.design).with_y(self.y).in_place_of(self)

    def _fast(
        self, compute: Callable[[Self, Array], Any], definition: Callable[..., Any], value: Array
    ) -> Any:
        if self.is_frozen:
            return compute(self, value)
        result = compute(self.frozen(), stop_gradient(value))
        return with_derivatives(result, lambda p, value: definition(p._whole(), value), self, value)

    def _either(self, banded: Any, spectral: Any) -> Any:
        return jax.tree.map(lambda *pair: jnp.where(self.system.trusted, *pair), banded, spectral)

    def _totals(self, value: Array) -> Totals:
        lam = self._finite(value)
        likelihood = self.system.quick_likelihood if self.is_quick else self.system.likelihood
        (squares, log_det), slopes = jax.jvp(likelihood, (lam,), (lam,))
        log_det = jnp.where(value == 0, jnp.inf, log_det)
        banded = Totals(squares - slopes[0], self.limits[0] - slopes[1], squares, log_det)
        return self._either(banded, SpectralProblem.totals(self, value))

    def totals(self, value: Array) -> Totals:
        return self._fast(BandedProblem._totals, SpectralProblem.totals, value)

    def _theta(self, value: Array) -> Array:
        lam, pieces = self._finite(value), self.smoother.build()[0]  # type: ignore[attr-defined]
        banded = pieces.from_bspline(self.system.coefficients(lam)).at[0].add(self.system.mean)
        return self._either(banded, SpectralProblem.curve(self, value).theta)

    def curve(self, value: Array) -> BasisCurve:
        theta = self._fast(BandedProblem._theta, lambda whole, value: whole.curve(value).theta, value)
        return _OwnCurve(basis=self.smoother.build()[0], theta=theta)  # type: ignore[attr-defined]

    def leverage(self, value: Array) -> Array:
        return self._whole().leverage(value)

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        return self._whole().variance(value, x, deriv)

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        return self._whole().draw_error(key, value, x, deriv)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        return self._whole().rows(value, x, deriv)

    def with_y(self, y: Array) -> Any:
        return self._whole().with_y(y)

    def frozen(self) -> Self:
        return dataclasses.replace(stop_gradient(self), is_frozen=True)

    def for_scan(self) -> Self:
        return dataclasses.replace(self, is_quick=True)

    @property
    def block_size(self) -> int:
        return block_length(4 * self.design.weights.shape[-1])

    @property
    def totals_block_size(self) -> int:
        return block_length(64)


@pytree
class _OwnCurve(BasisCurve):
    basis: Pieces

    def __call__(self, x: Array, deriv: int) -> Array:
        return self.basis.evaluate_one(x, self.theta, deriv)


def banded_problem(
    smoother: Smoother, design: Design, y: Array, status: Array, pieces: Pieces, penalty: Array
) -> BandedProblem:
    """The problem for a placed spline, and the band of its penalty on the B-spline coefficients."""
    fixed, design_fixed, y_fixed = stop_gradient((smoother, design, y))
    system, extremes = _system(stop_gradient(pieces), stop_gradient(penalty), design_fixed, y_fixed)
    names = ("status", "directions", "strength", "limits", "extremes", "response")

    leaves, structure = jax.tree.flatten((fixed, design_fixed, y_fixed))

    def diagonalized(*leaves: Array) -> dict[str, Any]:
        smoother, design, y = jax.tree.unflatten(structure, leaves)
        whole = smoother.prepare(design).with_y(y)
        return {name: getattr(whole, name) for name in names}

    def blank() -> dict[str, Any]:
        zeros, size = jnp.zeros(pieces.size), pieces.size
        none = Response(zeros, zeros, jnp.zeros(()), jnp.zeros(()), zeros)
        fields = (
            np.int32(0),
            jnp.zeros((size, size)),
            zeros,
            jnp.array([pieces.order, size], float),
            jnp.ones(2),
            none,
        )
        return dict(zip(names, fields, strict=True))

    @sequential_vmap  # a mapped `cond` would diagonalise every curve
    def spectrum(trusted: Array, *leaves: Array) -> dict[str, Any]:
        return jax.lax.cond(trusted, blank, lambda: diagonalized(*leaves))

    # Reading the old status keeps the work from being hoisted out of the skipped loop.
    fields = when(
        ~system.trusted, lambda old: spectrum(system.trusted & (old["status"] == 0), *leaves), blank()
    )
    fields["status"] = jnp.maximum(status, fields["status"])
    fields["extremes"] = jnp.where(system.trusted, extremes, fields["extremes"])
    unused: dict[str, Any] = dict.fromkeys(("basis", "steady", "matrices"))
    free = jnp.arange(pieces.size) < pieces.order
    return BandedProblem(smoother=smoother, design=design, y=y, system=system, free=free, **fields, **unused)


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
    return gather_band(
        terms, term_integrals(degree - order)[:, :, None] * jnp.diff(pieces.breaks)[None, None]
    )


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
    gram = gather_band(shares, jnp.moveaxis(grams[1:-1], 0, -1))
    products = gather_vector(shares, pieces.moments(design.x, weights * (y - mean), pieces.degree)[1:-1].T)

    logs = jnp.log(jnp.stack([gram[:, 0], penalty[:, 0]]))
    scales = jnp.exp(jnp.mean(logs, axis=1))
    gram, products, penalty = gram / scales[0], products / scales[0], penalty / scales[1]
    squares = jnp.sum(weights * (y - mean) ** 2) / scales[0]
    null = pieces.to_bspline(0, jnp.eye(size, order))
    border = jnp.column_stack([times_band(gram, null), products])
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
            found = eliminate(a, first, b, second, *rest)
            return found.log_det, found.rest

        (log_det, rest_), (result, _) = jax.jvp(at, (a, 1 - a), (slope, 1 - slope))
        return result, log_det, rest_

    # The border carries all the data, and cancels down to what they say of the coefficients that it replaces.
    sizes = jnp.where(kept[:size, None], gram, jnp.sum(gram[:, 0])) * diagonal
    cases = [
        bordered,
        plain,
        (bordered[1] * diagonal, bordered[1], *plain[2:]),
        (gram, sizes, *plain[2:]),
    ]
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
    # A harmless system in its place keeps NaN out of the derivatives in λ.
    whole = (gram, penalty, products[:, None], squares[None, None])
    shift = 2 * jnp.log(jnp.abs(jnp.linalg.det(jnp.eye(3).at[:order, :order].set(null[replaced]))))
    usable = System(*bordered, null, mean, scales, log_dets[0], whole, shift, trusted)
    spare: Any = (diagonal, diagonal, 0, jnp.eye(order + 1), 0, 0, 1, 0, (diagonal, diagonal, 0, 1), 0, False)
    system = jax.tree.map(lambda *pair: jnp.where(trusted, *pair), usable, System(*spare))
    return system, jnp.stack([1 / traces[1], traces[0]]) * (scales[0] / scales[1])
