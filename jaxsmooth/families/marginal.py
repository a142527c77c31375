"""The search for the λ and the family's parameters that maximise the Laplace marginal likelihood.

Passes over the rows are what cost, so it takes Newton's steps in their logs, each from one expansion. To
find the lowest dip, it scans the quadratic about a mode, which takes no such pass: once to start, and again
near each minimum. One loop does it all, so the program holds the inner iteration once.

It serves a pool of curves that share those values, and one curve is a pool.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.pooling import gather, map_pool, total
from jaxsmooth.families.descent import Descent, Point
from jaxsmooth.families.posterior import Posterior
from jaxsmooth.search import Path
from jaxsmooth.search.base import ranked, scan_lines
from jaxsmooth.status import FIRST_FAILURE
from jaxsmooth.support.loops import block_length, map_blocks, only_if, sparingly
from jaxsmooth.trees import select

_BEYOND = np.log([[1e-5], [1e3]])  # the bounds of λ, beside its span
_FIRM = 8.0  # a λ is scanned again if the score has less curvature in its log, which is about a term's df
_MAX_STEPS, _MAX_STARTS, _PATH_SIZE = 200, 8, 32


class Reached(NamedTuple):
    """A curve's mode, with what foretells the next."""

    unknowns: Array
    step: Array
    moves: Array
    tethered: Array
    faint: Array

    def after(self, shift: Array) -> Array:
        """Far away, a mode levels off."""
        return self.unknowns + self.step + jnp.tensordot(2 * jnp.tanh(shift / 2), self.moves, 1)


class _State(NamedTuple):
    steps: Array
    done: Array
    descent: Descent
    lines: Array  # to scan at its trial
    is_scanned: Array  # whether this descent has had its scan
    rival: Array  # the start of another dip, or NaN
    starts: Array
    best: Descent
    on_bins: Array  # whether it is still at work on the rows that stand in for long data
    path: Path


class Minimum(NamedTuple):
    t: Array
    point: Point  # the last that was visited, which is all but there
    pinned: Array  # which entries a bound holds
    at_bound: Array  # whether any λ is outside its span
    converged: Array
    unknowns: tuple[Array, ...]  # of each batch
    path: Path


def minimize(batches: tuple, value: Array | None = None) -> Minimum:
    """For frozen problems, over the parameters alone if a `value` is given. It has no derivative."""
    search = _Search(batches, value)
    width = block_length(8 * batches[0].design.weights.shape[-1] + batches[0].matrix_size)

    def advance(state: _State) -> _State:
        # A `vmap` then works only on the curves that have not finished.
        return sparingly(~state.done, _advance, state, batches, value, block=width)

    state = jax.lax.while_loop(lambda state: ~state.done, advance, search.first_state())
    best, point, t = state.best, state.best.point, state.best.end(search.margins)
    rough, smooth = search.span(point)
    return Minimum(
        t=t,
        point=point,
        pinned=best.pinned,
        at_bound=jnp.any((t[: search.count] <= rough) | (t[: search.count] >= smooth)),
        converged=best.converged,
        unknowns=map_pool(
            lambda _, own, shift: own.after(shift), batches, point.modes, common=(t - point.t,)
        ),
        path=state.path.filled(jnp.minimum(state.steps, _PATH_SIZE)),
    )


def _advance(state: _State, batches: tuple, value: Array | None) -> _State:
    return _Search(batches, value).advance(state)


class _Search:
    def __init__(self, batches: tuple, value: Array | None) -> None:
        self.batches, self.value, self.is_tuning = batches, value, value is None
        self.shape = batches[0].value_shape
        self.count = math.prod(self.shape)
        self.is_lam = np.arange(self.count + len(batches[0].family._open)) < self.count
        self.margins = jnp.asarray(1.0 * self.is_lam)
        self.lines = np.ones((1, 1), bool) if self.count == 1 else scan_lines(self.count)
        self.has_bins = any(batch.start.bins is not None for batch in batches)
        self.points = 14 if self.count == 1 else 8  # in a scan

    def span(self, point: Point) -> Array:
        return point.bounds[:, : self.count] - _BEYOND

    def _grid(self, point: Point) -> Array:
        rough, smooth = self.span(point)
        return jnp.linspace(smooth - 3, rough + 4, self.points)  # little happens nearer the ends

    def _widest(self, bounds: tuple) -> Array:
        """Among the curves that have a fit. A given λ stays at a log of 0, which stands for it."""
        ends, good = gather(self.batches, bounds)
        lower = jnp.min(ends[:, 0], 0, where=good[:, None], initial=700)
        upper = jnp.max(ends[:, 1], 0, where=good[:, None], initial=-700)
        return jnp.where(self.is_tuning | ~self.is_lam[None], jnp.stack([lower, upper]), 0)

    def first_state(self) -> _State:
        def start(curve: Any) -> tuple:
            zeros, zero = curve.system.zeros(), jnp.zeros(())
            blank = Reached(zeros, zeros, jnp.zeros((len(self.is_lam), *zeros.shape)), zero, zero)
            return _bounds(curve, curve.start.scale), (curve.start.logs, 1.0), blank

        bounds, logs, modes = zip(*map_pool(start, self.batches), strict=True)
        (logs, good), zeros, zero = total(self.batches, logs), 0 * self.margins, jnp.zeros(())
        point = Point(zeros, zero + jnp.inf, zeros, jnp.diag(zeros), zero, zero, self._widest(bounds), modes)
        rough, smooth = self.span(point)
        lams = jnp.maximum(smooth - 12.5, rough + 4) * self.is_tuning  # a few bends serve the first mode
        t = jnp.append(lams, logs / jnp.maximum(good, 1))
        descent = Descent.starting(point._replace(t=t), t)
        return _State(
            steps=jnp.array(0),
            done=jnp.asarray(good == 0),
            descent=descent,
            lines=(jnp.arange(len(self.lines)) == 0) & self.is_tuning,
            is_scanned=jnp.array(not self.is_tuning),
            rival=t * jnp.nan,
            starts=jnp.array(0),
            best=descent,
            on_bins=jnp.array(self.has_bins),
            path=Path(jnp.zeros((_PATH_SIZE, *self.shape)), jnp.zeros(_PATH_SIZE)),
        )

    def _visit(self, state: _State) -> tuple[Point, Array]:
        """The point at the trial, and how the score would change at each place in the scans."""
        last, t = state.descent.point, state.descent.trial
        value = jnp.exp(t[: self.count]).reshape(self.shape) if self.value is None else self.value
        places = jnp.where(self.lines[:, None], self._grid(last)[None], t[None, None, : self.count])
        # The flatter the score, the nearer to its mode must its slope be taken.
        enough = jnp.clip(10 * state.descent.gain**2, 1e-9, 0.05)
        common = (
            value,
            t[self.count :],
            t - last.t,
            state.steps == 0,
            state.on_bins,
            enough,
            places,
            state.lines,
        )
        found = map_pool(partial(_visit, self.is_tuning), self.batches, last.modes, common=common)
        sums, bounds, modes = zip(*found, strict=True)
        *numbers, heights = total(self.batches, sums)
        return Point._make([t, *numbers, self._widest(bounds), modes]), heights

    def _lowest_dip(self, state: _State, new: Point, heights: Array) -> tuple[Array, Array]:
        """The bottom and the depth of the lowest in the scans, other than the one that the descent is in."""
        grid, index, t = self._grid(state.descent.point), jnp.arange(self.points), new.t[: self.count]
        heights = jnp.where(state.lines[:, None], ranked(heights), jnp.inf)
        padded = jnp.pad(heights, ((0, 0), (1, 1)), mode="reflect")
        before, after = padded[:, :-2] - heights, padded[:, 2:] - heights
        shift = jnp.nan_to_num((before - after) / (before + after) / 2)
        bottoms = jnp.where((before >= 0) & (after >= 0), heights - (before - after) * shift / 4, jnp.inf)

        spacing = grid[1] - grid[0]
        place = jnp.clip(((t - grid[0]) / spacing)[np.argmax(self.lines, axis=1)], 0, self.points - 1)
        is_own = (jnp.abs(place[:, None] - index[None]) <= 1) & (state.steps > 0)
        bottoms = jnp.where(is_own, jnp.inf, ranked(bottoms))
        line, dip = jnp.divmod(jnp.argmin(bottoms), self.points)
        start = jnp.where(dip == 0, new.bounds[1, : self.count], grid[dip] + spacing * shift[line, dip])
        start = jnp.where(jnp.asarray(self.lines)[line] & (bottoms[line, dip] < jnp.inf), start, t)
        return jnp.append(start, new.t[self.count :]), bottoms[line, dip]

    def advance(self, state: _State) -> _State:
        new, heights = self._visit(state)
        descent, is_first = state.descent.after(new, self.margins), (state.steps == 0) & self.is_tuning
        point, rival = descent.point, state.rival
        is_scanned = state.is_scanned | (jnp.any(state.lines) & ~is_first)
        if self.is_tuning:
            start, depth = self._lowest_dip(state, new, heights)
            promising = depth < jnp.where(state.starts == 0, 0.5, -0.01)  # the quadratic is only a guide
            rival = jnp.where(
                is_first, jnp.where(self.is_lam, start, descent.trial), jnp.where(promising, start, rival)
            )

        failed = ~jnp.isfinite(point.score) | (state.steps >= _MAX_STEPS)
        ends = (descent.arrived & is_scanned) | descent.stalled | failed
        improved = ends & ((state.starts == 0) | (point.score < state.best.point.score - 1e-6))
        again = (improved | is_first) & ~failed & ~jnp.any(jnp.isnan(rival)) & (state.starts < _MAX_STARTS)
        again &= self.is_tuning

        loose = jnp.diag(point.hessian)[: self.count] < _FIRM
        lines = jnp.ones(1, bool) if self.count == 1 else jnp.append(False, loose)
        is_near = ~is_scanned & ~again & (descent.stride < 0.1)
        (values, scores), slot = state.path, jnp.minimum(state.steps, _PATH_SIZE - 1)
        value = jnp.exp(new.t[: self.count]).reshape(self.shape)
        state = _State(
            steps=state.steps + 1,
            done=ends & ~again,
            descent=select(again, Descent.starting(point, rival), descent),
            lines=lines & is_near,
            is_scanned=~again & (is_scanned | (is_near & ~jnp.any(lines))),
            rival=jnp.where(again, jnp.nan, rival),
            starts=state.starts + ends,
            best=select(improved, descent, state.best),
            on_bins=state.on_bins,
            path=Path(values.at[slot].set(value), scores.at[slot].set(new.score)),
        )
        return (
            select(state.done & state.on_bins, self._on_all_rows(state, lines), state)
            if self.has_bins
            else state
        )

    def _on_all_rows(self, state: _State, lines: Array) -> _State:
        """The search starts again from its answer, which one visit then usually confirms."""
        no, best = jnp.array(False), state.best
        point = best.point._replace(score=jnp.array(jnp.inf))
        descent = Descent.starting(point, best.end(self.margins))._replace(gain=jnp.zeros(()))
        lines &= self.is_tuning
        return state._replace(
            done=no, descent=descent, lines=lines, is_scanned=~jnp.any(lines), starts=jnp.array(0), on_bins=no
        )


def _bounds(curve: Any, scale: Array) -> Array:
    """Where counts are large, the span is set by the largest. So it also reaches down to a count of 1."""
    logs = jnp.log(jnp.stack([jnp.minimum(scale, 1 / curve.design.mean_weight), scale]))
    limits = jnp.log(jnp.array(curve.family.limits, float))[:, None] * jnp.ones((1, len(curve.family._open)))
    return jnp.hstack([curve.system.log_span() + logs[:, None] + _BEYOND, limits])


def _visit(is_tuning: bool, curve: Any, last: Reached, *common: Array) -> tuple:
    value, logs, shift, is_cold, on_bins, enough, places, lines = common
    posterior, family = (
        Posterior(curve.system, curve.rows, curve.start, on_bins),
        curve.family._with_logs(logs),
    )
    enough = (enough + 0.01 * curve.n * is_cold * is_tuning) * (curve.status < FIRST_FAILURE)
    mode = posterior.mode(family, value, last.after(shift), last.unknowns, is_cold, enough)
    found = posterior.expand(curve.family, logs, value, mode)

    def scan(line: tuple) -> Array:
        def score(value: Array) -> Array:
            return posterior.system.score(value, mode.sums, mode.unknowns, mode.force, found.tilt)

        def changes() -> Array:
            values = jnp.concatenate([jnp.exp(line[0]).reshape(-1, *value.shape), value[None]])
            scores = map_blocks(score, values, block_length(curve.matrix_size))
            return scores[:-1] - scores[-1]

        return only_if(line[1], changes, jnp.zeros(len(line[0])))

    heights = jax.lax.map(scan, (places, lines)) if is_tuning else jnp.zeros(())
    score = found.score + curve.reml_constant
    numbers = score, found.slope, found.hessian, found.error, mode.decrement, heights
    reached = Reached(mode.unknowns, mode.step, found.moves, found.tethered, found.faint)
    return numbers, _bounds(curve, found.scale), reached
