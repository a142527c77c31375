"""Any basis with one penalty: diagonalise the pair once, and each λ costs O(K).

Derivatives through an SVD are wrong at repeated singular values. So the directions that it finds are
held fixed, as mere coordinates, and derivatives come from a Cholesky solve in those coordinates.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.engines.bases.basis import correlated_gram
from jaxsmooth.engines.penalized.misfit import misfits
from jaxsmooth.engines.penalized.model import BasisProblem, Model, Use
from jaxsmooth.engines.penalized.spectrum import Spectrum, diagonalize
from jaxsmooth.engines.penalized.sums import Gram, Residuals, gram_root, residual_sums
from jaxsmooth.seam import Design, ScanPlan, Totals
from jaxsmooth.seam.scoring import DF_MARGIN
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.hardware import unroll
from jaxsmooth.support.loops import block_length
from jaxsmooth.support.numerics import ratio, without
from jaxsmooth.trees import pytree

T = TypeVar("T")
_GROUP = 4  # so many factors of a determinant cannot overflow
_MAX_PASSES = 4  # each shrinks the residuals about a thousandfold


@pytree
class OnePenalty(Model):
    penalty: Array  # 0 in its first `nullity` rows and columns, and definite in the rest
    nullity: Array

    @property
    def free(self) -> Array:
        return jnp.arange(len(self.penalty)) < self.nullity

    def spectrum(self, design: Design) -> Spectrum:
        root = stop_gradient(self.basis).root(stop_gradient(design))
        return diagonalize(root, self.penalty, self.free, type(self.basis).gram, self.basis, design)

    def problem(self, design: Design, gram: Gram | None, **fields: Any) -> "SpectralProblem":
        spectrum = self.spectrum(design) if gram is None else _spectrum_of(gram, self.penalty, self.free)
        fields["status"] = jnp.maximum(fields["status"], spectrum.status)
        return SpectralProblem(design=design, model=self, spectrum=spectrum, **fields)


def _spectrum_of(gram: Gram, penalty: Array, free: Array) -> Spectrum:
    root = gram_root(stop_gradient(gram.matrix)) if gram.root is None else gram.root
    return diagonalize(root, penalty, free, lambda matrix, along: along.T @ matrix @ along, gram.matrix)


def _sum_directions(start: tuple, lam: Array, *columns: Array) -> tuple[Array, ...]:
    """Add each eigenvalue's and effect's terms to the totals. Unlike a sum, a loop leaves the lanes to λ."""

    def add(sums: tuple, group: list[Array]) -> tuple[tuple, None]:
        rss, df, penalized_rss, exponent, product = sums
        for eigenvalue, effect in zip(*group, strict=True):
            share = 1 / (eigenvalue + lam)
            rss, penalized_rss = rss + effect * (lam * share) ** 2, penalized_rss + effect * (lam * share)
            df, product = df + eigenvalue * share, product * (1 + eigenvalue * (1 / lam))
        product, more = _normalized(product)
        return (rss, df, penalized_rss, exponent + more, product), None

    groups = [jnp.pad(values, (0, -len(values) % _GROUP)).reshape(-1, _GROUP) for values in columns]
    *sums, exponent, product = jax.lax.scan(add, (*start, jnp.ones(())), groups, unroll=unroll(16))[0]
    return *sums, jnp.log(product) + math.log(2) * exponent


def _normalized(product: Array) -> tuple[Array, Array]:
    """m in [1, 2) and e with m 2ᵉ = product ≥ 1. It is exact, and far cheaper than a logarithm or `frexp`."""
    biased = stop_gradient(product).view("int64") >> 52
    return product * ((2046 - biased) << 52).view(float), biased.astype("int32") - 1023.0


class Response(NamedTuple):
    """`Residuals` along the directions, and what follows from them."""

    pilot: Array
    products: Array
    squares: Array
    floor: Array  # the RSS at λ = 0
    effects: Array  # what each penalised direction adds to the RSS at λ = ∞


@pytree
class SpectralProblem(BasisProblem):
    model: OnePenalty
    spectrum: Spectrum
    log_det_shift: Array | None = None  # log|XᵀWX| under correlation, less its value without

    def respond(self, y: Array) -> Response:
        fixed = self.frozen()

        def step(sums: Residuals, _: Array) -> tuple[Array, Array]:
            # The pilot takes only what dominates, since a weak direction's large coefficient costs digits.
            move = ratio(sums.products, fixed.spectrum.eigenvalues)
            large = fixed.spectrum.stable & (move * sums.products > 1e-7 * sums.squares)
            return jnp.where(large, move, 0), fixed._response(sums).floor < 1e-4 * sums.squares

        return self._response(self._refined(y, step, jnp.arange(_MAX_PASSES)))

    def respond_to(self, gram: Gram, sums: Residuals) -> Response:
        directions, eigenvalues = self.spectrum[:2]
        along = stop_gradient(sums.products + gram.times(sums.pilot)[0]) @ directions
        pilot = jnp.where(self.spectrum.stable, ratio(along, eigenvalues), 0)
        return self._response(self._along_directions(pilot, sums.about(directions @ pilot, gram)))

    def _sums(self, y: Array, pilot: Array | None) -> Residuals:
        theta = None if pilot is None else self.spectrum.directions @ pilot
        sums = residual_sums(self.basis, self.design, y, theta)
        return self._along_directions(sums.pilot if pilot is None else pilot, sums)

    def _along_directions(self, pilot: Array, sums: Residuals) -> Residuals:
        products = sums.products @ self.spectrum.directions
        return Residuals(pilot, without(products, ~(self.spectrum.eigenvalues > 0)), sums.squares)

    def _response(self, sums: Residuals) -> Response:
        (pilot, products, squares), spectrum = stop_gradient(sums), self.spectrum
        inverse = ratio(1.0, spectrum.eigenvalues)
        floor = jnp.maximum(squares - products**2 @ inverse, 0)
        floor = jnp.where(spectrum.limits[1] < self.design.n, floor, 0)
        effects = jnp.where(spectrum.free, 0, (products + spectrum.eigenvalues * pilot) ** 2 * inverse)
        return Response(*sums, floor, effects)

    def _finite(self, lam: Array) -> Array:
        """λ kept from 0 and ∞, by less than rounding can show."""
        return jnp.minimum(lam + self.spectrum.extremes[0] * 1e-20, self.spectrum.extremes[1] * 1e20)

    def _differentiable(self, value: T, definition: Callable[..., T], *args: Array) -> T:
        return with_derivatives(value, definition, self, *args) if self.spectrum.matrices else value

    def _whitener(self, lam: Array) -> Array:
        """S with SSᵀ = (BᵀWB + λP)⁻¹."""
        gram, penalty = self.spectrum.matrices
        return linalg.whitener(gram + lam * penalty)

    def totals(self, value: Array) -> Totals:
        lam, floor, spectrum = self._finite(value), self.response.floor, self.spectrum
        start = floor, spectrum.limits[0], floor, jnp.where(value == 0, jnp.inf, 0.0)
        sums = _sum_directions(
            start, lam, jnp.where(spectrum.free, 0, spectrum.eigenvalues), self.response.effects
        )
        rss, df, penalized_rss, log_det = self._differentiable(sums, SpectralProblem._defined_totals, lam)
        shift = 0 if self.log_det_shift is None else self.log_det_shift
        return Totals(rss, df, penalized_rss, log_det + shift)

    def _defined_totals(self, lam: Array) -> tuple[Array, Array, Array, Array]:
        gram, penalty = self.spectrum.matrices
        pilot, products, squares, *_ = self.response
        whitener, coef = self._whitener(lam), self._defined_coef(lam)
        step = whitener @ ((products - lam * (penalty @ pilot)) @ whitener)
        rss = squares - 2 * step @ products + step @ gram @ step

        # A change in the penalty can turn its null space.
        free, held = jnp.diag(self.spectrum.free * 1.0), jnp.diag(~self.spectrum.free * 1.0)
        block = held @ penalty @ held + free
        null = free - linalg.solve(block, held @ penalty @ free)
        log_det = -2 * jnp.sum(jnp.log(jnp.diag(whitener))) - jnp.trace(held) * jnp.log(lam)
        log_det -= linalg.log_det(block) + linalg.log_det(null.T @ gram @ null + held)
        return rss, jnp.sum(whitener * (gram @ whitener)), rss + lam * (coef @ penalty @ coef), log_det

    def _defined_coef(self, lam: Array) -> Array:
        whitener, gram = self._whitener(lam), self.spectrum.matrices[0]
        return whitener @ ((self.response.products + gram @ self.response.pilot) @ whitener)

    def _variances(self, lam: Array) -> Array:
        return 1 / (self.spectrum.eigenvalues + jnp.where(self.spectrum.free, 0, lam))

    def _coef(self, lam: Array) -> Array:
        coef = self.response.products + self.spectrum.eigenvalues * self.response.pilot
        coef *= self._variances(lam)
        return self._differentiable(coef, SpectralProblem._defined_coef, lam)

    def theta(self, value: Array) -> Array:
        return self.spectrum.directions @ self._coef(self._finite(value))

    def _penalty_times(self, value: Array, thetas: Array) -> Array:
        return self._finite(value) * (self.model.penalty @ thetas)

    def with_covariance(self, use: Use, value: Array, *arrays: Array, at_data: bool = False) -> Array:
        # The directions do not depend on λ, so a grid shares all the work on them.
        lam = self._finite(value)
        variances = jnp.where(at_data & (self.spectrum.eigenvalues == 0), 0, self._variances(lam))

        def defined(self: SpectralProblem, lam: Array, *arrays: Array) -> Array:
            directions = self.spectrum.directions @ self._whitener(lam)
            return use(self, directions, jnp.ones(len(directions)), *arrays)

        result = use(self, self.spectrum.directions, variances, *arrays)
        return self._differentiable(result, defined, lam, *arrays)

    def correlated(self, design: Design) -> Self:
        # Along the present directions the new BᵀWB is well conditioned, so it is safe to form.
        old, (plain, penalty) = self.spectrum, self.spectrum.matrices
        gram, informed = correlated_gram(self.basis, design, old.directions), old.eigenvalues > 0
        new = _spectrum_of(Gram(without(gram, ~jnp.outer(informed, informed))), penalty, old.free)
        free = jnp.outer(old.free, old.free)
        before, after = (linalg.log_det(jnp.where(free, g, jnp.eye(len(g)))) for g in (plain, gram))
        spectrum = new._replace(directions=old.directions @ new.directions)
        return replace(self, design=design, spectrum=spectrum, log_det_shift=after - before)

    def df_limits(self) -> tuple[Array, Array]:
        return self.spectrum.limits[0], self.spectrum.limits[1]

    def log_span(self) -> tuple[Array, Array]:
        return jnp.log(self.spectrum.extremes[0] * DF_MARGIN), jnp.log(self.spectrum.extremes[1] / DF_MARGIN)

    def frozen(self) -> Self:
        fixed = stop_gradient(self)
        return replace(fixed, spectrum=fixed.spectrum._replace(matrices=()))

    def misfits(self) -> Array | None:
        roughest = self.curve(self.spectrum.extremes[0])
        return misfits(self, roughest, self.spectrum.limits[1], jnp.sum(self.response.effects))

    def _df(self, value: Array) -> Array:
        return self.spectrum.eigenvalues @ self._variances(self._finite(value))

    @property
    def scan_plan(self) -> ScanPlan:
        return ScanPlan(totals_block=block_length(8), lanes=4, rough_df=self._df)
