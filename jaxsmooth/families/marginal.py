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
from jaxsmooth.search import Path
from jaxsmooth.search.base import ranked, scan_lines
from jaxsmooth.search.newton import RADIUS, lengthened, newton_step, next_radius
from jaxsmooth.status import FIRST_FAILURE
from jaxsmooth.support.loops import block_length, map_blocks, only_if, sparingly
from jaxsmooth.trees import select

_BELOW, _ABOVE = math.log(1e5), math.log(1e3)  # the bounds lie so far outside the span of λ
_LAST_STEP = 1e-3  # it is not checked, if the steps shrink fast enough to leave under `_ERROR`
_ERROR = 3e-6
_SETTLED = 1e-9  # the decrement at the last mode
_FIRM = 8.0  # a λ is scanned again if the score has less curvature in its log, which is about a term's df
_MAX_STEPS, _MAX_IDLE, _MAX_STARTS, _PATH_SIZE = 200, 8, 8, 32


class _Curve(NamedTuple):
    """A mode, with what foretells the next."""

    unknowns: Array
    step: Array
    moves: Array
    tethered: Array

    def after(self, shift: Array) -> Array:
        """Far away, a mode levels off."""
        return self.unknowns + self.step + jnp.tensordot(2 * jnp.tanh(shift / 2), self.moves, 1)


class _Point(NamedTuple):
    t: Array  # the logs of the λ, and then of the parameters
    score: Array
    slope: Array
    hessian: Array
    error: Array
    decrement: Array
    span: Array  # (2, J), at these weights
    curves: tuple[_Curve, ...]  # of each batch


class _End(NamedTuple):
    point: _Point
    t: Array
    pinned: Array
    converged: Array


class _State(NamedTuple):
    count: Array
    done: Array
    point: _Point
    trial: Array
    is_jump: Array  # whether the trial starts a descent
    radius: Array
    correction: Array  # what the Hessian lacks, from the changes in the gradient
    idle: Array  # steps that promised no gain
    lines: Array  # to scan at the trial
    is_scanned: Array  # whether this descent has had its scan
    rival: Array  # the start of another dip, or NaN
    starts: Array
    best: _End
    path: Path


class Minimum(NamedTuple):
    t: Array
    pinned: Array  # which entries a bound holds
    at_bound: Array  # whether any λ is outside its span
    converged: Array
    score: Array
    slope: Array
    hessian: Array
    unknowns: tuple[Array, ...]  # of each batch
    tethered: tuple[Array, ...]
    path: Path


def minimize(batches: tuple, value: Array | None = None) -> Minimum:
    """For frozen problems, over the parameters alone if a `value` is given. It has no derivative."""
    search = _Search(batches, value)
    state, rows = search.first_state(), batches[0].design.weights.shape[-1]

    def advance(state: _State) -> _State:
        # A `vmap` then works only on the curves that have not finished.
        width = block_length(8 * rows + batches[0].matrix_size)
        return sparingly(~state.done, _advance, state, batches, value, search.limits, block=width)

    state = jax.lax.while_loop(lambda state: ~state.done, advance, state)
    (point, t, pinned, converged), count = state.best, search.count
    shift = t - point.t
    return Minimum(
        t=t,
        pinned=pinned,
        at_bound=jnp.any((t[:count] <= point.span[0]) | (t[:count] >= point.span[1])),
        converged=converged,
        score=point.score,
        slope=point.slope,
        hessian=point.hessian,
        unknowns=map_pool(lambda _, own, shift: own.after(shift), batches, point.curves, common=(shift,)),
        tethered=tuple(own.tethered for own in point.curves),
        path=state.path.filled(jnp.minimum(state.count, _PATH_SIZE)),
    )


def _advance(state: _State, batches: tuple, value: Array | None, limits: Array) -> _State:
    return _Search(batches, value, limits).advance(state)


def _union(batches: tuple, spans: tuple) -> Array:
    """The widest ends among the curves that have a fit."""
    ends, good = gather(batches, spans)
    good = good[:, None]
    low, high = (
        jnp.min(ends[:, 0], 0, where=good, initial=700),
        jnp.max(ends[:, 1], 0, where=good, initial=-700),
    )
    return jnp.stack([low, high])


class _Search:
    def __init__(self, batches: tuple, value: Array | None, limits: Array | None = None) -> None:
        self.batches, self.value, self.is_tuning = batches, value, value is None
        self.shape = batches[0].value_shape
        self.count = math.prod(self.shape)
        self.lines = np.ones((1, 1), bool) if self.count == 1 else scan_lines(self.count)
        self.points = 14 if self.count == 1 else 8  # in a scan
        self.limits = _union(batches, map_pool(_log_limits, batches)) if limits is None else limits

    def first_state(self) -> _State:
        def start(curve: Any) -> tuple:
            zeros, size = curve.system.zeros(), self.count + len(curve.start.logs)
            blank = _Curve(zeros, zeros, jnp.zeros((size, *zeros.shape)), jnp.zeros(()))
            return curve.system.log_span() + jnp.log(curve.start.scale), (curve.start.logs, 1.0), blank

        spans, logs, curves = zip(*map_pool(start, self.batches), strict=True)
        span, (logs, good) = _union(self.batches, spans), total(self.batches, logs)
        # A few bends are enough for the first mode.
        lams = jnp.maximum(span[1] - 12.5, span[0] + 4) if self.is_tuning else jnp.zeros(self.count)
        t, zero, no = jnp.append(lams, logs / jnp.maximum(good, 1)), jnp.zeros(()), jnp.array(False)
        square = jnp.zeros((len(t), len(t)))
        point = _Point(t, jnp.array(jnp.inf), 0 * t, square, zero, zero, span, curves)
        return _State(
            count=jnp.array(0),
            done=jnp.asarray(good == 0),
            point=point,
            trial=t,
            is_jump=~no,
            radius=jnp.array(RADIUS),
            correction=square,
            idle=jnp.array(0),
            lines=(jnp.arange(len(self.lines)) == 0) & self.is_tuning,
            is_scanned=jnp.array(not self.is_tuning),
            rival=t * jnp.nan,
            starts=jnp.array(0),
            best=_End(point, t, t != t, no),
            path=Path(jnp.zeros((_PATH_SIZE, *self.shape)), jnp.zeros(_PATH_SIZE)),
        )

    def _grid(self, span: Array) -> Array:
        return jnp.linspace(span[1] - 3, span[0] + 4, self.points)  # little happens nearer the ends

    def _visit(self, state: _State) -> tuple[_Point, Array]:
        """The expansion at the trial, and how the score would change at each point of the scans."""
        batches, t = self.batches, state.trial
        value = jnp.exp(t[: self.count]).reshape(self.shape) if self.value is None else self.value
        places = jnp.where(
            self.lines[:, None], self._grid(state.point.span)[None], t[None, None, : self.count]
        )
        common = value, t[self.count :], t - state.point.t, state.count == 0, places, state.lines
        found = map_pool(partial(_visit, self.is_tuning), batches, state.point.curves, common=common)
        sums, spans, curves = zip(*found, strict=True)
        *numbers, heights = total(batches, sums)
        return _Point(t, *numbers, _union(batches, spans), curves), heights  # type: ignore[call-arg]

    def _bounds(self, point: _Point) -> tuple[Array, Array]:
        lams = point.span + np.array([[-_BELOW], [_ABOVE]]) if self.is_tuning else jnp.zeros((2, self.count))
        lower, upper = jnp.hstack([lams, self.limits])
        return lower, upper

    def _rival(self, state: _State, new: _Point, heights: Array) -> tuple[Array, Array]:
        """The bottom of the lowest dip in the scans, other than the one that the descent is in."""
        grid, index, t = self._grid(state.point.span), jnp.arange(self.points), new.t[: self.count]
        heights = jnp.where(state.lines[:, None], ranked(heights), jnp.inf)
        padded = jnp.pad(heights, ((0, 0), (1, 1)), mode="reflect")
        before, after = padded[:, :-2] - heights, padded[:, 2:] - heights
        shift = jnp.nan_to_num((before - after) / (before + after) / 2)
        bottoms = jnp.where((before >= 0) & (after >= 0), heights - (before - after) * shift / 4, jnp.inf)

        spacing = grid[1] - grid[0]
        place = jnp.clip(((t - grid[0]) / spacing)[jnp.argmax(self.lines, axis=1)], 0, self.points - 1)
        is_own = (jnp.abs(place[:, None] - index[None]) <= 1) & (state.count > 0)
        bottoms = jnp.where(is_own, jnp.inf, ranked(bottoms))
        line, dip = jnp.divmod(jnp.argmin(bottoms), self.points)
        start = jnp.where(
            dip == 0, self._bounds(new)[1][: self.count], grid[dip] + spacing * shift[line, dip]
        )
        start = jnp.where(jnp.asarray(self.lines)[line] & (bottoms[line, dip] < jnp.inf), start, t)
        return jnp.append(start, new.t[self.count :]), bottoms[line, dip]

    def advance(self, state: _State) -> _State:
        (new, heights), last, count = self._visit(state), state.point, self.count
        move = new.t - last.t
        tiny = _longest(move) < 1e-3  # rounding hides such gains from the score, but not from its slope
        better = state.is_jump | (new.score <= last.score + new.error + last.error) | (tiny & (new.error < 1))
        point = select(better, new, last)
        radius = jnp.where(state.is_jump, RADIUS, next_radius(state.radius, move, better))
        correction = jnp.where(better & ~state.is_jump, _secant(state.correction, last, new), 0)

        # The bounds of λ move with the weights, so one that is near enough holds.
        (lower, upper), margin = self._bounds(point), (np.arange(len(move)) < count) * 1.0
        low, high = (
            (point.t <= lower + margin) & (point.slope >= 0),
            (point.t >= upper - margin) & (point.slope <= 0),
        )
        pinned = low | high | (lower == upper)
        slope = jnp.where(pinned | (jnp.abs(point.slope) < 1e-12), 0, point.slope)
        ahead = _newton_step(slope, ~pinned, point.hessian + correction, radius)
        gain = -slope @ ahead
        ahead = lengthened(
            ahead, jnp.where(state.is_jump, 0, move), better, radius, jnp.clip(0.85 * jnp.abs(move), 0.3, 0.7)
        )
        trial = jnp.where(pinned, point.t, jnp.clip(point.t + ahead, lower, upper))

        stride, is_first = _longest(trial - point.t), (state.count == 0) & self.is_tuning
        idle = jnp.where(state.is_jump, 0, state.idle + ((gain < 1e-6) & (point.decrement < 1e-6) | ~better))
        is_last = stride**2 <= _ERROR * jnp.clip(_longest(move), 10 * _ERROR, _LAST_STEP**2 / _ERROR)
        arrived = is_last & (point.decrement < _SETTLED)
        failed = ~jnp.isfinite(point.score) | (state.count >= _MAX_STEPS)
        is_scanned, rival = state.is_scanned, state.rival
        if self.is_tuning:
            start, depth = self._rival(state, new, heights)
            looked = jnp.any(state.lines) & better & ~is_first
            promising = depth < jnp.where(state.starts == 0, 0.5, -0.01)  # the quadratic is only a guide
            is_scanned, rival = is_scanned | looked, jnp.where(looked & promising, start, rival)
            trial = jnp.where(is_first & (np.arange(len(move)) < count), start, trial)
        stalled = idle >= _MAX_IDLE
        ends = (arrived & is_scanned & ~is_first) | stalled | failed

        converged = ~failed & (gain < 1e-3) & (point.decrement < 1e-6)
        end = _End(point, jnp.where(high, upper, jnp.where(arrived, trial, point.t)), pinned, converged)
        improved = ends & ((state.starts == 0) | (point.score < state.best.point.score - 1e-6))
        again = (
            improved & ~failed & ~jnp.any(jnp.isnan(rival)) & (state.starts < _MAX_STARTS) & self.is_tuning
        )
        loose = jnp.diag(point.hessian)[:count] < _FIRM
        lines = jnp.ones(1, bool) if count == 1 else jnp.append(False, loose)
        wanted = ~is_scanned & ~is_first & ~ends & (stride < 0.1)
        slot = jnp.minimum(state.count, _PATH_SIZE - 1)
        values, scores = state.path
        return _State(
            count=state.count + 1,
            done=ends & ~again,
            point=point,
            trial=jnp.where(again, rival, trial),
            is_jump=again | is_first,
            radius=radius,
            correction=correction,
            idle=idle,
            lines=lines & wanted,
            is_scanned=~again & (is_scanned | (wanted & ~jnp.any(lines))),
            rival=jnp.where(again, jnp.nan, rival),
            starts=state.starts + ends,
            best=select(improved, end, state.best),
            path=Path(
                values.at[slot].set(jnp.exp(new.t[:count]).reshape(self.shape)),
                scores.at[slot].set(new.score),
            ),
        )


def _log_limits(curve: Any) -> Array:
    return jnp.log(jnp.array(curve.family.limits, float))[:, None] * jnp.ones((1, len(curve.family._open)))


def _visit(is_tuning: bool, curve: Any, last: _Curve, *common: Array) -> tuple:
    value, logs, shift, is_cold, places, lines = common
    posterior, family = curve.posterior, curve.family._with_logs(logs)
    system = posterior.system
    enough = jnp.where(is_cold & is_tuning, 0.05 + 0.01 * curve.n, 0.05) * (curve.status < FIRST_FAILURE)
    mode = posterior.mode(family, value, last.after(shift), last.unknowns, is_cold, enough)
    found = posterior.expand(curve.family, logs, value, mode)

    def scan(line: tuple) -> Array:
        def score(value: Array) -> Array:
            return system.score(value, mode.sums, mode.unknowns, mode.force, found.tilt)

        def changes() -> Array:
            values = jnp.concatenate([jnp.exp(line[0]).reshape(-1, *value.shape), value[None]])
            scores = map_blocks(score, values, block_length(curve.matrix_size))
            return scores[:-1] - scores[-1]

        return only_if(line[1], changes, jnp.zeros(len(line[0])))

    heights = jax.lax.map(scan, (places, lines)) if is_tuning else jnp.zeros(())
    numbers = (
        found.score + curve.reml_constant,
        found.slope,
        found.hessian,
        found.error,
        mode.decrement,
        heights,
    )
    own = _Curve(mode.unknowns, mode.step, found.moves, found.tethered)
    return numbers, system.log_span() + jnp.log(found.scale), own


def _longest(move: Array) -> Array:
    return jnp.max(jnp.abs(move), initial=0)


def _secant(correction: Array, last: _Point, new: _Point) -> Array:
    """Powell's symmetric update, in the scale of the Hessian. A long move says too little of its end."""
    move = new.t - last.t
    miss = new.slope - last.slope - ((last.hessian + new.hessian) / 2 + correction) @ move
    along = jnp.abs(jnp.diag(new.hessian)) * move
    along /= along @ move
    updated = (
        correction + jnp.outer(miss, along) + jnp.outer(along, miss) - (miss @ move) * jnp.outer(along, along)
    )
    is_mild = jnp.all(jnp.abs(jnp.diag(updated)) <= 0.8 * jnp.abs(jnp.diag(new.hessian)))
    return jnp.where((_longest(move) < 0.3) & is_mild, updated, 0)


def _newton_step(slope: Array, free: Array, hessian: Array, radius: Array) -> Array:
    """One or two values need no eigenvalues, which a batch would find for one curve at a time."""
    if len(slope) > 2:
        return newton_step(slope, free, hessian, radius)
    size = jnp.abs(jnp.diag(hessian)) + jnp.abs(slope) / radius
    scale = jnp.where(free & (size > 0), jax.lax.rsqrt(size), 0)
    if len(slope) < 2:
        return -slope * scale**2
    coupling, scaled = jnp.clip(hessian[0, 1] * scale[0] * scale[1], -0.9, 0.9), slope * scale
    return -scale * (scaled - coupling * scaled[::-1]) / (1 - coupling**2)
