"""The default search over several values: coarse scans, and Newton's method on the logs from each dip.

The first scan moves all the values together. A term with little signal often has two minima, one
smooth and one wiggly, so each value that the score holds loosely is then scanned on its own.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.seam import Scorable, block_size
from jaxsmooth.seam.scoring import near
from jaxsmooth.search.base import Choice, Path, Search, expand, ranked, scan_lines
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.search.implicit import at_minimum
from jaxsmooth.search.limits import too_rough
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.loops import map_blocks
from jaxsmooth.trees import pytree, select

_SCANNED = 8  # points in a scan
_FIRM = 8.0  # a value is scanned again if n × loss has less curvature in its log, which is about a term's df
RADIUS = 4.0  # about the longest of Newton's steps
_LAST_STEP = 1e-5  # it leaves an error of about its square
_BEYOND = math.log(1e5)  # the bounds lie this far outside the problem's span, where a value no longer matters
_MAX_STEPS, _MAX_STARTS, _PATH_SIZE = 150, 30, 64


class _Point(NamedTuple):
    t: Array
    score: Array
    loss: Array
    slope: Array
    hessian: Array


class _Minimum(NamedTuple):
    point: _Point
    trial: Array  # where the next step leads
    radius: Array
    at_df_limit: Array  # whether the steps are short because longer ones were too rough
    steps: Array
    path: Path


@pytree
class Newton(Search):
    def width(self, problem: Scorable) -> int:
        return problem.smoother.value_shape[0]

    def choose(self, problem: Scorable, criterion: Criterion) -> Choice:
        objective = _Objective(problem.frozen(), criterion)
        point, trial, radius, at_df_limit, steps, path = stop_gradient(objective.lowest())
        t = jnp.where(jnp.max(jnp.abs(trial - point.t)) <= _LAST_STEP, trial, point.t)
        slope, free = objective.free_slope(point)
        gain = -slope @ newton_step(slope, free, point.hessian, jnp.array(RADIUS))
        converged = at_df_limit | (objective.n * gain <= 1e-4 * objective.size(point))
        converged |= problem.scan_plan.kinked & (radius < 100 * _LAST_STEP)  # at a jump in the score
        at_bound = at_df_limit | (t <= objective.lower) | (t >= objective.upper)
        choice = at_minimum(problem, criterion, t, at_bound, converged, path.filled(steps))
        outside = (t <= objective.rough) | (t >= objective.smooth)
        return choice._replace(at_bound=at_df_limit | jnp.any(outside))


class _Objective:
    """The loss of a frozen problem over the log values."""

    def __init__(self, problem: Scorable, criterion: Criterion) -> None:
        self.problem, self.criterion, self.n = problem, criterion, problem.n
        self.rough, self.smooth = problem.log_span()
        self.lower, self.upper = self.rough - _BEYOND, self.smooth + _BEYOND
        self.grid = jnp.linspace(self.smooth - 3, self.rough + 4, _SCANNED)  # little happens nearer the ends
        self.spacing = self.grid[1] - self.grid[0]

    def size(self, point: _Point) -> Array:
        """The scale of the loss, which a user's criterion may give in any units."""
        return jnp.nan_to_num(jnp.abs(point.loss) + jnp.trace(jnp.abs(point.hessian)), posinf=0)

    def free_slope(self, point: _Point) -> tuple[Array, Array]:
        """The slope without its rounding error, and which values no bound holds."""
        blocked = (point.t <= self.lower) & (point.slope >= 0) | (point.t >= self.upper) & (point.slope <= 0)
        matters = self.n * jnp.abs(point.slope) > 1e-12 * self.size(point)
        return jnp.where(~blocked & matters, point.slope, 0), ~blocked

    def lowest(self) -> _Minimum:
        """The best of the minima that the scans lead to."""
        count = len(self.smooth)
        lines = scan_lines(count)

        def scan_next(state: tuple, best: _Point) -> tuple:
            pending, lower_bounds = state
            line = jnp.argmax(pending)
            scanned = self.lower_bounds(best.t, lines[line])
            return pending.at[line].set(False), lower_bounds.at[line].set(scanned)

        def promising(loss: Array, best: _Point) -> Array:
            return loss < best.loss - 1e-6 * self.size(best) / self.n

        def try_dip(state: tuple) -> tuple:
            starts, pending, lower_bounds, best = state
            scan = partial(scan_next, best=best.point)
            pending, lower_bounds = jax.lax.while_loop(lambda s: jnp.any(s[0]), scan, (pending, lower_bounds))
            line, index = jnp.unravel_index(jnp.argmin(lower_bounds), lower_bounds.shape)
            start = jnp.where(lines[line], self.grid[index], best.point.t)
            found = self.descend(start, (starts == 0) | promising(lower_bounds[line, index], best.point))
            better = (starts == 0) | promising(found.point.loss, best.point)
            loose = self.n * jnp.diag(found.point.hessian) < _FIRM
            lower_bounds = jnp.where(better, jnp.inf, lower_bounds.at[line, index].set(jnp.inf))
            return starts + 1, better & jnp.append(False, loose), lower_bounds, select(better, found, best)

        def unfinished(state: tuple) -> Array:
            starts, pending, lower_bounds, best = state
            return (jnp.any(pending) | promising(jnp.min(lower_bounds), best.point)) & (starts < _MAX_STARTS)

        lower_bounds = jnp.full((count + 1, _SCANNED), jnp.inf)
        state = (0, jnp.arange(count + 1) == 0, lower_bounds, self._unexplored(jnp.full(count, jnp.nan)))
        return jax.lax.while_loop(unfinished, try_dip, state)[3]

    def lower_bounds(self, t: Array, moving: Array) -> Array:
        """For each point of a scan through t, a lower bound on the dip beside it, unless t lies there."""

        def probe(t: Array) -> tuple[Array, Array]:
            local = near(self.problem, jnp.exp(t))

            def loss(t: Array) -> Array:
                return self.criterion.loss(self.criterion.score(local, jnp.exp(t)), self.n)

            value, slope = jax.jvp(loss, (t,), (moving * self.spacing,))
            return jnp.where(too_rough(local, jnp.exp(t)), jnp.inf, ranked(value)), slope

        points, block = jnp.where(moving[None], self.grid, t[None]), block_size(self.problem)
        losses, slopes = jax.lax.map(probe, points) if on_cpu() else map_blocks(probe, points, block)
        index = jnp.arange(_SCANNED)
        toward = jnp.where(slopes < 0, 1, -1)
        beside = jnp.pad(losses, 1, constant_values=jnp.inf)[index + 1 + toward]
        place = jnp.clip(((t - self.grid[0]) / self.spacing)[jnp.argmax(moving)], -0.5, _SCANNED - 0.5)
        known = ((place - index) * toward >= 0) & (jnp.abs(place - index) <= 1)
        # The bound lies twice as far down as the bottom of a parabola with this slope would.
        return jnp.where((losses <= beside) & ~known, ranked(losses - jnp.abs(slopes) / 2), jnp.inf)

    def _unexplored(self, t: Array) -> _Minimum:
        count, no = len(t), jnp.array(False)
        point = _Point(t, jnp.array(jnp.inf), jnp.array(jnp.inf), jnp.zeros(count), jnp.zeros((count, count)))
        path = Path(jnp.zeros((_PATH_SIZE, count)), jnp.zeros(_PATH_SIZE))
        return _Minimum(point, t, jnp.array(RADIUS), no, jnp.array(0), path)

    def descend(self, start: Array, needed: Array) -> _Minimum:
        """The local minimum below a start."""

        def step(state: _Minimum) -> _Minimum:
            best, t, radius, at_df_limit, steps, path = state
            local, move = near(self.problem, jnp.exp(t)), t - best.t
            score, slope, hessian = expand(local, self.criterion, t)
            point = _Point(t, score, ranked(self.criterion.loss(score, self.n)), slope, hessian)
            barred = too_rough(local, jnp.exp(t))

            # Rounding hides the last gains from the loss, but not from its slope.
            rounding = jnp.where((slope + best.slope) @ move < 0, 1e-11 * self.size(best), 0)
            better = (steps == 0) | (~barred & (point.loss < best.loss + rounding))
            best = select(better, point, best)
            radius = next_radius(radius, move, better)
            at_df_limit = jnp.where(better, at_df_limit & (radius < RADIUS), barred)

            ahead = lengthened(
                newton_step(*self.free_slope(best), best.hessian, radius), move, better, radius
            )
            slot = jnp.minimum(steps, _PATH_SIZE - 1)
            path = Path(path.values.at[slot].set(jnp.exp(t)), path.scores.at[slot].set(score))
            trial = jnp.clip(best.t + ahead, self.lower, self.upper)
            return _Minimum(best, trial, radius, at_df_limit, steps + 1, path)

        def unfinished(state: _Minimum) -> Array:
            moving = jnp.max(jnp.abs(state.trial - state.point.t)) > _LAST_STEP
            return needed & ((state.steps == 0) | (moving & (state.steps < _MAX_STEPS)))

        return jax.lax.while_loop(unfinished, step, self._unexplored(start))


def next_radius(radius: Array, move: Array, better: Array) -> Array:
    shorter = jnp.minimum(radius / 2, jnp.max(jnp.abs(move), initial=0) / 3)
    return jnp.where(better, jnp.minimum(2 * radius, RADIUS), shorter)


def lengthened(ahead: Array, move: Array, better: Array, radius: Array, long: Any = 0.7) -> Array:
    """Newton's step in the logs, given the last move and whether that gained."""
    # Toward an optimum at 0 or ∞ the loss flattens exponentially, and Newton's step stays near 1.
    flattening = better & (ahead * move > 0) & (jnp.abs(ahead) > long)
    doubled = jnp.sign(ahead) * jnp.maximum(jnp.abs(ahead), 2 * jnp.abs(move))
    ahead = jnp.where(flattening, doubled, ahead)
    # After a failed step, move along a line in λ, not in log λ: the valleys of overlapping penalties are
    # straight there, because those penalties add up.
    return jnp.where(radius < RADIUS, jnp.log1p(jnp.maximum(ahead, -0.9)), ahead)


def newton_step(slope: Array, free: Array, hessian: Array, radius: Array) -> Array:
    """A step downhill in the free values, with negative curvature reversed.

    Damping by the slope keeps each entry within about the radius, and fades at the minimum.
    """
    hessian = jnp.where(free[:, None] & free[None], hessian, 0)
    damping = jnp.abs(slope) / radius
    # A value that hardly matters has tiny entries throughout, which only a scaled matrix resolves.
    size = jnp.abs(jnp.diag(hessian)) + damping
    scale = jnp.where(size > 0, jax.lax.rsqrt(size), 0)
    values, vectors = linalg.eigh(hessian * jnp.outer(scale, scale))
    matrix = (vectors * jnp.abs(values)[None]) @ vectors.T + jnp.diag(damping * scale**2 + 1e-9)
    return -scale * linalg.solve(matrix, scale * slope)
