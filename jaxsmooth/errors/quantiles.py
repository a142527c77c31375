"""What `family=Quantile(…)` stands for: a fit of the mean, and then rounds that improve on it.

A round calibrates the loss, chooses λ for the working response about the last curve, and minimises the loss.
That response is bounded. The loss is not, so its Laplace approximation would interpolate to reach an outlier,
or where many y are equal.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.pooling import Batches
from jaxsmooth.core.read import map_curves, read_fitted
from jaxsmooth.core.tuning import Tuning, first_cause
from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.errors.families import UnderFamily
from jaxsmooth.errors.model import ErrorModel, Findings, Solution
from jaxsmooth.errors.neighbours import Neighbours
from jaxsmooth.families.pinball import Pinball, minimize
from jaxsmooth.families.problem import working_problem
from jaxsmooth.families.quantile import Quantile, Sample, WorkingNoise, calibrated, noise_scales
from jaxsmooth.inputs.arrays import as_setting
from jaxsmooth.inputs.observations import Observations
from jaxsmooth.seam import Noise, Problem, Smoother
from jaxsmooth.seam.problem import with_y
from jaxsmooth.seam.scoring import relaxed, rounding_of, search_work
from jaxsmooth.search import Choice, Method, Newton, Scan
from jaxsmooth.search.criteria import CRITERIA
from jaxsmooth.smoothers.several import is_bare
from jaxsmooth.status import FIRST_FAILURE, Status, flag, worst
from jaxsmooth.support.checks import require
from jaxsmooth.support.numerics import ratio
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import pytree, static, traced


@pytree
class QuantileFindings(Findings):
    """The problem holds a working response and its information, in place of these."""

    level: Array
    y: Array
    weights: Array
    has_levels: bool = static()  # whether they run along the first axis

    def advice(self, status: Status) -> str | None:
        said = "The quantile did not settle. If the data have next to no noise, give `df` or fit the mean."
        return said if status == Status.NOT_CONVERGED else None


@pytree
class UnderQuantile(UnderFamily):
    family: Quantile = traced(ndim=0)
    pilot: ErrorModel  # for the fit of the mean
    has_levels: bool = static(default=False)

    def check(self, smoother: Smoother, tuning: Tuning) -> Self:
        if self.offset is not None:
            raise ValueError("A quantile takes no `offset`. Subtract it from y.")
        level = as_setting(self.family.level, "level")
        if not level.size:
            raise ValueError("Quantile has no `level`. Give one, such as 0.9, or a list of them.")
        require(_is_share(level), level, "level", "Give a share between 0 and 1: 0.9 for the 90th centile.")
        return super().check(smoother, tuning)

    def screen(self, rows: Observations) -> tuple[Self, Observations]:
        level, axes = self.family.level, max(rows.y.ndim, np.ndim(rows.weights))
        if level.ndim not in (0, 1, axes):
            raise ValueError(f"`level` has shape {level.shape}. Give one number, or a list.")
        family = Quantile(level=level.reshape(-1, *[1] * (axes - 1)) if level.ndim == 1 else level)
        return replace(self, family=family, has_levels=level.ndim > 0), super().screen(rows)[1]

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        search = Newton() if batches[0].smoother.value_shape else Scan()
        usual = Tuning(search=search, criterion=CRITERIA["reml"], method=Method("REML", "reml"))
        states = [self._start(batch, usual) for batch in batches]
        # Only the last round reads a given λ, so that a fit can be repeated from its own. A given df may be
        # far stiffer than the data, as for a baseline, and its residuals then need more rounds to settle.
        for own in [tuning] * 5 if tuning.method.by_df else [usual, usual, tuning]:
            workings, states = zip(*map(_working, batches, states), strict=True)  # type: ignore[assignment]
            tuned = own.choose(workings)
            states = [_minimize(*pair, state) for pair, state in zip(tuned, states, strict=True)]
        return list(map(self._solution, batches, tuned, states))

    def _start(self, batch: Problem, tuning: Tuning) -> "_State":
        level = self.family.level + np.zeros((1,) * batch.status.ndim)
        tamed, least = _tamed(relaxed(batch))
        ((problem, choice, findings, fitted),) = self.pilot.solve((tamed,), tuning)
        fitted = read_fitted(problem, choice.value) if fitted is None else fitted
        return _first_state(batch, level, fitted, least, findings.errors)

    def _solution(self, batch: Problem, tuned: tuple, state: "_State") -> Solution:
        rows: Any = {"y": batch.y, "weights": batch.design.weights}
        findings = QuantileFindings(level=state.level, has_levels=self.has_levels, **rows)
        problem, choice = _finish(*tuned, state)
        return Solution(problem, choice, findings)


def _is_share(level: Any) -> Any:
    return (level > 0) & (level < 1)


class _State(NamedTuple):
    level: Array
    y: Array
    inflation: Array
    least: Array  # the noise that is told from none
    fitted: Array
    residuals: Array  # about those of the fits without each row
    loss: Pinball
    noise: Noise
    settled: Array


@compiled(work=search_work)
def _tamed(batch: Problem) -> tuple[Problem, Array]:
    """The problem with its wild y drawn in, and the least noise that is told from none."""

    def one(curve: Problem) -> tuple:
        ends = Sample.of(curve.y, curve.design.weights).quantiles(0.5, 0.05, 0.95, 0.25, 0.75)
        middle, ranges = ends[0], (ends[2::2] - ends[1::2]) * np.array([2, 100])
        reach = jnp.min(ranges, where=ranges > 0, initial=jnp.inf)
        y = jnp.clip(curve.y, middle - reach, middle + reach)
        size = jnp.max(jnp.abs(y - middle), where=curve.design.weights > 0, initial=0)
        least = 1e-5 * size + 1e-12 * jnp.abs(middle) + 1e-30
        return y, curve.respond(y), rounding_of(curve.design.squares(y)), least

    y, response, rounding, least = map_curves(one, batch)
    return replace(batch, y=y, response=response, rounding=rounding), least


@compiled(work=lambda batch, *_: search_work(batch))
def _first_state(batch: Problem, *rest: Any) -> _State:
    """The quantile starts as the mean, plus a multiple of the noise."""

    def one(curve: Problem, level: Array, fitted: Array, least: Array, errors: Any) -> _State:
        live, inflation = curve.design.weights > 0, _inflation(curve, errors)
        residuals = jnp.where(live, curve.y - fitted, 0)
        median = Sample.of(residuals, curve.design.weights).quantiles(0.5)[0]
        scales = noise_scales(curve.design, residuals - median, least)
        loss, shift = calibrated(curve.design, level, residuals, scales, inflation)
        fitted = jnp.where(live, fitted + shift, 0)
        noise = WorkingNoise.of(curve.design, loss)
        return _State(level, curve.y, inflation, least, fitted, residuals - shift, loss, noise, level > 0)

    return map_curves(one, batch, *rest)


def _inflation(curve: Problem, errors: Neighbours | None) -> Array:
    """The factor by which shared errors raise the variance of a quantile. Its indicators correlate less."""
    if errors is None:
        return jnp.ones(())
    ties = curve.n / errors.copies / curve.design.level_count
    return errors.copies * (1 + (ties - 1) * errors.tied) * (1 + 1.4 * errors.rho / (1 - errors.rho))


def _response(state: _State) -> Array:
    """The working one, whose weights are the information."""
    return state.fitted + ratio(state.loss.pulls(state.y - state.fitted), state.loss.information)


@compiled(work=lambda batch, _: search_work(batch))
def _working(batch: Problem, state: _State) -> tuple[Problem, _State]:
    """The Gaussian problem about the last curve, and the state with its loss calibrated afresh."""

    def one(curve: Problem, state: _State) -> tuple[Problem, _State]:
        scales = noise_scales(curve.design, state.residuals, state.least)
        loss, _ = calibrated(curve.design, state.level, state.residuals, scales, state.inflation)
        state = state._replace(loss=loss, noise=WorkingNoise.of(curve.design, loss))
        return working_problem(curve, loss.information, _response(state), Noise(known=True)), state

    working, state = map_curves(one, batch, state)
    return replace(working, status=jnp.broadcast_to(working.status, batch.status.shape)), state


@compiled(work=lambda batch, *_: 4 * search_work(batch))
def _minimize(batch: Problem, choice: Choice, state: _State) -> _State:
    def one(curve: Any, value: Array, state: _State) -> _State:
        live, smoother = curve.design.weights > 0, curve.smoother
        known = curve.offset(curve.design.x) if isinstance(curve, AdditiveProblem) else 0.0
        if not (is_bare(smoother) or getattr(smoother, "penalizes_constant", False)):
            known += jnp.mean(state.fitted - known, where=live)  # which saves the digits of y + 1e9
        y, guess = (jnp.where(live, own - known, 0) for own in (state.y, state.fitted))
        fitted, settled = minimize(curve, value, state.loss, y, guess)
        state = state._replace(fitted=jnp.where(live, fitted + known, 0), settled=settled)
        leverage = jnp.clip(relaxed(curve).leverage(value), 0, 0.5)
        return state._replace(residuals=state.y - state.fitted + leverage * (_response(state) - state.fitted))

    return map_curves(one, batch, choice.value, state)


@compiled(work=lambda batch, *_: search_work(batch))
def _finish(batch: Problem, choice: Choice, state: _State) -> tuple[Problem, Choice]:
    """The working problem at the minimum, whose linear fit is that minimum."""

    def one(curve: Problem, choice: Choice, state: _State) -> tuple[Problem, Choice]:
        bad = flag(~_is_share(state.level), Status.BAD_PARAMETER)
        status = worst(bad, first_cause(choice.status, flag(~state.settled, Status.NOT_CONVERGED)))
        value = jnp.where(status < FIRST_FAILURE, choice.value, jnp.nan)
        problem = replace(with_y(curve, _response(state)), noise=state.noise)
        return problem, choice._replace(value=value, status=status)

    return map_curves(one, batch, choice, state)
