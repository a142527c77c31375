"""The cubic smoothing spline under independent errors, in O(n), from the filters in `kalman`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.sketch import in_equal_runs
from jaxsmooth.engines.state_space import kalman, sampling, spline
from jaxsmooth.engines.state_space.correlated import CorrelatedProblem
from jaxsmooth.engines.state_space.kalman import Message, Rows
from jaxsmooth.engines.state_space.spline import Frame, NaturalSpline, StateSpaceProblem, chunk_count, fold
from jaxsmooth.seam import Design, Problem, ScanPlan, Smoother
from jaxsmooth.seam.problem import SamplingError, live_squares
from jaxsmooth.seam.scoring import DF_MARGIN
from jaxsmooth.status import Status, flag
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.loops import only_if
from jaxsmooth.support.numerics import EPS, ratio
from jaxsmooth.support.programs import in_haste
from jaxsmooth.trees import fields_of, pytree, take

_RUN = 32  # rows
# The most q × stiffness at which a sketch serves. At the second, it moves log λ by about 1e-6.
_SCANNING, _REFINING = 1e-3, 2.5e-10


@pytree
class SplineCurve(NaturalSpline):
    """The posterior at any x, from the messages of the rows on either side."""

    rows: Rows  # both ways
    beyond: Message

    @jax.jit  # here and below, so that a band traces it just once
    def _beside(self, x: Array) -> tuple[tuple, Array, Rows, Message]:
        """For the row on each side of x: its place and distance, the row, and the message beyond it."""
        index = jnp.clip(jnp.searchsorted(self.x, x, side="right"), 1, len(self.x) - 1).astype("uint32")
        places = jnp.stack([self.rows.y[0].size - index, index])  # unsigned, which compiles to far less
        place = np.arange(2, dtype="uint32")[:, None], *jnp.divmod(places, self.rows.y.shape[1])[::-1]
        gaps = jnp.stack([x - self.x[index - 1], self.x[index] - x]) / self.frame.width
        return place, gaps, *take((self.rows, self.beyond), place)

    @jax.jit
    def sides(self, x: Array) -> Message:
        """What the data to the left, seen in a mirror, and to the right say about the state at x."""
        _, gaps, rows, beyond = self._beside(x)
        return beyond.observe(rows.weights, rows.y)[0].back(gaps, self.q)[0]

    def sampling_variance(self, noise: Array, x: Array, deriv: int) -> Array:
        """Of the height or the slope, where each row's y has this variance."""
        noise, inside = jnp.stack([jnp.flip(noise), noise]), self.frame.inside(x)
        spread = kalman.each_way(sampling.from_the_right, self.rows._replace(y=noise), self.q, self.beyond)
        place, gaps, rows, beyond = self._beside(inside)

        def total(m: Array, v: Array, y: Array) -> Array:
            state = _joined(beyond._replace(m=m, v=v).observe(rows.weights, y)[0].back(gaps, self.q)[0])
            return jnp.sum(
                state.v / self.frame.width if deriv else state.height((x - inside) / self.frame.width)[0]
            )

        *gains, own = jax.grad(total, (0, 1, 2))(*[jnp.zeros_like(gaps)] * 3)  # the fit is linear in those
        return jnp.sum(sampling.covariance(gains, take(spread, place), gains) + own**2 * noise[place], axis=0)

    def __call__(self, x: Array, deriv: int) -> Array:
        frame, inside = self.frame, self.frame.inside(x)
        sides = self.sides(inside)
        state = _joined(sides)
        height, slope = state.height((x - inside) / frame.width)[0], state.v
        if deriv == 0:
            return self.line[0] + (self.line[1] * frame.centred(x) + height)
        if deriv == 1:
            return (self.line[1] + slope) / frame.width

        # −λf″ is either side's pull on the slope. The side that pulls less stiffly rounds less.
        def pull(side: Message, slope: Array) -> Array:
            return side.a * side.u * (height + side.u * slope - side.m) + side.c * (slope - side.v)

        left, right = take(sides, 0), take(sides, 1)
        softer = left.a * jnp.abs(left.u) + left.c < right.a * jnp.abs(right.u) + right.c
        bend = -self.q * jnp.where(softer, pull(left, -slope), pull(right, slope)) / frame.width**2
        return jnp.where(x == inside, bend, 0)


def _joined(sides: Message) -> Message:
    return take(sides, 1).join(take(sides, 0).mirrored())


@pytree
class SplineProblem(StateSpaceProblem):
    sketch: tuple | None = None  # its rows, constant and stiffness

    @property
    def _rows(self) -> Rows:
        rows = Rows(self.gaps, self.weights, self.response.residuals)
        if in_haste() and len(self.design.weights) <= kalman.LARGE:  # one chunk takes a third of the code
            return Rows(*(self._unfold(part)[:, None] for part in rows))
        return rows

    def _like_rows(self, values: Array) -> Array:
        return fold(values, self._rows.y.shape[1])

    def _filter(self, q: Array, run: Callable = kalman.likelihood) -> tuple[Array, Array]:
        if self.sketch is None:
            return run(self._rows, q)
        rows, constant, stiffness = self.sketch
        squares, log_det = kalman.likelihood(rows, q)
        sketched = squares + constant, log_det
        return only_if(q * stiffness > _SCANNING, lambda: kalman.likelihood(self._rows, q), sketched)

    def _scoring_filter(self, q: Array) -> tuple[Array, Array]:
        return self._filter(q, kalman.likelihood_in_lanes)

    def curve(self, value: Array) -> SplineCurve:
        q, rows = self._q(value), kalman.both_ways(self._rows)
        x, line = self.frame.inside(self.design.x), self.response.line
        return SplineCurve(
            frame=self.frame, line=line, q=q, x=x, rows=rows, beyond=kalman.from_both_sides(rows, q)
        )

    def _at_rows(self, value: Array, *own: Message) -> Message:
        """At each row, what all the other rows say, with any message of its own."""
        beyond = self.curve(value).beyond
        return take(beyond, 1).join(kalman.flip(take(beyond, 0)).mirrored(), *own)

    def fitted(self, value: Array) -> Array:
        x, frame, line = self.design.x, self.frame, self.response.line
        state = self._at_rows(value, Message(a=self._rows.weights, m=self._rows.y, c=0.0))
        height = self._unfold(state.height(self._like_rows((x - frame.inside(x)) / frame.width))[0])
        return line[0] + (line[1] * frame.centred(x) + height)

    def leverage(self, value: Array) -> Array:
        odds = self._rows.weights * self._at_rows(value).height()[1]
        return self._unfold(odds / (1 + odds))

    def left_out_squares(self, value: Array) -> Array:
        mean, variance = self._at_rows(value).height()
        exists = (self.design.level_count > 2) | (self._rows.weights * variance < 1e-3 / EPS)
        residuals = self._unfold(jnp.where(exists, self._rows.y - mean, jnp.inf))
        return live_squares(self.design.weights, residuals)

    def _variance(self, value: Array, x: Array, deriv: int) -> Array:
        inside = self.frame.inside(x)
        state = _joined(self.curve(value).sides(inside))
        return 1 / state.c if deriv else state.height((x - inside) / self.frame.width)[1]

    def sampling_error(self, value: Array, factors: Array | None) -> SamplingError:
        def variance(x: Array, deriv: int) -> Array:
            spline.require_variance(deriv)
            noise = ratio(1.0 if factors is None else factors, self.design.weights)
            return self.curve(value).sampling_variance(self._like_rows(noise), x, deriv)

        return super().sampling_error(value, factors)._replace(variance=variance)

    def correlated(self, design: Design) -> Problem:
        return CorrelatedProblem(**fields_of(self, StateSpaceProblem, design=design))

    def for_scan(self) -> Self:
        if len(self.design.weights) <= kalman.LARGE or not on_cpu():  # fewer rows would save it no steps
            return self
        x, line = self.frame.centred(self.frame.inside(self.design.x)), self.response.line
        points = in_equal_runs(
            x, self.design.weights / self.frame.weight, self.y - line[0] - line[1] * x, _RUN
        )
        x, weights, y = map(jnp.ravel, points[:3])
        rows = Rows(*(fold(part, chunk_count(len(x))) for part in (jnp.diff(x, prepend=x[:1]), weights, y)))
        return replace(self, sketch=(rows, jnp.sum(points.squares), jnp.max(points.stiffness)))

    def _for_refining(self, value: Array) -> Self:
        """One choice for all the values near the best, so that their scores lie on one smooth curve."""
        rows, constant, stiffness = self.sketch or ()
        serves = self._q(value) * stiffness < _REFINING
        return replace(self, sketch=(rows, constant, jnp.where(serves, stiffness, jnp.inf)))

    @property
    def scan_plan(self) -> ScanPlan:
        return super().scan_plan._replace(for_refining=None if self.sketch is None else self._for_refining)


def prepare(smoother: Smoother, design: Design) -> SplineProblem:
    levels, count = design.levels, design.level_count
    lower, upper = levels[0], levels[count - 1]
    width, weight = stop_gradient((upper - lower, design.mean_weight))
    weights = design.weights / weight
    frame = Frame(lower, upper, lower, width, weight)
    x = frame.inside(design.x)
    offset = weights @ frame.centred(x) / jnp.sum(weights)
    distances = frame.centred(x) - offset

    # Bounds on the trace of the prior covariance and of its inverse, by which df leaves its limits.
    steps = jnp.where(levels[1:] < jnp.inf, jnp.diff(levels) / width, 0)
    stiffness = 48 * jnp.sum(ratio(1.0, steps**3)) / jnp.min(jnp.where(weights > 0, weights, jnp.inf))
    rough = jnp.maximum(DF_MARGIN / stiffness, 1e5 * spline.LEAST_LAM)
    span = jnp.stack([rough, weights @ jnp.abs(distances) ** 3 / 3 / DF_MARGIN])
    chunks = chunk_count(len(x), design.storage.curves)
    return SplineProblem(
        smoother=smoother,
        design=design,
        status=flag(count < 2, Status.TOO_FEW_X),
        frame=frame._replace(centre=stop_gradient(lower + offset * width)),
        gaps=fold(jnp.diff(x, prepend=x[:1]) / width, chunks),
        weights=fold(weights, chunks),
        x_squares=weights @ distances**2,
        span=stop_gradient(jnp.log(span) + jnp.log(weight) + 3 * jnp.log(width)),
    )
