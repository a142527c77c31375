"""Any basis with one penalty: diagonalise the pair once, and each λ costs O(K) (Demmler–Reinsch).

Derivatives through an SVD are wrong at repeated singular values. So the directions that it finds are
held fixed, as mere coordinates, and derivatives come from a Cholesky solve in those coordinates.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.derivatives import with_derivatives
from jaxsmooth.engines.penalized.bases import (
    Basis,
    BasisCurve,
    gram_root,
    hat_diagonal,
    linked_gram,
    residual_sums,
    weighted_rows,
)
from jaxsmooth.engines.penalized.misfit import misfits
from jaxsmooth.loops import block_length, when
from jaxsmooth.numerics import ratio
from jaxsmooth.seam import Design, Problem, Smoother, Totals
from jaxsmooth.seam.problem import DF_MARGIN
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree

T = TypeVar("T")
_GROUP = 4  # so many factors of a determinant cannot overflow
_MAX_PASSES = 4  # each shrinks the residuals about a thousandfold


class Response(NamedTuple):
    """`Residuals` along the directions, and what follows from them."""

    pilot: Array
    products: Array
    squares: Array
    floor: Array  # the RSS at λ = 0
    effects: Array  # what each penalised direction adds to the RSS at λ = ∞


@pytree
class SpectralProblem(Problem):
    """In the coordinates of `directions`, BᵀWB is diag(strength) and P is diag(~free)."""

    basis: Basis
    directions: Array
    strength: Array  # 1 where free, and 0 where the data say nothing
    free: Array
    steady: Array  # directions whose values at the data come without heavy cancellation
    limits: Array  # the least and the most df
    extremes: Array  # df is linear in λ below the first, and in 1/λ above the second
    matrices: tuple[Array, Array] | None  # that pair in full, to carry derivatives; None when frozen

    def respond(self, y: Array) -> Response:
        fixed, fixed_y = stop_gradient((self, y))

        def refine(response: Response) -> Response:
            # The pilot takes only what dominates, since a weak direction's large coefficient costs digits.
            pilot, products, squares, *_ = response
            step = products * fixed._inverse
            large = fixed.steady & (step * products > 1e-7 * squares)
            return fixed._response(fixed_y, pilot + jnp.where(large, step, 0))

        # From a `while_loop`, XLA would lift the basis's rows, and store them even if it never ran.
        def attempt(response: Response, _: None) -> tuple[Response, None]:
            return when(response.floor < 1e-4 * response.squares, refine, response), None

        response = jax.lax.scan(attempt, fixed._response(fixed_y, None), length=_MAX_PASSES)[0]
        products, squares = with_derivatives(response[1:3], SpectralProblem._sums, self, y, response.pilot)
        return response._replace(products=products, squares=squares)

    def _sums(self, y: Array, pilot: Array | None) -> tuple[Array, Array]:
        sums = residual_sums(self.basis, self.design, y, None if pilot is None else self.directions @ pilot)
        return sums.products @ self.directions, sums.squares

    def _response(self, y: Array, pilot: Array | None) -> Response:
        return self.response_from(pilot, *self._sums(y, pilot))

    def response_from(self, pilot: Array | None, products: Array, squares: Array) -> Response:
        products = jnp.where(self.strength > 0, products, 0)
        pilot = jnp.zeros_like(products) if pilot is None else pilot
        floor = jnp.maximum(squares - products**2 @ self._inverse, 0)
        effects = jnp.where(self.free, 0, (products + self.strength * pilot) ** 2 * self._inverse)
        return Response(
            pilot, products, squares, jnp.where(self.limits[1] < self.design.n, floor, 0), effects
        )

    @property
    def _inverse(self) -> Array:
        return ratio(1.0, self.strength)

    def _finite(self, lam: Array) -> Array:
        """λ kept from 0 and ∞, by less than rounding can show."""
        return jnp.minimum(lam + self.extremes[0] * 1e-20, self.extremes[1] * 1e20)

    def _differentiable(self, value: T, definition: Callable[..., T], *args: Array) -> T:
        return value if self.matrices is None else with_derivatives(value, definition, self, *args)

    def _whitener(self, lam: Array) -> Array:
        """S with SSᵀ = (BᵀWB + λP)⁻¹."""
        gram, penalty = self.matrices  # type: ignore[misc]
        return linalg.whitener(gram + lam * penalty)

    def totals(self, value: Array) -> Totals:
        lam, floor = self._finite(value), self.response.floor

        # A loop over directions, unlike a sum along them, lets the values of λ fill the vector lanes.
        def add(sums: tuple, group: list[Array]) -> tuple[tuple, None]:
            rss, df, penalized_rss, log_det = sums
            product: Any = 1.0
            for strength, effect in zip(*group, strict=True):
                share = 1 / (strength + lam)
                rss, penalized_rss = rss + effect * (lam * share) ** 2, penalized_rss + effect * (lam * share)
                df, product = df + strength * share, product * (1 + strength * (1 / lam))
            return (rss, df, penalized_rss, log_det + jnp.log(product)), None

        groups = [
            jnp.pad(values, (0, -len(values) % _GROUP)).reshape(-1, _GROUP)
            for values in (jnp.where(self.free, 0, self.strength), self.response.effects)
        ]
        start = (floor, self.limits[0], floor, jnp.where(value == 0, jnp.inf, 0.0))
        totals = Totals(*jax.lax.scan(add, start, groups)[0])
        return self._differentiable(totals, SpectralProblem._defined_totals, lam)

    def _defined_totals(self, lam: Array) -> Totals:
        gram, penalty = self.matrices  # type: ignore[misc]
        pilot, products, squares, *_ = self.response
        whitener, coef = self._whitener(lam), self._defined_coef(lam)
        step = whitener @ ((products - lam * (penalty @ pilot)) @ whitener)
        rss = squares - 2 * step @ products + step @ gram @ step

        # A change in the penalty can turn its null space.
        free, held = jnp.diag(self.free * 1.0), jnp.diag(~self.free * 1.0)
        block = held @ penalty @ held + free
        null = free - linalg.solve(block, held @ penalty @ free)
        log_det = -2 * jnp.sum(jnp.log(jnp.diag(whitener))) - jnp.trace(held) * jnp.log(lam)
        log_det -= linalg.log_det(block) + linalg.log_det(null.T @ gram @ null + held)
        return Totals(
            rss, jnp.sum(whitener * (gram @ whitener)), rss + lam * (coef @ penalty @ coef), log_det
        )

    def _defined_coef(self, lam: Array) -> Array:
        whitener = self._whitener(lam)
        gram, _ = self.matrices  # type: ignore[misc]
        return whitener @ ((self.response.products + gram @ self.response.pilot) @ whitener)

    def _variances(self, lam: Array) -> Array:
        return 1 / (self.strength + jnp.where(self.free, 0, lam))

    def curve(self, value: Array) -> BasisCurve:
        lam = self._finite(value)
        coef = (self.response.products + self.strength * self.response.pilot) * self._variances(lam)
        coef = self._differentiable(coef, SpectralProblem._defined_coef, lam)
        return BasisCurve(basis=self.basis, theta=self.directions @ coef)

    def leverage(self, value: Array) -> Array:
        lam = self._finite(value)
        variances = jnp.where(self.strength > 0, self._variances(lam), 0)
        leverage = hat_diagonal(self.basis, self.design, self.directions, variances)
        return self._differentiable(leverage, SpectralProblem._defined_leverage, lam)

    def _defined_leverage(self, lam: Array) -> Array:
        return hat_diagonal(
            self.basis, self.design, self.directions @ self._whitener(lam), jnp.ones(len(self.free))
        )

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        lam = self._finite(value)

        def defined(self: SpectralProblem, lam: Array, x: Array) -> Array:
            return self.basis.squares(
                x, self.directions @ self._whitener(lam), jnp.ones(len(self.free)), deriv
            )

        variance = self.basis.squares(x, self.directions, self._variances(lam), deriv)
        return self._differentiable(variance, defined, lam, x)

    def twiced(self, value: Array) -> Self:
        if not self.design.streamed:
            return super().twiced(value)
        lam, (pilot, products, *_) = self._finite(value), self.response
        pull = jnp.where(self.free, 0, lam) * (products + self.strength * pilot) * self._variances(lam)
        # By the normal equations, BᵀW times the residuals is λPθ.
        return dataclasses.replace(self, response=self.response._replace(products=products + pull))

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        coef = jnp.sqrt(self._variances(self._finite(value))) * jax.random.normal(key, self.strength.shape)
        return self.basis.evaluate(x, self.directions @ coef, deriv)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        lam = self._finite(value)
        inverse = jnp.diag(jnp.where(self.strength > 0, self._variances(lam), 0))
        inverse = self._differentiable(inverse, lambda self, lam: (s := self._whitener(lam)) @ s.T, lam)
        thetas = self.basis.rows(x, deriv) @ self.directions @ inverse @ self.directions.T
        return weighted_rows(self.basis, self.design, thetas)

    def correlated(self, design: Design) -> Self:
        # Along the present directions the new BᵀWB is well conditioned, so it is safe to form.
        gram, informed = linked_gram(self.basis, design, self.directions), self.strength > 0
        root = gram_root(stop_gradient(gram) * jnp.outer(informed, informed))
        plain, penalty = self.matrices  # type: ignore[misc]
        summed = dataclasses.replace(design, sums=(root, gram))
        new = diagonalize(self.smoother, summed, self.status, self.basis, penalty, jnp.sum(self.free))
        free = jnp.outer(self.free, self.free)
        old, now = (linalg.log_det(jnp.where(free, g, jnp.eye(len(g)))) for g in (plain, gram))
        return dataclasses.replace(
            self,
            design=dataclasses.replace(design, log_weights=design.log_weights - (now - old)),
            directions=self.directions @ new.directions,
            **{name: getattr(new, name) for name in ("strength", "steady", "limits", "extremes", "matrices")},
        )

    def df_limits(self) -> tuple[Array, Array]:
        return self.limits[0], self.limits[1]

    def log_span(self) -> tuple[Array, Array]:
        return jnp.log(self.extremes[0] * DF_MARGIN), jnp.log(self.extremes[1] / DF_MARGIN)

    def frozen(self) -> Self:
        return dataclasses.replace(stop_gradient(self), matrices=None)

    def misfits(self) -> Array | None:
        return misfits(self, self.curve(self.extremes[0]), self.limits[1], jnp.sum(self.response.effects))

    @property
    def totals_block_size(self) -> int:
        return block_length(8)


def _matrices(design: Design, basis: Basis, penalty: Array, along: Array) -> tuple[Array, Array]:
    gram = basis.gram(design, along) if design.sums is None else along.T @ design.sums[1] @ along
    return gram, along.T @ penalty @ along


def _graded_whitener(root: Array, penalty: Array, free: Array) -> Array:
    """S with SᵀPS = I, whose columns mix each unknown only with those that the data inform less.

    So an unknown in a knot interval without data keeps a column of exact zeros in `root` @ S.
    """
    order = jnp.argsort(jnp.where(free, -1, jnp.sum(root**2, axis=0) / jnp.diag(penalty)))
    inverse = jnp.argsort(order)
    return linalg.whitener(penalty[order][:, order])[inverse][:, inverse]


def diagonalize(
    smoother: Smoother, design: Design, status: Array, basis: Basis, penalty: Array, nullity: Array | int
) -> SpectralProblem:
    """The problem for a penalty matrix that is 0 in its first `nullity` rows and definite in the rest."""
    fixed_design, fixed_basis, fixed_penalty = stop_gradient((design, basis, penalty))
    identity = jnp.eye(len(penalty))
    free = jnp.arange(len(penalty)) < nullity
    held = ~free[:, None] & ~free[None]

    # First make the penalty the identity, then the penalised columns orthogonal to the free ones.
    root = fixed_basis.root(fixed_design) if design.sums is None else fixed_design.sums[0]
    unit = _graded_whitener(root, jnp.where(held, fixed_penalty, identity), free)
    columns = root @ unit
    norms = jnp.linalg.norm(columns, axis=0)
    # With the largest columns first, the QR algorithm finds even the smallest singular values accurately.
    ranking = jnp.argsort(jnp.where(free, -jnp.inf, -norms))
    unit, upper = unit[:, ranking], linalg.qr_upper(columns[:, ranking])
    determined = jnp.all(~free | (jnp.abs(jnp.diag(upper)) > 1e-11 * norms))

    # The nullity may be traced, so the free block stays in, decoupled and too large to mix.
    block = jnp.where(held, upper, 0)
    block += jnp.diag(free * (2 * jnp.linalg.norm(block) + 1e-150))
    singular, rotation = linalg.svd(block)
    rotation = jnp.where(held, rotation.T, identity)
    mixing = linalg.solve_triangular(jnp.where(free[:, None], upper, identity), rotation)
    directions = unit @ mixing

    # A singular value is null if it lies within the rounding error of the products that made it.
    summands = jnp.abs(root) @ (jnp.abs(unit) @ jnp.abs(mixing))
    survives = jnp.where(free, 1, singular) / jnp.linalg.norm(summands, axis=0)
    strength = jnp.where(free, 1, jnp.where(survives > 1e-12, singular**2, 0))
    shrunk = jnp.where(free, 0, strength)
    least, most, total, inverse = jnp.stack([free, strength > 0, shrunk, ratio(1.0, shrunk)]) @ jnp.ones(
        len(free)
    )
    # Reading `strength` maps the penalty's diagonal along with the design, as `with_derivatives` needs.
    diagonals = jnp.diag(strength), jnp.diag(1.0 * (~free & (strength >= 0)))
    matrices = with_derivatives(diagonals, _matrices, design, basis, penalty, directions)
    return SpectralProblem(
        smoother=smoother,
        design=design,
        status=jnp.maximum(status, flag(~determined, Status.UNDETERMINED)),
        basis=basis,
        directions=directions,
        strength=strength,
        free=free,
        steady=free | (survives > 1e-6),
        limits=jnp.stack([least, most]),
        extremes=jnp.where(total > 0, jnp.stack([1 / inverse, total]), 1),
        matrices=matrices,
    )
