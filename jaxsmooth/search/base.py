"""What every search shares: its result, its range, and the derivative of the value that it finds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth import linalg
from jaxsmooth.criteria import Criterion
from jaxsmooth.loops import map_blocks
from jaxsmooth.seam import Problem
from jaxsmooth.seam.problem import DF_MARGIN
from jaxsmooth.status import Status, flag

# Scores that differ by less than this share are equal up to rounding.
TIE = 1e-12


class Path(NamedTuple):
    """The values that a search tried, in order, and their scores."""

    values: Array
    scores: Array

    def filled(self, count: ArrayLike) -> "Path":
        """The first `count` entries, and then repeats of the last."""
        index = jnp.minimum(jnp.arange(len(self.scores)), count - 1)
        return Path(self.values[index], self.scores[index])


class Choice(NamedTuple):
    value: Array
    status: Array
    at_bound: Array
    path: Path


class Search(ABC):
    """Subclasses are pytrees."""

    @abstractmethod
    def choose(self, problem: Problem, criterion: Criterion) -> Choice: ...

    @abstractmethod
    def width(self, problem: Problem) -> int:
        """The number of values that it scores side by side."""


def score_all(problem: Problem, criterion: Criterion, values: Array) -> Array:
    return map_blocks(partial(criterion.score, problem), values, criterion.block_size(problem))


def expand(problem: Problem, criterion: Criterion, t: Array) -> tuple[Array, Array, Array]:
    """The score at a log value, and the gradient and Hessian of its loss."""

    def loss(t: Array) -> tuple[Array, Array]:
        score = criterion.score(problem, jnp.exp(t))
        return criterion.loss(score, problem.n), score

    def gradient(t: Array) -> tuple[Array, tuple[Array, Array]]:
        slope, score = (jax.grad if t.ndim else jax.jacfwd)(loss, has_aux=True)(t)
        return slope, (score, slope)

    hessian, (score, slope) = jax.jacfwd(gradient, has_aux=True)(t)
    return score, slope, hessian


def ranked(scores: Array) -> Array:
    """Scores with NaN ranked last."""
    return jnp.where(jnp.isnan(scores), jnp.inf, scores)


def ties_for_best(scores: Array) -> Array:
    scores = ranked(scores)
    best = jnp.min(scores)
    return (scores == best) | (scores <= best + TIE * jnp.abs(best))


def score_status(scores: Array) -> Array:
    return jnp.maximum(
        flag(~jnp.any(scores < jnp.inf), Status.NO_FINITE_SCORE),
        flag(jnp.all(jnp.isnan(scores)), Status.NAN_SCORE),
    )


def most_df(problem: Problem) -> Array:
    """A search stops at df = 0.9 × the distinct rows: one repeated row sends GCV to 0 at interpolation."""
    return 0.9 * problem.distinct_rows


def scan_outward(problem: Problem, scan: Callable[[Array, Array], Path]) -> Path:
    """scan(df, whether that is the end of the range), to a larger df while the best lies at the rough end."""
    end = jnp.minimum(most_df(problem), problem.df_limits()[1])
    if problem.scan_plan.first_df == math.inf:
        return scan(end, jnp.array(True))

    def widen(state: tuple) -> tuple:
        df = state[1]
        is_last = ~(1.5 * df < end)
        path = scan(jnp.where(is_last, end, df), is_last)
        best = jnp.argmax(ties_for_best(path.scores))
        return ~is_last & (best >= len(path.scores) - 2), 8 * df, path

    blank = Path(jnp.zeros(problem.scan_plan.size), jnp.zeros(problem.scan_plan.size))
    return jax.lax.while_loop(
        lambda state: state[0], widen, (jnp.array(True), float(problem.scan_plan.first_df), blank)
    )[2]


def log_range(problem: Problem, needed: ArrayLike = True) -> tuple[Array, Array]:
    """The log values, rough then smooth, between which to search. Unless `needed`, the first is a guess."""
    rough, smooth = problem.log_span()
    if problem.value_shape:  # with several values, that limit is no box: see `too_rough`
        return rough, smooth
    least, most = problem.df_limits()
    target = most_df(problem)
    inside = (least + DF_MARGIN < target) & (target < most - DF_MARGIN)
    # A step is dear on large data, where the exact place of this end hardly matters.
    tolerance = jnp.minimum(1e-11 * target**2, 1e-1)
    found = solve_df(problem, problem.rough_df, target, (rough, smooth), inside & needed, tolerance)
    return jnp.where(inside, found, jnp.where(target < most - DF_MARGIN, smooth, rough)), smooth


def too_rough(problem: Problem, value: Array) -> Array:
    """Whether several values together pass the df at which `log_range` stops a single one."""
    if not problem.value_shape:
        return jnp.array(False)
    most = jnp.maximum(most_df(problem), problem.df_limits()[0] + len(value) * DF_MARGIN)
    return problem.totals(value).df > most


def solve_df(
    problem: Problem, df: Callable[[Array], Array], target: Array, ends: tuple, needed: Array, tolerance: Any
) -> Array:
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
        done = (trusted & (jnp.abs(miss * last_miss) < tolerance)) | ~(jnp.abs(rough - smooth) > 1e-11)
        following = jnp.where(miss == 0, t, jnp.where(trusted, secant, (rough + smooth) / 2))
        return ~done & (miss != 0) & (count < 120), count + 1, following, t, miss, rough, smooth

    start = jnp.clip(problem.log_guess(target), jnp.minimum(rough, smooth), jnp.maximum(rough, smooth))
    state = (needed, 0, start, start, jnp.ones_like(start), rough, smooth)
    return jax.lax.while_loop(lambda state: state[0], step, state)[2]


def follow_minimum(problem: Problem, criterion: Criterion, t: Array, at_bound: Array) -> Array:
    """The log value t, moving with the problem as the minimum does.

    At a bound, a single value moves as its fixed df does. Among several, those at a bound stay put.
    """
    score, captured = jax.closure_convert(criterion.score, problem, t)

    def condition(t: Array, problem: Problem, at_bound: Array, captured: list) -> Array:
        if t.ndim:
            return jnp.where(at_bound, t, jax.grad(lambda t: score(problem, jnp.exp(t), *captured))(t))
        slope = jax.jacfwd(lambda t: score(problem, jnp.exp(t), *captured))(t)
        return jnp.where(at_bound, problem.totals(jnp.exp(t)).df, slope)

    return follow_root(condition, jax.lax.stop_gradient(t), (problem, at_bound, captured))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def follow_root(condition: Callable[..., Array], t: Array, args: tuple) -> Array:
    """t, with the derivative that keeps condition(t, *args) constant (the implicit function theorem).

    Unlike `lax.custom_root`, it does not trace the condition unless it is differentiated.
    """
    return t


@follow_root.defjvp
def _follow_root_jvp(condition: Callable[..., Array], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    t, args = follow_root(condition, *primals), primals[1]
    slope = jax.jacfwd(condition)(t, *args)
    _, change = jax.jvp(partial(condition, t), args, tangents[1])
    if t.ndim:
        idle = jnp.diag(slope) == 0
        inverse = linalg.solve(jnp.where(idle[:, None] | idle[None], jnp.eye(len(t)), slope), jnp.eye(len(t)))
        return t, jnp.where(idle, 0, -inverse @ change)
    return t, change * jnp.where(slope != 0, -1 / jnp.where(slope != 0, slope, 1), 0)
