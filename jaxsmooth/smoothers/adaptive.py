"""A spline whose penalty varies along x."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import penalty
from jaxsmooth.checks import require_count
from jaxsmooth.engines.penalized.joint import JointProblem, rooted_sums
from jaxsmooth.engines.penalized.penalties import Diagonal
from jaxsmooth.levels import level_quantiles, levels_inside
from jaxsmooth.seam import Design
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.several import ManyPenalties, as_field, refill, unstack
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

    def __post_init__(self) -> None:
        require_count(self.penalties, "penalties", 3, penalty.MAX_ADAPTIVE)
        object.__setattr__(self, "lam", as_field(self.lam))
        object.__setattr__(self, "knots", PSpline(knots=self.knots).knots)

    @property
    def lams(self) -> list[Any]:
        return unstack(self.lam, self.penalties)

    def with_lams(self, lams: Iterator[Any]) -> Self:
        return refill(self, lams)

    @property
    def max_deriv(self) -> int:
        return 3

    def prepare(self, design: Design) -> JointProblem:
        spline = PSpline(knots=0 if self.knots is None else self.knots, bounds=self.bounds)
        spline, status = spline.place(design)
        if self.knots is None:
            spline = dataclasses.replace(spline, knots=_default_knots(design, spline.bounds))
        pieces = spline.build()[0]
        # The penalised unknowns are f″ at the knots and bounds. Among coinciding knots some are idle.
        weights = penalty.adaptive_weights(spline.knots, spline.bounds, self.penalties)
        idle = weights.sum(0) == 0
        weights = jnp.pad(jnp.where(idle[None], jnp.max(stop_gradient(weights)), weights), ((0, 0), (2, 0)))
        return JointProblem.build(
            self.lams,
            status,
            smoother=dataclasses.replace(self, knots=spline.knots, bounds=spline.bounds),
            design=design,
            basis=pieces,
            penalties=Diagonal(free=jnp.arange(pieces.size) < 2, weights=weights),
            **rooted_sums(pieces, design),
        )


def _knot_count(xp: Any, distinct: Any) -> Any:
    return xp.minimum(xp.minimum(xp.round(16 * xp.cbrt(distinct * 1.0)).astype(int), distinct // 4 + 4), 400)


def _default_knots(design: Design, bounds: Array) -> Array:
    """Quantiles of the distinct x inside the bounds, then spares, since their count is traced."""
    levels, inside = levels_inside(design.levels, *bounds)
    count, slots = _knot_count(jnp, inside), int(_knot_count(np, len(levels)))
    knots = level_quantiles(levels, jnp.maximum(inside, 1), count, slots)
    return jnp.where((jnp.arange(slots) < count) & (inside > 1), knots, bounds[1])
