"""A smoother under a family, as something to score by the Laplace approximation (Wood, JRSS B 73, 2011).

At each value, any open parameters of the family take their best values. So every search serves unchanged.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import Pooled, map_pool, total
from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.engines.penalized.model import BasisProblem
from jaxsmooth.engines.systems.basis import BasisSystem
from jaxsmooth.engines.systems.constant import ConstantSystem
from jaxsmooth.engines.systems.spline import SplineSystem
from jaxsmooth.engines.systems.system import System
from jaxsmooth.families.dispersion import noise_of
from jaxsmooth.families.family import Family
from jaxsmooth.families.marginal import Minimum, minimize
from jaxsmooth.families.posterior import Posterior
from jaxsmooth.families.rows import Rows, Start
from jaxsmooth.seam import Curve, Noise, Problem, ScanPlan, Scorable, Totals
from jaxsmooth.seam.problem import with_y
from jaxsmooth.seam.scoring import rounding_of
from jaxsmooth.search.implicit import follow_root
from jaxsmooth.search.limits import rough_df
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.derivatives import jvp_of_moving
from jaxsmooth.support.loops import block_length
from jaxsmooth.trees import fields_of, filled_in, pytree, static


class Solved(NamedTuple):
    logs: Array  # of the family's open parameters
    unknowns: Array  # at the mode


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
        bad = jnp.any(rows.live & ~family.admits(rows.y)) | ~jnp.isfinite(start.scale + start.level)
        own = worst(flag(bad, Status.BAD_RESPONSE), flag(~jnp.all(positive), Status.BAD_PARAMETER))
        own = jnp.where(jnp.any(jnp.isinf(rows.offset)), np.int32(Status.INFINITE_DATA), own)
        return start, jnp.where(self.status > 0, self.status, own)

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.smoother.value_shape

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
            return BasisSystem(self.base, scale, self.has_one_design)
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
        design = self.posterior.design(weights)
        return replace(
            with_y(self.base.reweighted(design), y),
            status=self.status,
            distinct_rows=self.distinct_rows,
            rounding=rounding_of(design.squares(y)),
            noise=noise_of(self.fitted_family, *self.working_rows()),
        )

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
        return _totals((self,), value)

    def likelihood(self, value: Array) -> tuple[Array, Array]:
        return _likelihood((self,), value)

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
        return _totals(self.batches, value)

    def likelihood(self, value: Array) -> tuple[Array, Array]:
        return _likelihood(self.batches, value)


_minimize = jax.jit(minimize)  # a search then traces it once


def solve(batches: tuple, value: Array | None) -> tuple[Minimum, tuple[Solved, ...]]:
    """The minimum for a pool, at this value or the best, and each batch's mode. They move with the data."""
    found = _minimize(tuple(batch.frozen() for batch in batches), stop_gradient(value))
    shape = batches[0].value_shape
    count = math.prod(shape)

    def at(t: Array, value: Array | None) -> tuple[Array, Array]:
        return jnp.exp(t[:count]).reshape(shape) if value is None else value, t[count:]

    def condition(t: Array, batches: tuple, unknowns: tuple, value: Array | None, pinned: Array) -> Array:
        def score(t: Array) -> Array:
            return total(batches, map_pool(_score, batches, unknowns, common=at(t, value)))

        return jnp.where(pinned, t, jax.grad(score)(t))

    t = found.t
    if value is None or batches[0].family._open:
        t = follow_root(condition, t, (batches, found.unknowns, value, found.pinned))
    return found._replace(t=t), map_pool(_following, batches, found.unknowns, common=at(t, value))


def _following(curve: LaplaceProblem, unknowns: Array, value: Array, logs: Array) -> Solved:
    return Solved(logs, _follow_mode(unknowns, curve, value, logs))


def _score(curve: LaplaceProblem, unknowns: Array, value: Array, logs: Array) -> Array:
    unknowns = _follow_mode(unknowns, curve, value, logs)
    return jnp.add(*curve.posterior.score(curve.family._with_logs(logs), value, unknowns))


@jax.custom_jvp
def _follow_mode(unknowns: Array, curve: LaplaceProblem, value: Array, logs: Array) -> Array:
    """The mode, with its derivatives of every order."""
    return unknowns


@partial(_follow_mode.defjvp, symbolic_zeros=True)
def _follow_mode_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """At the mode, where Newton's step ends does not depend on where it starts."""
    unknowns = _follow_mode(*primals)

    def step(curve: LaplaceProblem, value: Array, logs: Array) -> Array:
        return curve.posterior.newton_step(curve.family._with_logs(logs), value, unknowns)

    return unknowns, jvp_of_moving(step, primals[1:], tangents[1:])[1]


def _solved_totals(curve: LaplaceProblem, solved: Solved, value: Array) -> Totals:
    """The deviance stands for the RSS."""
    curve = replace(curve, solved=solved)
    posterior, family, system = curve.posterior, curve.fitted_family, curve.system
    df = system.factor(value, system.sums(curve.working_rows()[0])).df()
    deviance = jnp.sum(posterior.rows.each(family.deviance, posterior.eta(solved.unknowns)))
    loss, log_det = posterior.score(family, value, solved.unknowns)
    return Totals(deviance, df, loss - _gaussian_constant(curve), log_det)


def _gaussian_constant(curve: Scorable) -> Array:
    """What `reml` adds for the density of known Gaussian errors."""
    return curve.n * math.log(2 * math.pi) - curve.design.log_weights


def _totals(batches: tuple, value: Array) -> Totals:
    return total(batches, map_pool(_solved_totals, batches, solve(batches, value)[1], common=(value,)))


def _likelihood(batches: tuple, value: Array) -> tuple[Any, Any]:
    if not batches[0].is_frozen:
        return _totals(batches, value)[2:]
    # A search gets its derivatives from the expansion that the minimum has already.
    fixed, count = stop_gradient(value), value.size
    point = _minimize(stop_gradient(batches), fixed).point
    constant = total(
        batches, map_pool(lambda curve: _gaussian_constant(curve) + curve.reml_constant, batches)
    )
    change = jnp.log(jnp.where((fixed > 0) & (fixed < jnp.inf), value / fixed, 1)).ravel()
    return point.score - constant, (point.slope[:count] + point.hessian[:count, :count] @ change / 2) @ change
