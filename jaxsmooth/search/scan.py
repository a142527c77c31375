"""The default search: scan the whole range, then refine each dip that could hold the global minimum.

Near a minimum, scores differ by the square of the distance, so comparing them locates it only to the
square root of their rounding error. Interpolating nine well-spaced scores has no such limit, needs
no derivative, and scores its points side by side.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.seam import Scorable
from jaxsmooth.search.base import TIE, TOLERANCE, Choice, Path, Search, ranked, score_all, ties_for_best
from jaxsmooth.search.branching import branch_and_bound
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.search.implicit import at_minimum
from jaxsmooth.search.limits import log_range, scan_outward
from jaxsmooth.support.hardware import unroll
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import pytree, select

_NODES = np.arange(-4.0, 5.0)
# From nine values to the coefficients of their polynomial, and of its first two derivatives.
_DERIVATIVES = [np.linalg.matrix_power(np.diag(np.arange(8.0, 0, -1), -1), k) for k in range(3)]
_TO_POWERS = np.stack(_DERIVATIVES) @ np.linalg.inv(np.vander(_NODES))
_WIDEST_STEP = 0.27  # scores vary on a scale of 1 in the log value, so one stencil usually suffices
_MAX_STENCILS = 40
_MAX_ROUNDS = 4
_STAND_IN_ERROR = 2e-8  # about that of a kinked score on stand-in points


@pytree
class Scan(Search):
    def choose(self, problem: Scorable, criterion: Criterion) -> Choice:
        frozen = problem.frozen()
        coarse = frozen.for_scan()

        def score(problem: Scorable, t: Array) -> Array:
            spare = -len(t) % problem.scan_plan.lanes
            padded = jnp.append(t, t[:spare]) if spare else t
            return stop_gradient(score_all(problem, criterion, jnp.exp(padded)))[: len(t)]

        def scan(df: Array, is_last: Array | bool) -> Path:
            rough, smooth = frozen.log_span() if is_last is False else log_range(frozen, is_last)
            if frozen.scan_plan.first_df < math.inf:
                rough = jnp.where(is_last, rough, frozen.log_guess(df))
            return _scan(partial(score, coarse), smooth, rough, frozen)

        grid, scores = scan_outward(frozen, scan)
        smooth, rough = grid[0], grid[-1]
        refine: Callable = refine_dips
        finer = coarse.scan_plan.for_refining
        if frozen.scan_plan.kinked:
            refine = partial(
                branch_and_bound,
                large=frozen.design.weights.size > 4096,
                error=_STAND_IN_ERROR if finer else 0,
            )
        fine = frozen if finer is None else finer(jnp.exp(grid[jnp.argmin(ranked(scores))]))
        t, _, converged = refine(partial(score, fine), grid, ranked(scores))
        at_bound = jnp.minimum(jnp.abs(t - smooth), jnp.abs(t - rough)) < TOLERANCE
        return at_minimum(problem, criterion, t, at_bound, converged, Path(jnp.exp(grid), scores))


def _scan(score: Callable[[Array], Array], smooth: Array, rough: Array, problem: Scorable) -> Path:
    """Scores at equal steps, in as many rounds as the range needs. The last entry fills the unused rounds."""
    size, step = problem.scan_plan[:2]
    if step == math.inf:
        grid = jnp.linspace(smooth, rough, size)
        return Path(grid, score(grid))
    rounds = jnp.clip(jnp.ceil(jnp.abs(rough - smooth) / step / size).astype(int), 1, _MAX_ROUNDS)
    places = jnp.minimum(jnp.arange(_MAX_ROUNDS * size), rounds * size - 1)
    grid = smooth + (rough - smooth) * (places / places[-1])
    blocks = grid.reshape(_MAX_ROUNDS, size)
    scores = jax.lax.fori_loop(0, rounds, lambda i, s: s.at[i].set(score(blocks[i])), jnp.zeros_like(blocks))
    return Path(grid, scores.ravel()[places])


def refine_dips(score: Callable[[Array], Array], grid: Array, scores: Array) -> tuple[Array, ...]:
    """The global minimum, its score and whether it converged, from a grid that runs from smooth to rough."""
    first = jnp.argmax(ties_for_best(scores))
    before, after = jnp.append(scores[1], scores[:-1]), jnp.append(scores[1:], scores[-2])
    # Between its neighbours, a parabola through three scores falls by at most half of this allowance.
    lower_bounds = scores - (before + after - 2 * scores) / 4
    is_dip = (scores <= before) & (scores <= after) & jnp.isfinite(scores)
    lower_bounds = jnp.where(is_dip, lower_bounds, jnp.inf)
    lower_bounds = lower_bounds.at[first].set(jnp.where(jnp.isfinite(scores[first]), -jnp.inf, jnp.inf))

    # A parabola's vertex, tempered by square roots because a dip is steeper on its smooth side.
    left, right = (jnp.sqrt(jnp.clip(side - scores, 0, 1e300)) for side in (before, after))
    starts = grid + (grid[1] - grid[0]) / 2 * ratio(left - right, left + right)

    def beats(new: Array, best: Array) -> Array:
        return new < best - TIE * jnp.abs(best)

    def begin(index: Array) -> _Estimate:
        start, no = starts[index], jnp.array(False)
        step = jnp.minimum(jnp.abs(grid[1] - grid[0]) / 8, _WIDEST_STEP)
        return _Estimate(start, start, step, no, no, jnp.array(0))

    # One loop takes every stencil of every dip. Under `vmap`, each of two loops would wait for its slowest.
    def next_stencil(state: tuple) -> tuple:
        lower_bounds, index, last, best = state
        found = _improve(score, grid, last)
        over = found.done | (found.stencils == _MAX_STENCILS)
        better = over & (beats(found.score, best[1]) | ((index == first) & ~found.flat))
        lower_bounds = jnp.where(over & (jnp.arange(len(grid)) == index), jnp.inf, lower_bounds)
        best = select(better, (found.t, found.score, found.done), best)
        index = jnp.argmin(lower_bounds)
        return lower_bounds, index, select(over, begin(index), found), best

    state = lower_bounds, first, begin(first), (grid[first], scores[first], jnp.array(True))
    return jax.lax.while_loop(lambda s: beats(s[0][s[1]], s[3][1]), next_stencil, state)[3]


class _Estimate(NamedTuple):
    t: Array
    score: Array
    step: Array  # the spacing of the next stencil
    done: Array
    flat: Array
    stencils: Array


def _improve(score: Callable[[Array], Array], grid: Array, last: _Estimate) -> _Estimate:
    """A better estimate of a local minimum within the grid, from one stencil."""
    lower, upper, step = jnp.minimum(grid[0], grid[-1]), jnp.maximum(grid[0], grid[-1]), last.step
    centre = jnp.clip(last.t, lower + 4 * step, upper - 4 * step)
    values = ranked(score(centre + step * _NODES))
    offset, lowest, error = _interpolate(values, step)
    t = centre + step * offset
    flat = jnp.max(values) - lowest <= TIE * jnp.abs(lowest)
    # At the edge of the stencil the minimum may lie beyond it, unless the range ends there.
    beyond = (jnp.abs(offset) == 4) & (jnp.minimum(t - lower, upper - t) > TOLERANCE / 2)
    done = flat | (~beyond & (step * error < TOLERANCE))
    return _Estimate(t, lowest, jnp.where(beyond, step, step / 4), done, flat, last.stencils + 1)


def _interpolate(values: Array, step: Array) -> tuple[Array, Array, Array]:
    """The minimum of the polynomial through nine values, beside the least: its place, height and error.

    The place and its error are in steps from the middle value.
    """
    node, lowest = jnp.argmin(values) - 4.0, jnp.min(values)
    powers, slopes, bends = _TO_POWERS @ (values - lowest)

    def newton(_: int, at: Array) -> Array:
        move = jnp.polyval(slopes, at) / jnp.maximum(jnp.abs(jnp.polyval(bends, at)), 1e-300)
        return jnp.clip(at - move, jnp.maximum(node - 1, -4), jnp.minimum(node + 1, 4))

    at = jax.lax.fori_loop(0, 5, newton, node, unroll=unroll(5))
    # A difference is about `step` times the one before, so the last two foretell the ninth, which is
    # left out. Its effect on the slope grows from 1/630 of it in the middle to 1/9 at the edge.
    seventh, eighth = math.factorial(7) * jnp.abs(powers[1]), math.factorial(8) * jnp.abs(powers[0])
    slope_error = 2 * step * (eighth + step * seventh) * jnp.exp(0.27 * at**2) / 630
    error = slope_error / (jnp.abs(jnp.polyval(bends, at)) + jnp.abs(jnp.polyval(slopes, at)))
    error = jnp.where(seventh + eighth <= 16 * TIE * jnp.abs(lowest), 0, error)  # mere rounding
    trusted = (error < 1e-3) & jnp.isfinite(at)  # not so at a kink, or beside an infinite score
    height = lowest + jnp.polyval(powers, at)
    return jnp.where(trusted, at, node), jnp.where(trusted, height, lowest), jnp.where(trusted, error, 1)
