"""The range that a search covers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.seam import Scorable
from jaxsmooth.seam.scoring import DF_MARGIN
from jaxsmooth.search.base import Path, ties_for_best
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.loops import only_if


def most_df(problem: Scorable) -> Array:
    """A search stops at df = 0.9 × the distinct rows: one repeated row sends GCV to 0 at interpolation."""
    return 0.9 * problem.distinct_rows


def first_df(problem: Scorable) -> Array:
    """How far a scan must go at least. Rougher fits are dear to score on large data."""
    plan = problem.scan_plan
    return jnp.maximum(plan.first_df, plan.detail_df() if plan.detail_df else 0.0)


def rough_df(problem: Scorable, value: Array) -> Array:
    shortcut = problem.scan_plan.rough_df
    return problem.totals(value).df if shortcut is None else shortcut(value)


def scan_outward(problem: Scorable, scan: Callable[[Array, Array | bool], Path]) -> Path:
    """Repeat scan(highest df, whether the range ends there) ever further, while its best is its roughest."""
    end = jnp.minimum(most_df(problem), problem.df_limits()[1])
    if problem.scan_plan.first_df == math.inf:
        return scan(end, jnp.array(True))

    def is_last(df: Array) -> Array:
        return ~(1.5 * df < end)

    def widen(state: tuple, last: Array | bool) -> tuple:
        path = scan(jnp.where(last, end, state[1]), last)
        best = jnp.argmax(ties_for_best(path.scores))
        return jnp.logical_not(last) & (best >= len(path.scores) - 2), 8 * state[1], path

    blank = Path(jnp.zeros(problem.scan_plan.size), jnp.zeros(problem.scan_plan.size))
    state = jnp.array(True), first_df(problem), blank
    if on_cpu():  # the score then compiles once
        return jax.lax.while_loop(lambda s: s[0], lambda s: widen(s, is_last(s[1])), state)[2]
    state = jax.lax.while_loop(lambda s: s[0] & ~is_last(s[1]), partial(widen, last=False), state)
    return only_if(state[0], lambda: scan(end, True), state[2])


def log_range(problem: Scorable, needed: ArrayLike = True) -> tuple[Array, Array]:
    """The log values, rough then smooth, between which to search. Unless `needed`, the first is a guess."""
    rough, smooth = problem.log_span()
    if problem.smoother.value_shape:  # with several values, that limit is no box: see `too_rough`
        return rough, smooth
    least, most = problem.df_limits()
    target = most_df(problem)
    inside = (least + DF_MARGIN < target) & (target < most - DF_MARGIN)
    # A step is dear on large data, where the exact place of this end hardly matters.
    tolerance = jnp.minimum(1e-11 * target**2, 1e-1)
    found = solve_df(problem, partial(rough_df, problem), target, (rough, smooth), inside & needed, tolerance)
    return jnp.where(inside, found, jnp.where(target < most - DF_MARGIN, smooth, rough)), smooth


def too_rough(problem: Scorable, value: Array) -> Array:
    """Whether several values together pass the df at which `log_range` stops a single one."""
    if not problem.smoother.value_shape:
        return jnp.array(False)
    most = jnp.maximum(most_df(problem), problem.df_limits()[0] + len(value) * DF_MARGIN)
    return rough_df(problem, value) > most


def solve_df(problem: Scorable, df: Callable, target: Array, ends: tuple, needed: Array, tol: Any) -> Array:
    """The log value with this df. Its logit is nearly linear, so a secant needs few steps."""
    (least, most), (rough, smooth) = problem.df_limits(), ends

    def logit(df: Array) -> Array:
        return jnp.log(jnp.maximum(df - least, 0) / jnp.maximum(most - df, 0))

    def step(state: tuple) -> tuple:
        _, count, t, last_t, last_miss, rough, smooth = state
        miss = logit(df(jnp.exp(t))) - logit(target)
        rough, smooth = jnp.where(miss > 0, t, rough), jnp.where(miss > 0, smooth, t)
        slope = jnp.where(count == 0, 0.7 * jnp.sign(rough - smooth), (miss - last_miss) / (t - last_t))
        secant = t - miss / slope
        trusted = ((secant - rough) * (secant - smooth) <= 0) & ((count < 12) | (count % 2 == 0))
        # The secant's next error is about the product of its last two.
        done = (trusted & (jnp.abs(miss * last_miss) < tol)) | ~(jnp.abs(rough - smooth) > 1e-11)
        following = jnp.where(miss == 0, t, jnp.where(trusted, secant, (rough + smooth) / 2))
        return ~done & (miss != 0) & (count < 120), count + 1, following, t, miss, rough, smooth

    dear = problem.scan_plan.first_df < math.inf  # then even a guess may take passes over the rows
    guess = partial(problem.log_guess, target)
    start = jnp.clip(
        only_if(jnp.asarray(needed), guess, target) if dear else guess(),
        jnp.minimum(rough, smooth),
        jnp.maximum(rough, smooth),
    )
    state = (needed, 0, start, start, jnp.ones_like(start), rough, smooth)
    return jax.lax.while_loop(lambda state: state[0], step, state)[2]
