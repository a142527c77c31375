"""Errors that a family describes: what `family` and `offset` stand for."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from jax import Array

from jaxsmooth.core.pooling import Batches
from jaxsmooth.core.read import map_curves
from jaxsmooth.core.tuning import Tuning
from jaxsmooth.errors.model import ErrorModel, Findings, Solution
from jaxsmooth.families.family import Family
from jaxsmooth.families.implicit import Solved
from jaxsmooth.families.problem import LaplaceProblem
from jaxsmooth.families.quasi import Quasi, clear_excess
from jaxsmooth.families.tuning import started, tune
from jaxsmooth.inputs.arrays import as_batch, as_floats, as_setting, may_hold, namespace, read_rows
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.observations import Observations
from jaxsmooth.seam import Smoother
from jaxsmooth.search import Choice
from jaxsmooth.search.criteria import CRITERIA
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.smoothers.smoothing_spline import SmoothingSpline
from jaxsmooth.support.checks import require
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.text import in_curves, value_range
from jaxsmooth.trees import map_fields, pytree, traced


@pytree
class UnderFamily(ErrorModel):
    family: Family = traced(ndim=0)
    offset: Any = traced(default=None, ndim=1)

    def check(self, smoother: Smoother, tuning: Tuning) -> Self:
        if not isinstance(smoother, BasisSmoother | SmoothingSpline):
            raise ValueError(
                f"A `family` needs a penalised smoother, and {type(smoother).__name__} is not one. "
                "Use SmoothingSpline() or PSpline()."
            )
        if tuning.criterion is not CRITERIA["reml"]:
            raise ValueError(
                "Under a `family`, λ maximises the marginal likelihood, which is REML. Leave `criterion` out."
            )

        def read(name: str, value: Any, _: int) -> Any:
            value = as_setting(value, name)
            require((value > 0) & (value < np.inf), value, name, "It must be finite and above 0, or None.")
            return value

        offset = None if self.offset is None else as_floats(self.offset, "offset")
        return replace(self, family=map_fields(read, self.family), offset=offset)

    def screen(self, rows: Observations) -> tuple[Self, Observations]:
        if rows.noise.known:
            raise ValueError("A `family` sets the variance of y, so `sigma` has no meaning. Use `weights`.")
        y, offset = rows.y, self.offset
        xp = namespace((rows, offset))
        idle = ~xp.isfinite(y) if rows.weights is None else ~xp.isfinite(y) | ~(rows.weights > 0)
        require(self.family.admits(y) | idle, y, "y", self.family.valid)
        if offset is None:
            return self, rows
        offset = read_rows(offset if offset.ndim else xp.full(len(rows.x), offset), "offset", len(rows.x))
        y, wide, idle = _broadcast(xp, y, offset, idle)
        require(~xp.isinf(wide) | idle, wide, "offset", "Set y to NaN in a row with no exposure.")
        if may_hold(np.isnan, offset):
            rows = replace(rows, y=xp.where(xp.isnan(wide), np.nan, y))
        return replace(self, offset=offset.copy()), rows

    def laid_out(self, batches: Batches, layouts: tuple[Layout, ...]) -> Self:
        if self.offset is None:
            return self
        own = zip(self.offset, batches, layouts, strict=True)
        return replace(self, offset=tuple(layout.arrange(rows, b.y.shape[-1]) for rows, b, layout in own))

    def _problems(self, batches: Batches) -> tuple[LaplaceProblem, ...]:
        def problem(batch: Any, offset: Any) -> LaplaceProblem:
            family = map_fields(lambda _, value, own: as_batch(value, own, batch.status.ndim), self.family)
            return started(LaplaceProblem.of(batch, family, offset))

        return tuple(map(problem, batches, self.offset or [None] * len(batches)))

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        return [Solution(*tuned) for tuned in tune(self._problems(batches), tuning)]  # type: ignore[arg-type]


def _broadcast(xp: Any, y: Any, offset: Any, idle: Any) -> list:
    try:
        return xp.broadcast_arrays(y, offset, idle)
    except ValueError as error:
        raise ValueError(
            f"`offset` has shape {offset.shape}, and `y` {y.shape}. Give one offset, or one per curve."
        ) from error


@pytree
class DefaultUnderFamily(UnderFamily):
    """For a smoothing spline with no options, under a family with no parameter for its variance.

    With a knot at every x, the spline would follow any further noise, as far as to interpolate. So where
    neighbouring rows clearly show some, λ is chosen with the dispersion left free.
    """

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        (problem,) = self._problems(batches)
        excess = _excess(problem)
        if not may_hold(lambda excess: excess > 1, excess):
            return [Solution(*tune((problem,), tuning)[0])]  # type: ignore[arg-type]
        quasi = started(replace(problem, family=Quasi(family=problem.family, excess=excess)))
        ((free, choice),) = tune((quasi,), tuning)
        solved, choice, scale = _textbook(free.solved, choice)
        return [Solution(replace(problem, solved=solved), choice, _Findings(scale=scale))]  # type: ignore[arg-type]


@compiled(work=lambda problem: problem.status.size * problem.y.shape[-1])
def _excess(problem: LaplaceProblem) -> Array:
    return map_curves(lambda curve: clear_excess(curve.family, curve.frozen().rows), problem)


@compiled(work=lambda *_: 0)
def _textbook(solved: Solved, choice: Choice) -> tuple[Solved, Choice, Array]:
    """The same curve under the plain family, where λ takes in the dispersion."""
    scale = namespace(solved).exp(solved.logs[..., 0])
    path = choice.path._replace(values=choice.path.values * scale[..., None])
    return (
        solved._replace(logs=solved.logs[..., :0]),
        choice._replace(value=choice.value * scale, path=path),
        scale,
    )


@pytree
class _Findings(Findings):
    scale: Array

    def summary(self) -> list[str]:
        found = np.asarray(self.scale) > 1.001
        if not found.any():
            return []
        scale = value_range(np.asarray(self.scale)[found], ".3g")
        return [f"errors    {in_curves(found)}λ allows for a variance {scale} times the family's"]
