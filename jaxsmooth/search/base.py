"""What every search shares: its result, and how it scores and ranks values."""

from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.seam import Scorable, Smoother, block_size
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.loops import map_blocks
from jaxsmooth.trees import take

# Scores that differ by less than this share are equal up to rounding.
TIE = 1e-12
TOLERANCE = 1e-6  # in the log value


class Path(NamedTuple):
    """The values that a search tried, in order, and their scores."""

    values: Array
    scores: Array

    def filled(self, count: ArrayLike) -> "Path":
        """The first `count` entries, and then repeats of the last."""
        return take(self, jnp.minimum(jnp.arange(len(self.scores)), count - 1))


class Choice(NamedTuple):
    value: Array
    status: Array
    at_bound: Array
    path: Path
    misfits: Array | None = None  # a basis's scores for being too coarse, where a criterion chose the value

    @classmethod
    def unsearched(cls, value: Array, status: Array) -> "Choice":
        return cls(value, status, jnp.array(False), Path(jnp.zeros((0, *value.shape)), jnp.zeros(0)))


class Search(ABC):
    """Subclasses are pytrees."""

    by_criterion = True  # whether a score picks the value

    @abstractmethod
    def choose(self, problem: Scorable, criterion: Criterion) -> Choice: ...

    def width(self, problem: Scorable) -> int:
        """The number of values that it scores side by side."""
        return problem.scan_plan.size

    def path_length(self, smoother: Smoother) -> int:
        """The number of values that it records for each curve, where the user sets that."""
        return 1


def score_all(problem: Scorable, criterion: Criterion, values: Array) -> Array:
    return map_blocks(partial(criterion.score, problem), values, block_size(problem, criterion.reads_rows))


def expand(problem: Scorable, criterion: Criterion, t: Array) -> tuple[Array, Array, Array]:
    """The score at a log value, and the gradient and Hessian of its loss."""

    def loss(t: Array) -> tuple[Array, Array]:
        score = criterion.score(problem, jnp.exp(t))
        return criterion.loss(score, problem.n), score

    def gradient(t: Array) -> tuple[Array, tuple[Array, Array]]:
        slope, score = (jax.grad if t.ndim else jax.jacfwd)(loss, has_aux=True)(t)
        return slope, (score, slope)

    hessian, (score, slope) = jax.jacfwd(gradient, has_aux=True)(t)
    return score, slope, hessian


def scan_lines(count: int) -> Array:
    """Which of several values each scan moves: all together, and then each on its own."""
    return jnp.vstack([jnp.ones(count, bool), jnp.eye(count, dtype=bool)])


def ranked(scores: Array) -> Array:
    """Scores with NaN ranked last."""
    return jnp.where(jnp.isnan(scores), jnp.inf, scores)


def ties_for_best(scores: Array) -> Array:
    scores = ranked(scores)
    best = jnp.min(scores)
    return (scores == best) | (scores <= best + TIE * jnp.abs(best))


def score_status(scores: Array) -> Array:
    infinite = flag(~jnp.any(scores < jnp.inf), Status.NO_FINITE_SCORE)
    return worst(infinite, flag(jnp.all(jnp.isnan(scores)), Status.NAN_SCORE))
