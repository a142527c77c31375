"""Newton's method toward one minimum of the Laplace score, whose Hessian is known only roughly."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.search.newton import RADIUS, lengthened, newton_step, next_radius
from jaxsmooth.trees import select

_ERROR = 3e-6  # the last step is not checked, if the steps shrink fast enough to leave less than this
_SETTLED = 1e-9  # the decrement at the last mode
_MAX_IDLE = 8
_JUMP = 10.0  # a start whose score is worse by more than this was a false lead


class Point(NamedTuple):
    t: Array  # the logs of the λ, and then of the family's parameters
    score: Array
    slope: Array
    hessian: Array
    error: Array  # of the score
    decrement: Array  # at its modes
    bounds: Array  # (2, entries)
    modes: Any


class Descent(NamedTuple):
    point: Point  # the best so far
    trial: Array
    is_jump: Array  # whether the trial starts it, and so need not be better
    radius: Array
    correction: Array  # what the Hessian lacks, from the changes in the gradient
    gain: Array  # that the trial promises
    idle: Array  # the steps that failed, or promised nothing
    pinned: Array  # the entries that a bound holds
    arrived: Array  # whether the trial is the minimum

    @classmethod
    def starting(cls, point: Point, trial: Array) -> "Descent":
        no, one = jnp.array(False), jnp.ones(())
        correction = jnp.zeros_like(point.hessian)
        return cls(point, trial, ~no, RADIUS * one, correction, one, jnp.array(0), trial != trial, no)

    @property
    def stride(self) -> Array:
        return _longest(self.trial - self.point.t)

    @property
    def stalled(self) -> Array:
        return self.idle >= _MAX_IDLE

    @property
    def converged(self) -> Array:
        return (self.gain < 1e-3) & (self.point.decrement < 1e-6)

    def end(self, margins: Array) -> Array:
        """An entry that its upper bound holds goes all the way there."""
        t, upper = jnp.where(self.arrived, self.trial, self.point.t), self.point.bounds[1]
        return jnp.where(self.pinned & (t >= upper - margins), upper, t)

    def after(self, new: Point, margins: Array) -> "Descent":
        """Given the point at the trial. A bound holds an entry within its margin, since some bounds move."""
        last, move = self.point, new.t - self.point.t
        tiny = (_longest(move) < 1e-3) & (new.error < 1)  # rounding hides such gains, but not their slope
        better = tiny | (new.score <= last.score + new.error + last.error + _JUMP * self.is_jump)
        better = (better & jnp.isfinite(new.score)) | ~jnp.isfinite(last.score)
        point, radius = select(better, new, last), next_radius(self.radius, move, better)
        correction = jnp.where(better & ~self.is_jump, _secant(self.correction, last, new), 0)

        t, (lower, upper), move = point.t, point.bounds, jnp.where(self.is_jump, 0, move)
        pinned = (t <= lower + margins) & (point.slope >= 0) | (t >= upper - margins) & (point.slope <= 0)
        slope = jnp.where(pinned | (jnp.abs(point.slope) < 1e-12), 0, point.slope)
        ahead = _newton_step(slope, ~pinned, point.hessian + correction, radius)
        long = jnp.where(radius < RADIUS, jnp.inf, jnp.clip(0.85 * jnp.abs(move), 0.3, 0.7))
        longer = lengthened(ahead, move, better, radius, long)
        trial, gain = jnp.where(pinned, t, jnp.clip(t + longer, lower, upper)), -slope @ ahead

        is_last = jnp.all((trial - t) ** 2 <= _ERROR * jnp.clip(jnp.abs(move), 10 * _ERROR, 0.3))
        idle = self.idle + ((gain < 1e-6) & (point.decrement < 1e-6) | ~better)
        arrived = is_last & (point.decrement < _SETTLED) & (radius == RADIUS)
        return Descent(point, trial, jnp.array(False), radius, correction, gain, idle, pinned, arrived)


def _longest(move: Array) -> Array:
    return jnp.max(jnp.abs(move), initial=0)


def _secant(correction: Array, last: Point, new: Point) -> Array:
    """Powell's symmetric update, in the scale of the Hessian. A long move says too little of its end."""
    move, sizes = new.t - last.t, jnp.abs(jnp.diag(new.hessian))
    miss = new.slope - last.slope - ((last.hessian + new.hessian) / 2 + correction) @ move
    along = sizes * move / (sizes @ move**2)
    half = jnp.outer(miss - (miss @ move) * along / 2, along)
    updated = correction + half + half.T
    share = jnp.max(jnp.abs(jnp.diag(updated)) / sizes, initial=0)
    return jnp.where((_longest(move) < 0.3) & (share < 10), updated * jnp.minimum(0.9 / share, 1), 0)


def _newton_step(slope: Array, free: Array, hessian: Array, radius: Array) -> Array:
    """One or two values need no eigenvalues, which a batch would find for one curve at a time."""
    if len(slope) > 2:
        return newton_step(slope, free, hessian, radius)
    size = jnp.abs(jnp.diag(hessian)) + jnp.abs(slope) / radius
    scale = jnp.where(free & (size > 0), jax.lax.rsqrt(size), 0)
    if len(slope) < 2:
        return -slope * scale**2
    coupling, scaled = jnp.clip(hessian[0, 1] * scale[0] * scale[1], -0.9, 0.9), slope * scale
    step = -scale * (scaled - coupling * scaled[::-1]) / (1 - coupling**2)
    return step / jnp.maximum(_longest(step) / radius, 1)
