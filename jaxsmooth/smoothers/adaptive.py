"""A spline whose penalty varies along x."""

from dataclasses import replace
from types import ModuleType
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import penalty
from jaxsmooth.engines.penalized.joint import SeveralPenalties
from jaxsmooth.engines.penalized.model import Placed
from jaxsmooth.engines.penalized.penalties import Diagonal
from jaxsmooth.seam import Design, Problem
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.several import ManyPenalties, as_field, unstack
from jaxsmooth.support.checks import require_count
from jaxsmooth.support.levels import level_quantiles, levels_inside
from jaxsmooth.trees import pytree, static, traced


@pytree
class AdaptiveSpline(ManyPenalties):
    """A cubic spline with the penalty ∫λ(x)f″(x)², for curves that are rough here and flat there.

    λ(x) blends a few values that lie evenly among the knots: see `jaxsmooth.penalty.adaptive`.

    Attributes:
        lam: Those values from left to right, or None to have them chosen.
        knots: Interior knots, or their count, as for `PSpline`. For m distinct x the default count is
            16∛m, but at most m/4 + 4 and 400. So that shapes stay static, `fit.smoother.knots` then ends
            with spare knots at the upper bound, which change nothing.
        bounds: The ends of the basis. The default is the range of x.
        penalties: The number of values of λ, at least 3.
    """

    lam: Any = traced(default=None, ndim=0)
    knots: Any = traced(default=None, ndim=1, unit="position")
    bounds: Any = traced(default=None, ndim=1, unit="position")
    penalties: int = static(default=5)
    max_deriv: ClassVar[int] = 3

    def __post_init__(self) -> None:
        require_count(self.penalties, "penalties", 3, penalty.MAX_ADAPTIVE)
        object.__setattr__(self, "lam", as_field(self.lam))
        object.__setattr__(self, "knots", PSpline(knots=self.knots).knots)

    @property
    def lams(self) -> list[Any]:
        return unstack(self.lam, self.penalties)

    @property
    def _spline(self) -> PSpline:
        return PSpline(knots=self.knots, bounds=self.bounds)

    @property
    def has_fixed_basis(self) -> bool:
        return self._spline.has_fixed_basis

    def with_fixed_basis(self) -> Self:
        if self.knots is None:
            raise ValueError("A stream's size is not known in advance. Give AdaptiveSpline `knots`.")
        return replace(self, knots=self._spline.with_fixed_basis().knots)

    def prepare(self, design: Design) -> Problem:
        spline, status = self._spline.with_knots(design)
        if self.knots is None:
            spline = replace(spline, knots=_default_knots(design, spline.bounds))
        return self._placed(spline, status).problem(design)

    def fixed_model(self, origin: Array) -> Placed:
        return self._placed(*self._spline.with_knots(None))

    def _placed(self, spline: PSpline, status: Array) -> Placed:
        pieces = spline.model().basis
        # The penalised unknowns are f″ at the knots and bounds. Among coinciding knots some are idle.
        weights = penalty.adaptive_weights(spline.knots, spline.bounds, self.penalties)
        idle = weights.sum(0) == 0
        weights = jnp.pad(jnp.where(idle[None], jnp.max(stop_gradient(weights)), weights), ((0, 0), (2, 0)))
        penalties = Diagonal(free=jnp.arange(pieces.size) < 2, weights=weights)
        model = SeveralPenalties.of(self.lams, basis=pieces, penalties=penalties)
        return Placed(replace(self, knots=spline.knots, bounds=spline.bounds), status, model)


def _knot_count(xp: ModuleType, distinct: Array | int) -> Array:
    return xp.minimum(xp.minimum(xp.round(16 * xp.cbrt(distinct * 1.0)).astype(int), distinct // 4 + 4), 400)


def _default_knots(design: Design, bounds: Array) -> Array:
    """Quantiles of the distinct x inside the bounds, then spares, since their count is traced."""
    levels, inside = levels_inside(design.levels, *bounds)
    count, slots = _knot_count(jnp, inside), int(_knot_count(np, len(levels)))
    knots = level_quantiles(levels, jnp.maximum(inside, 1), count, slots)
    return jnp.where((jnp.arange(slots) < count) & (inside > 1), knots, bounds[1])
