"""Penalised splines."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import basis
from jaxsmooth.engines.bases.basis import Basis
from jaxsmooth.engines.bases.pieces import Pieces
from jaxsmooth.engines.bases.products import Spline
from jaxsmooth.engines.penalized import banded
from jaxsmooth.engines.penalized.model import Placed
from jaxsmooth.engines.penalized.spectral import OnePenalty
from jaxsmooth.engines.penalized.spectrum import Spectrum
from jaxsmooth.seam import Design, Problem
from jaxsmooth.smoothers import shapes
from jaxsmooth.smoothers.terms.term import Block, Term
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support import checks
from jaxsmooth.support.levels import level_quantiles, levels_inside
from jaxsmooth.support.numerics import EPS
from jaxsmooth.trees import Count, pytree, static, traced

_FIRST_KNOTS, _MOST_KNOTS = Count(30), 500
_FEWER_KNOTS = "Use fewer `knots`, or SmoothingSpline(), which has a knot at every x."
_PENALTIES = {"bspline": ("derivative", "difference"), "truncated": ("ridge", "derivative")}


@pytree
class PSpline(Term):
    """A spline on a fixed set of knots with a roughness penalty: L = B(BᵀWB + λP)⁻¹BᵀW.

    It continues as a straight line beyond its bounds.

    Attributes:
        lam: λ ≥ 0, in the units of x, or None to have it chosen.
        knots: Interior knots, or their count. A count places them at quantiles of the distinct x. The
            default is 30, and more where the residuals of a tuned fit show that they are needed.
        bounds: The ends of the basis. The default is the range of x.
        degree: The degree of the polynomial pieces.
        basis: `"bspline"`, or `"truncated"` for the columns 1, x, …, (x − κⱼ)₊ᵈᵉᵍʳᵉᵉ.
        penalty: `"derivative"` is ∫(f⁽ᵒʳᵈᵉʳ⁾)², the default for B-splines. `"difference"` is Eilers
            and Marx's, on a count of equally spaced knots. `"ridge"` sums the squared knot
            coefficients, and is the default for the truncated basis.
        order: The derivative or difference to penalise. The default is min(2, degree).
        period: Makes the curve and its derivatives repeat. `bounds` then span one period, and the knots
            lie inside it. A count spaces them equally, by default from min x, so that the fit is smooth
            in the period. An array without `bounds` is taken modulo the period, beside a knot at 0.
        shape: `"increasing"`, `"decreasing"`, `"convex"`, `"concave"`, or a pair of them. It holds at every
            x. REML and `df` set λ as if it were not there, and other criteria judge the constrained fit.
    """

    lam: Any = traced(default=None, ndim=0)
    knots: Any = traced(default=None, ndim=1, unit="position")
    bounds: Any = traced(default=None, ndim=1, unit="position")
    degree: int = static(default=3)
    basis: str = static(default="bspline")
    penalty: str | None = static(default=None)
    order: int | None = static(default=None)
    period: Any = traced(default=None, ndim=0, unit="length")
    shape: Any = static(default=None)

    def __post_init__(self) -> None:
        if isinstance(self.knots, int | float | np.number) and not isinstance(self.knots, Count):
            checks.require_count(self.knots, "knots", 0, checks.MAX_BASIS_SIZE, _FEWER_KNOTS)
            object.__setattr__(self, "knots", Count(self.knots))
        checks.require_count(self.degree, "degree", 0, checks.MAX_DEGREE)
        shapes.check(self.shape, self.degree, self.period is not None)
        if isinstance(self.shape, list):
            object.__setattr__(self, "shape", tuple(self.shape))
        checks.require_name(self.basis, "basis", _PENALTIES)
        checks.require_name(self._penalty, "penalty", ("derivative", "difference", "ridge"))
        if self._penalty not in _PENALTIES[self.basis]:
            suited = next(name for name, known in _PENALTIES.items() if self._penalty in known)
            raise ValueError(f'penalty="{self._penalty}" needs basis="{suited}". Change one of the two.')
        if self._penalty == "difference" and not isinstance(self._knots, Count):
            raise ValueError('penalty="difference" needs equal spacing. Give `knots` as a count.')
        if self.period is not None and (self.basis != "bspline" or self._order > self.degree):
            raise ValueError(
                '`period` needs basis="bspline", and an `order` of at most `degree`. Change those.'
            )
        if self.order is not None:
            checks.require_count(self.order, "order", 0, checks.MAX_DEGREE)
            if self._penalty == "ridge":
                raise ValueError('penalty="ridge" has no `order`. Leave it out, or use penalty="derivative".')
            if self._penalty == "derivative" and self.order > self.degree:
                raise ValueError(
                    f"`order` {self.order} is above `degree` {self.degree}, so the penalty is 0. Lower it."
                )

    @property
    def _knots(self) -> Any:
        return _FIRST_KNOTS if self.knots is None else self.knots

    @property
    def _penalty(self) -> str:
        return _PENALTIES[self.basis][0] if self.penalty is None else self.penalty

    @property
    def _order(self) -> int:
        if self._penalty == "ridge":
            return self.degree + 1
        return min(2, self.degree) if self.order is None else self.order

    @property
    def max_deriv(self) -> int:
        return self.degree

    def period_of(self, column: int) -> Any:
        return self.period

    @property
    def shapes(self) -> tuple[str, ...]:
        return shapes.names_of(self.shape)

    def constraints(self, basis: Any) -> Array:
        if isinstance(basis, Spline):
            return shapes.constraints(self.shape, basis.pieces) @ basis.directions
        return shapes.constraints(self.shape, basis)

    @property
    def size(self) -> int:
        """The number of basis functions."""
        count = self._knots if isinstance(self._knots, Count) else self._knots.shape[-1]
        return count + 1 + self.degree * (self.period is None)

    @property
    def nullity(self) -> int:
        """How many of them the penalty leaves free."""
        return self._order if self.period is None else min(self._order, 1)

    def finer(self, column: int, distinct: int) -> list["PSpline"]:
        most = min(distinct // 4, _MOST_KNOTS)
        if self.knots is not None or self.lam is not None or most <= _FIRST_KNOTS:
            return []
        doubled = [count for count in (60, 120, 240) if 1.25 * count < most]
        return [replace(self, knots=count) for count in (*doubled, most)]

    def prepare(self, design: Design) -> Problem:
        return self._placed(design).problem(design)

    def fixed_model(self, origin: Array) -> Placed:
        return self._placed(None)

    def _placed(self, design: Design | None) -> Placed:
        spline, status = self.with_knots(design)
        return Placed(spline, status, spline.model())

    def prepare_alone(self, design: Design, y: Array) -> Problem | None:
        fits_band = self.period is None and not self.shape and 1 <= self._order <= self.degree <= 3
        if not (fits_band and self.size <= min(banded.MAX_SIZE, len(y) // 2)):
            return None
        placed: Any = self._placed(design)
        band = banded.difference_band if self._penalty == "difference" else banded.derivative_band
        return banded.banded_problem(placed, design, y, band(placed.model.basis))

    @property
    def penalizes_constant(self) -> bool:
        return self.nullity == 0

    def block(self, design: Design) -> Block:
        spline, status = self.with_knots(design)
        model = spline.model()
        return spline._block(status, model.basis, model.spectrum(design))

    def fixed_block(self, origin: Array) -> Block:
        return self.integrated_block(None)

    def integrated_block(self, design: Design | None) -> Block:
        """The block whose `gram` holds integrals over the bounds. Any design only places the knots."""
        spline, status = self.with_knots(design)
        model = spline.model()
        moved, nodes = Spline.along(model.basis, jnp.eye(model.basis.size)).quadrature()
        block = spline._block(status, model.basis, replace(model, basis=moved).spectrum(nodes))
        idle = jnp.diag(block.gram) == 0  # among coinciding knots: any penalty holds such an unknown at 0
        return block._replace(gram=block.gram + jnp.diag(idle))

    def _block(self, status: Array, functions: Basis, spectrum: Spectrum) -> Block:
        (gram, penalty), directions = spectrum.matrices, spectrum.directions
        scale = jnp.ones(len(gram)).at[0].set(1 / directions[0, 0] if self.nullity else 1)
        combined, gram = Spline.along(functions, directions * scale[None]), gram * jnp.outer(scale, scale)
        weights, changes = ~spectrum.free[None] * 1.0, (penalty - stop_gradient(penalty))[None]
        return Block(self, worst(status, spectrum.status), combined, gram, spectrum.free, weights, changes)

    def with_fixed_basis(self) -> "PSpline":
        self._check_shapes()
        knots, bounds = self._given_knots()
        if bounds is None:
            raise ValueError("A stream's range is not known in advance. Give every spline `bounds`.")
        if isinstance(knots, Count) and self._penalty != "difference":
            knots = basis.even_sequence(knots, bounds, 0)[1:-1]
        return replace(self, knots=knots, bounds=bounds)

    def _check_shapes(self) -> None:
        checks.require_pair(self.bounds)
        checks.require_basis_size(self.size, _FEWER_KNOTS)

    def _given_knots(self) -> tuple[Any, Any]:
        """The knots and bounds, as far as they need no data."""
        if self.bounds is None and self.period is not None and not isinstance(self._knots, Count):
            return jnp.sort(self.knots % self.period), jnp.stack([0, self.period])
        return self._knots, self.bounds

    @property
    def has_fixed_basis(self) -> bool:
        if not isinstance(self._knots, Count):
            return self.bounds is not None or self.period is not None
        return self.bounds is not None and (self._penalty == "difference" or self.period is not None)

    def with_knots(self, design: Design | None) -> tuple["PSpline", Array]:
        """The spline with its knots and bounds filled in, and their status. A fixed basis needs no design."""
        self._check_shapes()
        (knots, bounds), period, too_few = self._given_knots(), self.period, jnp.array(False)
        if design is not None:
            levels, count = design.levels, design.level_count
            too_few = count < (2 if bounds is None or period is not None else max(self._order, 1))
            if bounds is None:
                bounds = jnp.stack([levels[0], levels[count - 1] if period is None else levels[0] + period])
        lower, upper = bounds
        status = flag(~(jnp.isfinite(upper - lower) & (lower < upper)), Status.BAD_BOUNDS)

        if not isinstance(knots, Count):
            ascending = jnp.all(jnp.diff(basis.knot_sequence(knots, bounds, 0)) >= 0)
            status = jnp.maximum(status, flag(~ascending, Status.BAD_KNOTS))
        elif self._penalty != "difference" and period is not None:
            knots = basis.even_sequence(knots, bounds, 0)[1:-1]
        elif self._penalty != "difference":
            knots = level_quantiles(levels, count, knots)
            knots = knots if self.bounds is None else _keep_inside(knots, levels, bounds)
        if period is not None:
            spans = jnp.abs(upper - lower - period) <= 8 * EPS * jnp.max(jnp.abs(bounds))
            status = jnp.maximum(status, flag(~(spans & (period > 0)), Status.BAD_PERIOD))
        status = jnp.maximum(status, flag(too_few, Status.TOO_FEW_X))
        return replace(self, knots=knots, bounds=bounds), status

    def model(self) -> OnePenalty:
        """Of a spline whose knots and bounds are filled in."""
        degree, order = self.degree, self._order
        count = self.knots if isinstance(self.knots, Count) else len(self.knots)
        size = count + degree + 1
        if order > size:
            raise ValueError(
                f"`order` {order} is above the {size} basis functions. Lower it, or add `knots`."
            )

        if self._penalty == "difference":
            sequence = basis.even_sequence(count, self.bounds, degree)
        elif self.period is None:
            sequence = basis.knot_sequence(self.knots, self.bounds, degree)
        else:
            sequence = basis.cyclic_sequence(self.knots, self.bounds, degree)
        pieces: Any = (_Truncated if self.basis == "truncated" else Pieces).build(sequence, degree, order)

        if self._penalty == "derivative":
            block = pieces.roughness()
        elif self._penalty == "difference":
            spacing = (self.bounds[1] - self.bounds[0]) / (count + 1)
            # Past one cycle, a periodic spline's differences repeat.
            counted = np.arange(size - order) <= (size if self.period is None else count)
            block = np.diag(counted * 1.0) * spacing ** (2 * min(order, degree))
        else:
            block = jnp.eye(size - order) / math.factorial(degree) ** 2
        penalty = jnp.pad(block, (order, 0))
        if self.period is not None:
            pieces = Spline.closed(pieces)
            penalty = pieces.directions.T @ penalty @ pieces.directions
        return OnePenalty(basis=pieces, penalty=penalty, nullity=jnp.array(self.nullity))


def _keep_inside(knots: Array, levels: Array, bounds: Array) -> Array:
    """Where the bounds cut off some quantiles, take those of the x inside, or failing that equal steps."""
    lower, upper = bounds
    levels_in, count = levels_inside(levels, lower, upper)
    inside = level_quantiles(levels_in, jnp.maximum(count, 1), len(knots))
    inside = jnp.where(count > 1, inside, basis.even_sequence(len(knots), bounds, 0)[1:-1])
    uncut = jnp.all((lower < knots) & (knots < upper)) & (levels[1 % len(levels)] < jnp.inf)
    return jnp.where(uncut, knots, inside)


@pytree
class _Truncated(Pieces):
    """The same splines, with coefficients reported for the truncated power basis."""

    def coefficients(self, theta: Array) -> Array:
        degree, lower = self.degree, self.breaks[0]
        taylor = [(self.to_bspline(k) @ theta)[0] / math.factorial(k) for k in range(degree + 1)]
        orders = range(degree + 1)
        powers = [sum(math.comb(k, j) * (-lower) ** (k - j) * taylor[k] for k in orders[j:]) for j in orders]
        jumps = self.to_bspline(degree + 1) @ theta / math.factorial(degree)
        return jnp.concatenate([jnp.stack(powers), jumps])
