"""The default search: scan the whole range, then refine each dip that could hold the global minimum.

Near a minimum, scores differ by the square of the distance, so comparing them locates it only to the
square root of their rounding error. Interpolating nine well-spaced scores has no such limit, needs
no derivative, and scores its points side by side.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.criteria import Criterion
from jaxsmooth.seam import Problem
from jaxsmooth.search.base import (
    TIE,
    Choice,
    Path,
    Search,
    follow_minimum,
    log_range,
    ranked,
    scan_outward,
    score_all,
    score_status,
    ties_for_best,
)
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree, when

TOLERANCE = 1e-6  # in the log value
_NODES = np.arange(-4.0, 5.0)
_TO_POWERS = np.linalg.inv(np.vander(_NODES))
_WIDEST_STEP = 0.12  # scores vary on a scale of 1 in the log value, so one stencil usually suffices
_MAX_STENCILS = 40


@pytree
class Scan(Search):
    def width(self, problem: Problem) -> int:
        return problem.scan_size

    def choose(self, problem: Problem, criterion: Criterion) -> Choice:
        frozen = problem.frozen()

        def score(t: Array) -> Array:
            return jax.lax.stop_gradient(score_all(frozen, criterion, jnp.exp(t)))

        def scan(df: Array, is_last: Array) -> Path:
            rough, smooth = log_range(frozen, is_last)
            if frozen.first_scan_df < math.inf:
                rough = jnp.where(is_last, rough, frozen.log_guess(df))
            grid = jnp.linspace(smooth, rough, frozen.scan_size)
            return Path(grid, score(grid))

        grid, scores = scan_outward(frozen, scan)
        smooth, rough = grid[0], grid[-1]
        t, converged = _refine_dips(score, grid, ranked(scores))
        at_bound = jnp.minimum(jnp.abs(t - smooth), jnp.abs(t - rough)) < TOLERANCE
        return Choice(
            value=jnp.exp(follow_minimum(problem, criterion, t, at_bound)),
            status=jnp.maximum(score_status(scores), flag(~converged, Status.NOT_CONVERGED)),
            at_bound=at_bound,
            path=Path(jnp.exp(grid), scores),
        )


def _refine_dips(score: Callable[[Array], Array], grid: Array, scores: Array) -> tuple[Array, Array]:
    """The global minimum, given the scores on a grid that runs from smooth to rough."""
    first = jnp.argmax(ties_for_best(scores))
    before, after = jnp.append(scores[1], scores[:-1]), jnp.append(scores[1:], scores[-2])
    # Between its neighbours a parabola falls by at most half as much as this.
    hopes = scores - (before + after - 2 * scores) / 4
    hopes = jnp.where((scores <= before) & (scores <= after) & jnp.isfinite(scores), hopes, jnp.inf)
    hopes = hopes.at[first].set(jnp.where(jnp.isfinite(scores[first]), -jnp.inf, jnp.inf))

    def beats(new: Array, best: Array) -> Array:
        return new < best - TIE * jnp.abs(best)

    def refine_next(state: tuple) -> tuple:
        hopes, best_t, best, converged = state
        index = jnp.argmin(hopes)
        found = _refine(score, grid, scores, index)
        better = beats(found.score, best) | ((index == first) & ~found.flat)
        return (
            jnp.where(jnp.arange(len(grid)) == index, jnp.inf, hopes),
            jnp.where(better, found.t, best_t),
            jnp.where(better, found.score, best),
            jnp.where(better, found.done, converged),
        )

    state = (hopes, grid[first], scores[first], jnp.array(True))
    _, t, _, converged = jax.lax.while_loop(lambda s: beats(jnp.min(s[0]), s[2]), refine_next, state)
    return t, converged


class _Estimate(NamedTuple):
    t: Array
    score: Array
    done: Array
    flat: Array
    stencils: Array


def _refine(score: Callable[[Array], Array], grid: Array, scores: Array, index: Array) -> _Estimate:
    """The local minimum near one point of the grid."""
    lower, upper = jnp.minimum(grid[0], grid[-1]), jnp.maximum(grid[0], grid[-1])

    def improve(state: tuple) -> tuple:
        last, centre, step, values, best = state
        offset, lowest, error = _interpolate(values, best)
        t = centre + step * offset
        flat = jnp.max(values) - values[best] <= TIE * jnp.abs(values[best])
        # At the edge of the stencil the minimum may lie beyond it, unless the range ends there.
        beyond = (jnp.abs(offset) == 4) & (jnp.minimum(t - lower, upper - t) > TOLERANCE / 2)
        done = flat | (~beyond & (jnp.abs(step) * error < TOLERANCE) & (last.stencils > 0))
        step = jnp.where(beyond, step, jnp.minimum(jnp.abs(step) / 4, _WIDEST_STEP))
        centre = jnp.clip(t, lower + 4 * jnp.abs(step), upper - 4 * jnp.abs(step))
        centre, values = when(~done, lambda s: (s[0], ranked(score(s[0] + step * _NODES))), (centre, values))
        return _Estimate(t, lowest, done, flat, last.stencils + 1), centre, step, values, jnp.argmin(values)

    # The first stencil is a stretch of the grid.
    middle = jnp.clip(index, 4, len(grid) - 5)
    start = _Estimate(grid[index], scores[index], jnp.array(False), jnp.array(False), jnp.array(0))
    values = jax.lax.dynamic_slice(scores, (middle - 4,), (9,))
    state = (start, grid[middle], grid[1] - grid[0], values, index - middle + 4)
    return jax.lax.while_loop(lambda s: ~s[0].done & (s[0].stencils < _MAX_STENCILS), improve, state)[0]


def _interpolate(values: Array, best: Array) -> tuple[Array, Array, Array]:
    """The minimum beside `best` of the polynomial through nine values: its place, height and error.

    The place and its error are in steps from the middle value.
    """
    node, lowest = best - 4.0, values[best]
    powers = _TO_POWERS @ (values - lowest)
    slopes = powers[:-1] * np.arange(8.0, 0, -1)
    bends = slopes[:-1] * np.arange(7.0, 0, -1)
    left, right = jnp.maximum(node - 1, -4), jnp.minimum(node + 1, 4)

    def newton(_: int, at: Array) -> Array:
        move = jnp.polyval(slopes, at) / jnp.maximum(jnp.abs(jnp.polyval(bends, at)), 1e-300)
        return jnp.clip(at - move, left, right)

    at = jax.lax.fori_loop(0, 5, newton, node)
    # The last two differences stand in for the first that is left out, unless they are just rounding.
    rest = math.factorial(8) * jnp.abs(powers[0]) + math.factorial(7) * jnp.abs(powers[1])
    sharpness = jnp.abs(jnp.polyval(bends, at)) + jnp.abs(jnp.polyval(slopes, at))
    error = jnp.where(rest <= 16 * TIE * jnp.abs(lowest), 0, jnp.minimum(rest / (72 * sharpness), 1))
    smooth = jnp.all(jnp.isfinite(values)) & jnp.isfinite(at)
    height = lowest + jnp.polyval(powers, at)
    return (
        jnp.where(smooth, at, node),
        jnp.where(smooth, height, lowest),
        jnp.where(smooth & (error < 0.01), error, 1),
    )
