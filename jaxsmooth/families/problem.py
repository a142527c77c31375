"""A smoother under a family, as something to score by the Laplace approximation (Wood, JRSS B 73, 2011).

At each value, any open parameters of the family take their best values. So every search serves unchanged.
"""

import math
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import Pooled
from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.engines.penalized.model import BasisProblem
from jaxsmooth.engines.penalized.shaped import Shaped
from jaxsmooth.engines.systems.basis import BasisSystem
from jaxsmooth.engines.systems.constant import ConstantSystem
from jaxsmooth.engines.systems.spline import SplineSystem
from jaxsmooth.engines.systems.system import System
from jaxsmooth.families.dispersion import noise_of
from jaxsmooth.families.family import Family
from jaxsmooth.families.implicit import Solved, likelihood_of, solve, totals_of
from jaxsmooth.families.posterior import Posterior
from jaxsmooth.families.rows import Rows, Start
from jaxsmooth.seam import Curve, Noise, Problem, ScanPlan, Scorable, Totals
from jaxsmooth.seam.problem import with_y
from jaxsmooth.seam.scoring import relaxed, rounding_of
from jaxsmooth.search.limits import rough_df
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.loops import block_length
from jaxsmooth.trees import fields_of, filled_in, pytree, static


def working_problem(base: Problem, weights: Array, y: Array, noise: Noise) -> Problem:
    """The same rows with another y, and with other weights that are 0 only where their own are."""
    design, logs = base.design, jnp.sum(jnp.log(jnp.where(weights > 0, weights, 1)))
    design = replace(design, weights=weights, mean_weight=jnp.sum(weights) / design.n, log_weights=logs)
    problem = with_y(base.reweighted(design), y)
    return replace(
        problem, distinct_rows=base.distinct_rows, rounding=rounding_of(design.squares(y)), noise=noise
    )


@pytree
class LaplaceProblem(Scorable):
    base: Any  # the smoother's problem at the given weights, with no y
    family: Family
    y: Array
    offset: Array | None = None  # NaN where it is missing
    start: Start = filled_in()
    solved: Solved = filled_in()  # at the value of a fit
    has_one_design: bool = static(default=False)  # which the curves of a batch share
    is_frozen: bool = static(default=False)

    @classmethod
    def of(cls, problem: Problem, family: Family, offset: Array | None) -> Self:
        """For a whole batch. Each curve is then `started`."""
        known = Noise(known=True)
        base = replace(problem, y=None, response=None, noise=known)  # type: ignore[arg-type]
        own = jax.tree.leaves((problem.design, problem.smoother))
        agree = all(math.prod(leaf.shape[: problem.status.ndim]) == 1 for leaf in own)
        fields = fields_of(problem, Scorable, noise=known, has_one_design=agree and problem.status.size > 1)
        return cls(**fields, base=base, family=family, y=problem.y, offset=offset)

    def started(self) -> tuple[Start, Array]:
        """Its `start` and its status."""
        rows, family = stop_gradient(self).rows, stop_gradient(self.family)
        start = rows.start(family, self.frozen()._system(jnp.ones(())))
        positive = jnp.array([jnp.all((own > 0) & (own < jnp.inf)) for own in jax.tree.leaves(family)], bool)
        own = worst(
            flag(~jnp.isfinite(start.scale + start.level), Status.NO_MODE),
            flag(jnp.any(rows.live & ~family.admits(rows.y)), Status.BAD_RESPONSE),
            flag(~jnp.all(positive), Status.BAD_PARAMETER),
        )
        own = jnp.where(jnp.any(jnp.isinf(rows.offset)), np.int32(Status.INFINITE_DATA), own)
        return start, jnp.where(self.status > 0, self.status, own)

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.smoother.value_shape

    @property
    def is_shaped(self) -> bool:
        """If so, only its `solved` mode and its `working` problem know the constraints."""
        return isinstance(self.base, Shaped)

    @property
    def matrix_size(self) -> int:
        """The entries that one factorisation takes, of a curve or of each in a batch."""
        base = self.base
        if not isinstance(self.base, BasisProblem):
            return 8 * self.design.weights.shape[-1]
        own = jax.tree.leaves(base.sums if hasattr(base, "sums") else base.spectrum.directions)
        return 2 * sum(math.prod(leaf.shape[self.status.ndim :]) for leaf in own)

    @property
    def reml_constant(self) -> Array:
        """What the unpenalised directions add to the score, as for Gaussian errors."""
        return self.df_limits()[0] * jnp.log(self.design.mean_weight / (2 * math.pi))

    @property
    def system(self) -> System:
        return self._system(self.start.scale)

    def _system(self, scale: Array) -> System:
        if isinstance(self.base, BasisProblem):
            return BasisSystem(relaxed(self.base), scale, self.has_one_design)
        return SplineSystem(self.base, scale)

    @property
    def _held_offset(self) -> Any:
        """That which is a column of x."""
        return self.base.offset(self.design.x) if isinstance(self.base, AdditiveProblem) else 0.0

    @property
    def whole_offset(self) -> Any:
        return self._held_offset if self.offset is None else self._held_offset + self.offset

    @property
    def rows(self) -> Rows:
        return Rows(self.design, self.y, self.whole_offset)

    @property
    def posterior(self) -> Posterior:
        return Posterior(self.system, self.rows, self.start)

    # What follows from the mode, once it is `solved`.

    @property
    def fitted_family(self) -> Family:
        return self.family._with_logs(self.solved.logs)

    def eta(self) -> Array:
        """The linear predictor at every row, whatever its weight."""
        return self.system.evaluate(self.solved.unknowns) + self.whole_offset

    def working_rows(self) -> tuple[Array, Array]:
        return self.posterior.working(self.fitted_family, self.solved.unknowns)

    def _working_response(self) -> tuple[Array, Array]:
        weights, residuals = self.working_rows()
        y = self.system.evaluate(self.solved.unknowns) + self._held_offset + residuals
        return weights, jnp.where(weights > 0, y, 0)

    def working(self) -> Problem:
        """The Gaussian problem whose fit is the curve on the link's scale, without any `offset`."""
        weights, y = self._working_response()
        problem = working_problem(self.base, weights, y, noise_of(self.fitted_family, *self.working_rows()))
        return replace(problem, status=self.status)

    def curve(self, value: Array) -> Curve:
        return self.system.curve(self.solved.unknowns) or self.working().curve(value)

    def misfits(self) -> Array | None:
        """They are scaled down, since skewed residuals give them a longer tail than the normal's."""
        few = self.rows if self.start.bins is None else self.rows.others(*self.start.bins)
        system, unknowns = self.system, self.solved.unknowns
        part = system if self.start.bins is None else system.part(few.design.x)
        weights, residuals = Posterior(part, few, self.start).working(self.fitted_family, unknowns)
        sums, force = part.sums(weights), part.project(weights * residuals)
        scores = system.misfits(unknowns, sums, force, *self._working_response())
        return None if scores is None else 0.75 * scores

    def with_family_held(self) -> Self:
        none = self.solved.logs[..., :0]
        start, solved = self.start._replace(logs=none), self.solved._replace(logs=none)
        return replace(self, family=self.fitted_family, start=start, solved=solved)

    def flat(self) -> "LaplaceProblem":
        """The same rows, solved for a constant curve."""
        problem = _Flat(**fields_of(self, LaplaceProblem, start=self.start._replace(bins=None)))
        return replace(problem, solved=solve((problem,), jnp.zeros(0))[1][0])

    # The seam.

    def totals(self, value: Array) -> Totals:
        return totals_of((self,), value)

    def likelihood(self, value: Array) -> tuple[Array, Array]:
        return likelihood_of((self,), value)

    def left_out_squares(self, value: Array) -> Array:
        raise TypeError("A family has no leave-one-out squares. Use `reml`.")

    def df_limits(self) -> tuple[Array, Array]:
        return self.base.df_limits()

    def log_span(self) -> tuple[Array, Array]:
        rough, smooth = (self.system.log_span() + jnp.log(self.start.scale)).reshape(2, *self.value_shape)
        return rough, smooth

    def log_guess(self, df: Array) -> Array:
        return self.base.log_guess(df) + jnp.log(self.start.scale)

    def frozen(self) -> Self:
        return replace(stop_gradient(self), base=self.base.frozen(), is_frozen=True)

    def objection(self, value: Array) -> Array:
        return self.base.objection(value / self.start.scale)

    def advice(self, value: Array) -> Array:
        unknown = isinstance(self.base, AdditiveProblem) and self.base.unknown_variances().any()
        return flag(unknown, Status.UNKNOWN_VARIANCE)

    @property
    def scan_plan(self) -> ScanPlan:
        block = block_length(2 * self.design.weights.shape[-1] + self.matrix_size)
        cost = 8 * self.base.scan_plan.row_cost
        return ScanPlan(block=block, row_cost=cost, rough_df=self._rough_df)

    def _rough_df(self, value: Array) -> Array:
        """That at the weights of a flat curve."""
        return rough_df(with_y(self.base, jnp.zeros(self.y.shape)), value / self.start.scale)


@pytree
class _Flat(LaplaceProblem):
    value_shape = (0,)

    @property
    def system(self) -> System:
        return ConstantSystem(len(self.y))


@pytree
class LaplacePool(Pooled):
    """Curves that share one value, and the family's parameters."""

    def totals(self, value: Array) -> Totals:
        return totals_of(self.batches, value)

    def likelihood(self, value: Array) -> tuple[Array, Array]:
        return likelihood_of(self.batches, value)
