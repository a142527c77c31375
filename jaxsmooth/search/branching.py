"""The global minimum of a score with kinks, by branch and bound.

Such a score has a shallow dip between every two kinks, so no local refinement finds the lowest. The
intervals between scored points are cut in three, the lowest first, until none could beat the best point.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.search.base import TIE, TOLERANCE, ranked, ties_for_best
from jaxsmooth.trees import select

_MAX_CUTS = 384
_WORTHWHILE = 1e-6  # the share by which an interval must be able to beat the best


class _Intervals(NamedTuple):
    ends: Array  # (…, 2)
    scores: Array  # (…, 2)
    fall: Array  # how far below the lower of them the score may reach inside

    @classmethod
    def between(cls, t: Array, scores: Array, large: bool, inherited: Array | float = 0.0) -> "_Intervals":
        """Along the last axis. A score may fall by as much as it changes in an interval or beside it."""
        change = jnp.abs(jnp.diff(scores))
        change = jnp.where((change < jnp.inf) & (change > TIE * jnp.abs(scores[..., 1:])), change, 0)
        ends_only = [(0, 0)] * (t.ndim - 1) + [(1, 1)]
        change = jnp.pad(change, ends_only)
        fall = jnp.maximum(jnp.maximum(change[..., :-2], change[..., 2:]), change[..., 1:-1])
        if large:  # the kinks are slight beside the trend, so the change in slope is allowance enough
            bends = jnp.nan_to_num(jnp.abs(jnp.diff(scores, 2)), nan=jnp.inf)
            bends = jnp.pad(bends, ends_only, mode="edge")
            fall = jnp.minimum(fall, jnp.maximum(bends[..., 1:], bends[..., :-1]))
        # A few scores can be nearly level by chance, so a part keeps some of its parent's allowance. Beside
        # an infinite score it keeps all of it.
        finite = jnp.isfinite(scores).all(-1, keepdims=True)
        least_fall = jnp.where(finite, jnp.minimum(inherited / 5, 10 * fall), inherited)
        ends, pairs = (jnp.stack([a[..., :-1], a[..., 1:]], axis=-1) for a in (t, scores))
        return cls(ends, pairs, jnp.maximum(fall, least_fall))

    def worth_cutting(self, t: Array, least: Array, error: float) -> Array:
        """Those that could beat the best point, and those beside it until they are narrow or level."""
        could_win = self.scores.min(axis=1) - self.fall < least - _WORTHWHILE * jnp.abs(least)
        beside = jnp.any(self.ends == t, axis=1) & (self.fall > error * jnp.abs(least))
        return (could_win | beside) & (jnp.abs(self.ends[:, 1] - self.ends[:, 0]) > TOLERANCE)


def branch_and_bound(
    score: Callable[[Array], Array], grid: Array, scores: Array, large: bool, error: float
) -> tuple:
    """The minimum, its score and whether it converged, from a grid that runs from smooth to rough.

    On `large` data it cuts one interval at a time, which takes more rounds but wastes no scores. Where
    the scores have a relative `error`, it seeks no smaller gain.
    """
    at_once = 1 if large else 4

    def cut(state: tuple) -> tuple:
        count, intervals, t, least = state
        urgency = jnp.where(intervals.worth_cutting(t, least, error), -intervals.scores.min(axis=1), -jnp.inf)
        chosen = jax.lax.top_k(urgency, at_once)[1]
        ends, known, fall = (field[chosen] for field in intervals)
        inner = ends[:, :1] + jnp.diff(ends) * np.array([[1 / 3, 2 / 3]])
        found = ranked(score(inner.ravel())).reshape(inner.shape)
        places, heights = (jnp.hstack([a[:, :1], b, a[:, 1:]]) for a, b in ((ends, inner), (known, found)))
        parts = _Intervals.between(places, heights, large, fall[:, None])
        fresh = len(grid) - 1 + inner.size * count + np.arange(inner.size).reshape(inner.shape)
        slots = jnp.hstack([chosen[:, None], fresh])
        intervals = jax.tree.map(lambda field, new: field.at[slots].set(new), intervals, parts)
        better = jnp.min(found) < least - TIE / 100 * jnp.abs(least)
        t, least = select(better, (inner.ravel()[jnp.argmin(found)], jnp.min(found)), (t, least))
        return count + 1, intervals, t, least

    def unfinished(state: tuple) -> Array:
        count, intervals, t, least = state
        return (count < _MAX_CUTS // at_once) & jnp.any(intervals.worth_cutting(t, least, error))

    # Repeats of the last point make empty intervals, whose places the parts then take.
    spare, first = (0, 2 * _MAX_CUTS), jnp.argmax(ties_for_best(scores))
    intervals = _Intervals.between(jnp.pad(grid, spare, "edge"), jnp.pad(scores, spare, "edge"), large)
    intervals = intervals._replace(fall=4 * intervals.fall)  # the scan is coarse beside the kinks
    _, intervals, t, least = jax.lax.while_loop(unfinished, cut, (0, intervals, grid[first], scores[first]))
    return t, least, ~jnp.any(intervals.worth_cutting(t, least, error) & jnp.any(intervals.ends == t, axis=1))
