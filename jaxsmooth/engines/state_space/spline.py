"""The cubic smoothing spline in O(n), from the filters in `kalman`.

They work in units in which x spans (0, 1) and the mean weight is 1, on the residuals from a line.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.export import to_ppoly
from jaxsmooth.engines.state_space import kalman
from jaxsmooth.engines.state_space.kalman import Message, Rows
from jaxsmooth.engines.state_space.sketch import RUN, sketch
from jaxsmooth.engines.state_space.wiener import draw_path
from jaxsmooth.loops import block_length, when
from jaxsmooth.numerics import EPS, clamp, ratio
from jaxsmooth.seam import Curve, Design, Problem, ScanPlan, Smoother, Totals
from jaxsmooth.seam.problem import DF_MARGIN
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree

# In those units this λ interpolates x that differ in the last bit, and still dwarfs the flat prior.
_LEAST_LAM = 1e-55
_LARGE = 16384  # rows


class Frame(NamedTuple):
    lower: Array  # the ends of the data with positive weight
    upper: Array
    centre: Array  # the weighted mean of x
    width: Array
    weight: Array

    def inside(self, x: Array) -> Array:
        return clamp(x, self.lower, self.upper)

    def centred(self, x: Array) -> Array:
        return (x - self.centre) / self.width


class Response(NamedTuple):
    line: Array  # its height at the centre, and its slope
    residuals: Array  # folded


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _chunk_count(rows: int, curves: int = 1) -> int:
    """A CPU wants few enough lanes to fit its cache, and a GPU wants few steps."""
    power = round(math.log2(rows) / 2)
    if not _on_cpu():
        return 2**power
    # One chunk takes half the arithmetic and half the compiling. Many curves fill the lanes by themselves.
    return 1 if curves >= 64 or rows <= 256 else 2 ** min(max(power - 1, 0), 9)


def _fold(values: Array, chunks: int) -> Array:
    """Rows as a (steps, chunks) array."""
    return jnp.pad(values, (0, -len(values) % chunks)).reshape(chunks, -1).T


@pytree
class SplineCurve(Curve):
    """The posterior at any x, from the messages of the rows on either side."""

    frame: Frame
    line: Array
    q: Array
    x: Array
    rows: Rows
    before: Message
    after: Message

    def sides(self, x: Array) -> tuple[Message, Message]:
        """What the data to the left, seen in a mirror, and to the right say about the state at x."""
        index = jnp.clip(jnp.searchsorted(self.x, x, side="right"), 1, len(self.x) - 1)

        def side(messages: Message, index: Array, toward: int) -> Message:
            chunk, step = jnp.divmod(index, len(self.rows.y))
            message, row = jax.tree.map(lambda part: part[step, chunk], (messages, self.rows))
            gap = toward * (x - self.x[index]) / self.frame.width
            return message.observe(row.weights, row.y)[0].back(gap, self.q)[0]

        return side(self.before, index - 1, 1), side(self.after, index, -1)

    def __call__(self, x: Array, deriv: int) -> Array:
        frame, inside = self.frame, self.frame.inside(x)
        left, right = self.sides(inside)
        state = right.join(left.mirrored())
        height, slope = state.height((x - inside) / frame.width)[0], state.v
        if deriv == 0:
            return self.line[0] + (self.line[1] * frame.centred(x) + height)
        if deriv == 1:
            return (self.line[1] + slope) / frame.width

        # −λf″ is either side's pull on the slope. The side that pulls less stiffly rounds less.
        def pull(side: Message, slope: Array) -> Array:
            return side.a * side.u * (height + side.u * slope - side.m) + side.c * (slope - side.v)

        softer = left.a * jnp.abs(left.u) + left.c < right.a * jnp.abs(right.u) + right.c
        bend = -self.q * jnp.where(softer, pull(left, -slope), pull(right, slope)) / frame.width**2
        return jnp.where(x == inside, bend, 0)

    def to_scipy(self) -> Any:
        return spline_to_scipy(self, self.x)


def spline_to_scipy(curve: Curve, knots: Array) -> Any:
    breaks = np.unique(knots)

    def derivative(x: Array, deriv: int) -> Any:
        if deriv < 3:
            return _evaluate(curve, x, deriv)
        return np.concatenate([[0], np.diff(_evaluate(curve, breaks, 2)) / np.diff(breaks), [0]])

    return to_ppoly(derivative, breaks, 3)


_evaluate = jax.jit(lambda curve, x, deriv: curve(x, deriv), static_argnums=2)


@pytree
class StateSpaceProblem(Problem):
    frame: Frame
    gaps: Array  # folded
    weights: Array  # folded
    spread: Array  # Σ w (x − centre)²
    span: Array
    sketch: tuple | None = None  # its rows, constant and stiffness

    def respond(self, y: Array) -> Response:
        # The spline keeps any line, so the line taken out needs no derivative.
        frame, weights = self.frame, self.design.weights / self.frame.weight
        x = frame.centred(frame.inside(self.design.x))
        origin = stop_gradient(y[jnp.argmax(weights)])
        y = y - origin
        sums = stop_gradient(jnp.stack([weights @ y / self.design.n, (weights * x) @ y / self.spread]))
        return Response(sums.at[0].add(origin), self._fold(y - sums[0] - sums[1] * x))

    @property
    def _rows(self) -> Rows:
        return Rows(self.gaps, self.weights, self.response.residuals)

    def _q(self, lam: Array) -> Array:
        lam = lam / self.frame.weight / self.frame.width**3
        return 1 / (jnp.minimum(lam, 1e60) + _LEAST_LAM)

    def _likelihood(self, q: Array) -> tuple[Array, Array]:
        if self.sketch is None:
            squares, log_det = kalman.likelihood(self._rows, q)
        else:
            rows, constant, stiffness = self.sketch
            squares, log_det = kalman.likelihood(rows, q)
            # q enters through the loop's state, or XLA would hoist the exact filter out of it.
            squares, log_det = when(
                q * stiffness > 1e-3,
                lambda state: kalman.likelihood(self._rows, state[0]),
                (jnp.where(q * stiffness > 1e-3, q, squares + constant), log_det),
            )
        weight = jnp.sum(self.weights)
        return squares * self.frame.weight, log_det - jnp.log(weight * self.spread)

    def likelihood(self, value: Array) -> tuple[Array, Array]:
        squares, log_det = self._likelihood(self._q(value))
        return squares, jnp.where(value == 0, jnp.inf, log_det)

    def totals(self, value: Array) -> Totals:
        # With Q the penalised RSS and D the log-determinant, RSS = Q + q dQ/dq and df = 2 + q dD/dq.
        q = self._q(value)
        (squares, log_det), changes = jax.jvp(self._likelihood, (q,), (q,))
        return Totals(jnp.maximum(squares + changes[0], 0), 2 + changes[1], squares, log_det)

    def rough_df(self, value: Array) -> Array:
        shifts = np.linspace(-1e-3, 1e-3, self._side_by_side)
        log_dets = jax.vmap(self.likelihood)(value * np.exp(shifts))[1]
        return 2 - (log_dets[-1] - log_dets[0]) / 2e-3

    def curve(self, value: Array) -> SplineCurve:
        q = self._q(value)
        before, after = kalman.from_both_sides(self._rows, q)
        x, line = self.frame.inside(self.design.x), self.response.line
        return SplineCurve(frame=self.frame, line=line, q=q, x=x, rows=self._rows, before=before, after=after)

    def _at_rows(self, value: Array, *own: Message) -> Message:
        """At each row, what all the other rows say, with any message of its own."""
        before, after = kalman.from_both_sides(self._rows, self._q(value))
        return after.join(before.mirrored(), *own)

    def _fold(self, values: Array) -> Array:
        return _fold(values, self.gaps.shape[1])

    def _unfold(self, values: Array) -> Array:
        return values.T.ravel()[: len(self.design.weights)]

    def fitted(self, value: Array) -> Array:
        x, frame, line = self.design.x, self.frame, self.response.line
        state = self._at_rows(value, Message(a=self.weights, m=self.response.residuals, c=0.0))
        height = self._unfold(state.height(self._fold((x - frame.inside(x)) / frame.width))[0])
        return line[0] + (line[1] * frame.centred(x) + height)

    def leverage(self, value: Array) -> Array:
        odds = self.weights * self._at_rows(value).height()[1]
        return self._unfold(odds / (1 + odds))

    def left_out_residuals(self, value: Array) -> Array:
        mean, variance = self._at_rows(value).height()
        exists = (self.design.level_count > 2) | (self.weights * variance < 1e-3 / EPS)
        return self._unfold(jnp.where(exists, self.response.residuals - mean, jnp.inf))

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        if deriv > 1:
            raise ValueError(
                "The smoothing spline's second derivative has no standard error, because its model gives it "
                "infinite variance. Use PSpline(degree=5, order=3), or deriv=0 or 1."
            )
        return self._variance(value, x, deriv) / self.frame.weight / self.frame.width ** (2 * deriv)

    def _variance(self, value: Array, x: Array, deriv: int) -> Array:
        inside = self.frame.inside(x)
        left, right = self.curve(value).sides(inside)
        state = right.join(left.mirrored())
        return 1 / state.c if deriv else state.height((x - inside) / self.frame.width)[1]

    def _draw_noise(self, key: Array) -> Array:
        return self.design.draw_noise(key)

    def correlated(self, design: Design) -> Problem:
        from jaxsmooth.engines.state_space.linked import LinkedSplineProblem  # a subclass

        return LinkedSplineProblem.like(self, design=design)

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        """A draw from the prior, less the fit to noisy data on it: the simulation smoother."""
        frame, (path_key, noise_key) = self.frame, jax.random.split(key)
        inside, size = frame.inside(x), jnp.sqrt(self._q(value) / frame.weight)

        def path(deriv: int) -> tuple[Array, Array]:
            return draw_path(
                path_key, frame.centred(frame.inside(self.design.x)), frame.centred(inside), deriv
            )

        heights, truth = path(deriv)
        if deriv != 1:  # beyond the data it runs straight on
            beyond = (x - inside) / frame.width
            truth = truth + beyond * path(1)[1] if deriv == 0 else jnp.where(x == inside, truth, 0)
        fit = self.with_y(size * heights + self._draw_noise(noise_key)).curve(value)
        return size * truth / frame.width**deriv - fit(x, deriv)

    def for_scan(self) -> Self:
        if len(self.design.weights) <= _LARGE:
            return self
        padding = (0, -len(self.design.x) % RUN)
        x = jnp.pad(self.frame.centred(self.frame.inside(self.design.x)), padding, mode="edge")
        weights, y = (
            jnp.pad(self._unfold(part), padding) for part in (self.weights, self.response.residuals)
        )
        x, weights, y, *rest = sketch(x, weights, y)
        rows = Rows(*(_fold(part, _chunk_count(len(x))) for part in (jnp.diff(x, prepend=x[:1]), weights, y)))
        return dataclasses.replace(self, sketch=(rows, *rest))

    def df_limits(self) -> tuple[Array, Array]:
        return jnp.asarray(2.0), self.design.level_count * 1.0

    def log_span(self) -> tuple[Array, Array]:
        return self.span[0], self.span[1]

    def log_guess(self, df: Array) -> Array:
        # On even x, df − 1 ≈ (n/λ)^¼ / √8 until it nears the number of distinct x.
        room = 1 - (df - 2) / (self.design.level_count - 1.9)
        return jnp.log(
            self.frame.weight * self.frame.width**3 * self.design.n * room**2 / (64 * (df - 1) ** 4)
        )

    @property
    def scan_plan(self) -> ScanPlan:
        """Near-ties stretch the range. On more data the dips are wider, and a score is dearer."""
        rows = self.design.weights.shape[-1]
        return ScanPlan(21, step=3.6) if rows > _LARGE else ScanPlan(27, step=0.6 if rows <= 256 else 1.5)

    @property
    def _side_by_side(self) -> int:
        """Every stage of a search scores this many values at a time, so that the filter compiles once."""
        return 9 if self.design.weights.shape[-1] <= _LARGE else 3

    @property
    def block_size(self) -> int:
        return block_length(4 * self.design.weights.shape[-1])  # each row holds two messages

    @property
    def totals_block_size(self) -> int:
        chunks = self.gaps.shape[-1]
        # With more lanes than this, XLA shares each step between cores, which at times doubles its cost.
        return self._side_by_side if chunks > 1 and _on_cpu() else block_length(32 * chunks)


def prepare(smoother: Smoother, design: Design) -> StateSpaceProblem:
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
    span = jnp.stack(
        [
            jnp.maximum(DF_MARGIN / stiffness, 1e5 * _LEAST_LAM),
            weights @ jnp.abs(distances) ** 3 / 3 / DF_MARGIN,
        ]
    )
    chunks = _chunk_count(len(x), design.curves)
    return StateSpaceProblem(
        smoother=smoother,
        design=design,
        status=flag(count < 2, Status.TOO_FEW_X),
        frame=frame._replace(centre=stop_gradient(lower + offset * width)),
        gaps=_fold(jnp.diff(x, prepend=x[:1]) / width, chunks),
        weights=_fold(weights, chunks),
        spread=weights @ distances**2,
        span=stop_gradient(jnp.log(span) + jnp.log(weight) + 3 * jnp.log(width)),
    )
