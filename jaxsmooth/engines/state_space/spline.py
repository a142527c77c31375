"""What the smoothing spline's problems share, whether the errors are independent or correlated.

Their filters work in units in which x spans (0, 1) and the mean weight is 1, on the residuals from a line.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.bases.export import to_ppoly
from jaxsmooth.engines.state_space.kalman import LARGE
from jaxsmooth.engines.state_space.wiener import draw_path
from jaxsmooth.seam import Curve, Problem, ScanPlan, Totals
from jaxsmooth.seam.problem import with_y
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.loops import block_length
from jaxsmooth.support.numerics import clamp
from jaxsmooth.support.programs import in_haste
from jaxsmooth.trees import pytree

# In those units this λ interpolates x that differ in the last bit, and still dwarfs the flat prior.
LEAST_LAM = 1e-55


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


def chunk_count(rows: int, curves: int = 1) -> int:
    """A CPU wants few enough lanes to fit its cache, and a GPU wants few steps."""
    if not on_cpu():
        return -(-rows // (16 if rows <= LARGE else 32))
    power = round(math.log2(rows) / 2)
    # One chunk takes half the arithmetic and half the compiling. Many curves fill the lanes by themselves.
    return 1 if curves >= 64 or rows <= 256 else 2 ** min(max(power - 1, 0), 9)


def fold(values: Array, chunks: int) -> Array:
    """Rows as a (steps, chunks) array."""
    return jnp.pad(values, (0, -len(values) % chunks)).reshape(chunks, -1).T


@pytree
class NaturalSpline(Curve):
    frame: Frame
    line: Array  # as in `Response`
    q: Array
    x: Array  # the knots, ascending, with repeats

    def to_scipy(self) -> Any:
        breaks = np.unique(self.x)

        def derivative(x: Array, deriv: int) -> Any:
            if deriv < 3:
                return _evaluate(self, x, deriv)
            return np.concatenate([[0], np.diff(_evaluate(self, breaks, 2)) / np.diff(breaks), [0]])

        return to_ppoly(derivative, breaks, 3)


_evaluate = jax.jit(lambda curve, x, deriv: curve(x, deriv), static_argnums=2)


def require_variance(deriv: int) -> None:
    if deriv > 1:
        raise ValueError(
            "The smoothing spline's second derivative has no standard error or band: its model gives it an "
            "infinite variance, and it is 0 at the ends. Use PSpline(degree=5, order=3), or deriv=0 or 1."
        )


@pytree
class StateSpaceProblem(Problem):
    frame: Frame
    gaps: Array  # folded
    weights: Array  # folded
    x_squares: Array  # Σ w (x − centre)²
    span: Array

    def respond(self, y: Array) -> Response:
        # The spline keeps any line, so the line taken out needs no derivative.
        frame, weights = self.frame, self.design.weights / self.frame.weight
        x = frame.centred(frame.inside(self.design.x))
        origin = stop_gradient(y[jnp.argmax(weights)])
        y = y - origin
        sums = stop_gradient(jnp.stack([weights @ y / self.design.n, (weights * x) @ y / self.x_squares]))
        return Response(sums.at[0].add(origin), self._fold(y - sums[0] - sums[1] * x))

    def _q(self, lam: Array) -> Array:
        lam = lam / self.frame.weight / self.frame.width**3
        return 1 / (jnp.minimum(lam, 1e60) + LEAST_LAM)

    @abstractmethod
    def _filter(self, q: Array) -> tuple[Array, Array]:
        """The penalised RSS and the log-determinant, in the filter's units."""

    def _scoring_filter(self, q: Array) -> tuple[Array, Array]:
        """The same, for a search by REML, which seldom wants its derivative."""
        return self._filter(q)

    def _likelihood(self, q: Array, run: Callable[[Array], tuple[Array, Array]]) -> tuple[Array, Array]:
        squares, log_det = run(q)
        return squares * self.frame.weight, log_det - jnp.log(jnp.sum(self.weights) * self.x_squares)

    def likelihood(self, value: Array) -> tuple[Array, Array]:
        squares, log_det = self._likelihood(self._q(value), self._scoring_filter)
        return squares, jnp.where(value == 0, jnp.inf, log_det)

    def totals(self, value: Array) -> Totals:
        # With Q the penalised RSS and D the log-determinant, RSS = Q + q dQ/dq and df = 2 + q dD/dq.
        q = self._q(value)
        (squares, log_det), changes = jax.jvp(lambda q: self._likelihood(q, self._filter), (q,), (q,))
        return Totals(jnp.maximum(squares + changes[0], 0), 2 + changes[1], squares, log_det)

    def _rough_df(self, value: Array) -> Array:
        shifts = np.linspace(-1e-3, 1e-3, self._side_by_side if in_haste() else 2)
        # Without y, curves that share a design share this work too.
        blank = replace(self, response=jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), self.response))
        log_dets = jax.vmap(blank.likelihood)(value * np.exp(shifts))[1]
        return 2 - (log_dets[-1] - log_dets[0]) / 2e-3

    def _fold(self, values: Array) -> Array:
        return fold(values, self.gaps.shape[1])

    def _unfold(self, values: Array) -> Array:
        return values.T.ravel()[: len(self.design.weights)]

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        require_variance(deriv)
        return self._variance(value, x, deriv) / self.frame.weight / self.frame.width ** (2 * deriv)

    @abstractmethod
    def _variance(self, value: Array, x: Array, deriv: int) -> Array:
        """In the filter's units."""

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        """A draw from the prior, less the fit to noisy data on it: the simulation smoother."""
        frame, (path_key, noise_key) = self.frame, jax.random.split(key)
        inside, size = frame.inside(x), jnp.sqrt(self._q(value) / frame.weight)

        def path(deriv: int) -> tuple[Array, Array]:
            knots = frame.centred(frame.inside(self.design.x))
            return draw_path(path_key, knots, frame.centred(inside), deriv)

        heights, truth = path(deriv)
        if deriv != 1:  # beyond the data it runs straight on
            beyond = (x - inside) / frame.width
            truth = truth + beyond * path(1)[1] if deriv == 0 else jnp.where(x == inside, truth, 0)
        fit = with_y(self, size * heights + self.design.draw_noise(noise_key)).curve(value)
        return size * truth / frame.width**deriv - fit(x, deriv)

    def df_limits(self) -> tuple[Array, Array]:
        return jnp.asarray(2.0), self.design.level_count * 1.0

    def log_span(self) -> tuple[Array, Array]:
        return self.span[0], self.span[1]

    def log_guess(self, df: Array) -> Array:
        # On even x, df − 1 ≈ (n/λ)^¼ / √8 until it nears the number of distinct x.
        room = 1 - (df - 2) / (self.design.level_count - 1.9)
        unit = self.frame.weight * self.frame.width**3
        return jnp.log(unit * self.design.n * room**2 / (64 * (df - 1) ** 4))

    @property
    def scan_plan(self) -> ScanPlan:
        """Near-ties stretch the range. On more data the dips are wider, and a score is dearer."""
        rows, chunks = self.design.weights.shape[-1], self.gaps.shape[-1]
        return ScanPlan(
            size=21 if rows > LARGE else 27,
            step=3.6 if rows > LARGE else 0.6 if rows <= 256 else 1.5,
            block=block_length(4 * rows),  # each row holds two messages
            # With more lanes than this, XLA shares each step between cores, which at times doubles its cost.
            totals_block=self._side_by_side
            if rows > LARGE and chunks > 1 and on_cpu()
            else block_length(32 * chunks),
            rough_df=self._rough_df,
        )

    @property
    def _side_by_side(self) -> int:
        """Every stage of a search scores this many values at a time, so that the filter compiles once."""
        return 9 if self.design.weights.shape[-1] <= LARGE else 3
