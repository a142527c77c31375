"""Gradient descent on the log of the tuned value, with any optax optimiser."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.checks import require_count
from jaxsmooth.criteria import Criterion
from jaxsmooth.numerics import clamp
from jaxsmooth.seam import Problem
from jaxsmooth.search.base import (
    Choice,
    Path,
    Search,
    expand,
    scan_lines,
    score_all,
    score_status,
    ties_for_best,
)
from jaxsmooth.search.implicit import follow_minimum
from jaxsmooth.search.limits import log_range, too_rough
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree, static, traced

_COARSE = 24


@cache  # a new optimiser object would compile afresh
def _default_optimizer() -> Any:
    import optax

    return optax.adam(0.1)


@pytree
class Descent(Search):
    """Follow `jax.grad` of log CV, log GCV, AICc or REML/n in the log of the tuned value.

    The whole loop is compiled. It stays within the range of the default search, and finds a local
    minimum. `fit.converged` tests the last gradient.

    Attributes:
        optimizer: Any optax optimiser. The default is `optax.adam(0.1)`. Reuse one object across
            calls, since a new one compiles afresh.
        steps: The most steps to take.
        start: λ or the bandwidth itself, shape (J,) for J penalties.
            The default is the best point of a coarse scan.
    """

    optimizer: Any = static(default=None, kw_only=False)
    steps: int = static(default=300)
    start: Any = traced(default=None, ndim=0)

    def __post_init__(self) -> None:
        require_count(self.steps, "steps", 1)
        if self.optimizer is not None and not (
            hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")
        ):
            raise TypeError(
                f"`optimizer` must come from optax, such as optax.adam(0.1), not {self.optimizer!r}."
            )

    def width(self, problem: Problem) -> int:
        return _COARSE

    def choose(self, problem: Problem, criterion: Criterion) -> Choice:
        import optax  # slow to import, and only this search needs it

        optimizer = optax.with_extra_args_support(self.optimizer or _default_optimizer())
        frozen, n = problem.frozen(), problem.n
        rough, smooth = log_range(frozen)
        lower, upper = jnp.minimum(rough, smooth), jnp.maximum(rough, smooth)

        def scored_loss(t: Array) -> tuple[Array, Array]:
            score = criterion.score(frozen, jnp.exp(clamp(t, lower, upper)))
            return criterion.loss(score, n), score

        def loss(t: Array) -> Array:
            return scored_loss(t)[0]

        def step(state: tuple) -> tuple:
            _, count, t, memory, path, _ = state
            (value, score), slope = jax.value_and_grad(scored_loss, has_aux=True)(t)
            update, memory = optimizer.update(slope, memory, t, value=value, grad=slope, value_fn=loss)
            following = jnp.clip(t + update, lower, upper)
            walled = too_rough(frozen, jnp.exp(following))
            moving = jnp.any(n * jnp.abs(slope) > 1e-9) & jnp.all(jnp.isfinite(update)) & (count < self.steps)
            moving &= ~walled
            path = Path(path.values.at[count].set(jnp.exp(t)), path.scores.at[count].set(score))
            return moving, count + 1, jnp.where(moving, following, t), memory, path, walled

        if self.start is None:
            t = _coarse_scan(frozen, criterion, rough, smooth)
        else:
            t = jnp.clip(jnp.log(self.start), lower, upper)
        path = Path(jnp.zeros((self.steps + 1, *t.shape)), jnp.zeros(self.steps + 1))
        state = (jnp.array(True), 0, t, optimizer.init(t), path, jnp.array(False))
        _, count, t, _, path, walled = jax.lax.stop_gradient(jax.lax.while_loop(lambda s: s[0], step, state))

        path = path.filled(count)
        _, slope, hessian = expand(frozen.near(jnp.exp(t)), criterion, t)
        curvature = jnp.diag(hessian) if t.ndim else hessian
        at_bound = (t == lower) | (t == upper) | walled
        blocked = walled | ((t == lower) & (slope >= 0)) | ((t == upper) & (slope <= 0))
        # Within 1% of the minimum by Newton's estimate, or on a plain where no value is any better.
        converged = blocked | (jnp.abs(slope) < 0.01 * curvature) | (n * jnp.abs(slope) < 1e-6)
        if not t.ndim:
            best, enclosed = _best_if_enclosed(path)
            t, converged = jnp.where(enclosed & ~converged, best, t), converged | enclosed
        return Choice(
            value=jnp.exp(follow_minimum(problem, criterion, t, at_bound)),
            status=jnp.maximum(score_status(path.scores), flag(~jnp.all(converged), Status.NOT_CONVERGED)),
            at_bound=jnp.any(at_bound),
            path=path,
        )


def _best_if_enclosed(path: Path) -> tuple[Array, Array]:
    """The best log value on the path, and whether worse ones lie within 1% on both sides.

    The score of a compact kernel can have its minimum at a kink, where no gradient is small.
    """
    t = jnp.log(path.values)
    best = t[jnp.argmax(ties_for_best(path.scores))]
    near = jnp.abs(t - best) < 0.01
    return best, jnp.any(near & (t < best)) & jnp.any(near & (t > best))


def _coarse_scan(problem: Problem, criterion: Criterion, rough: Array, smooth: Array) -> Array:
    """The best log value on a grid, or for several values on one line of grid points after another."""

    def score(problem: Problem, value: Array) -> Array:
        return jnp.where(too_rough(problem, value), jnp.inf, criterion.score(problem, value))

    def best(grid: Array) -> Array:
        scores = score_all(problem, criterion._replace(score=score), jnp.exp(grid))
        return grid[jnp.argmax(ties_for_best(scores))]

    grid = jnp.linspace(smooth, rough, _COARSE)
    if not smooth.ndim:
        return best(grid)
    moving = scan_lines(len(smooth))
    return jax.lax.scan(lambda t, mask: (best(jnp.where(mask[None], grid, t[None])), None), smooth, moving)[0]
