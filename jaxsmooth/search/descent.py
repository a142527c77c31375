"""Gradient descent on the log of the tuned value, with an optax optimiser."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.tree_util import Partial

from jaxsmooth.seam import Scorable, Smoother
from jaxsmooth.seam.scoring import near
from jaxsmooth.search.base import Choice, Path, Search, expand, scan_lines, score_all, ties_for_best
from jaxsmooth.search.criteria import Criterion
from jaxsmooth.search.implicit import at_minimum
from jaxsmooth.search.limits import log_range, too_rough
from jaxsmooth.search.newton import newton_step
from jaxsmooth.support.checks import MAX_REPEATS, require_count
from jaxsmooth.support.numerics import clamp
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
        optimizer: An optax optimiser, other than `lookahead`, `sam` and `sophia`. The default is
            `optax.adam(0.1)`. Reuse one object across calls, since a new one compiles afresh.
        steps: The most steps to take, up to 10⁶.
        start: λ or the bandwidth itself, shape (J,) for J penalties.
            The default is the best point of a coarse scan.
    """

    optimizer: Any = static(default=None, kw_only=False)
    steps: int = static(default=300)
    start: Any = traced(default=None, ndim=0)

    def __post_init__(self) -> None:
        require_count(self.steps, "steps", 1, MAX_REPEATS)
        if self.optimizer is not None and not {"init", "update"} <= set(dir(self.optimizer)):
            raise TypeError(f"`optimizer` is {self.optimizer!r}. Take one from optax, such as adam(0.1).")

    def width(self, problem: Scorable) -> int:
        return _COARSE

    def path_length(self, smoother: Smoother) -> int:
        return self.steps

    def choose(self, problem: Scorable, criterion: Criterion) -> Choice:
        import optax  # slow to import, and only this search needs it

        optimizer = optax.with_extra_args_support(self.optimizer or _default_optimizer())
        frozen, n = problem.frozen(), problem.n
        rough, smooth = log_range(frozen)
        lower, upper = jnp.minimum(rough, smooth), jnp.maximum(rough, smooth)

        def scored_loss(t: Array) -> tuple[Array, Array]:
            score = criterion.score(frozen, jnp.exp(clamp(t, lower, upper)))
            return criterion.loss(score, n), score

        def loss(t: Array) -> Array:
            return scored_loss(t.reshape(rough.shape))[0]

        def step(state: tuple) -> tuple:
            _, count, t, memory, path, _ = state
            (value, score), slope = jax.value_and_grad(scored_loss, has_aux=True)(t)
            update, memory = _update(optimizer, slope.ravel(), memory, t.ravel(), value, loss)
            following = jnp.clip(t + update.reshape(t.shape), lower, upper)
            at_df_limit = too_rough(frozen, jnp.exp(following))
            moving = jnp.any(_steepness(slope, value, n) > 1e-9) & jnp.all(jnp.isfinite(update))
            moving &= (count < self.steps) & ~at_df_limit
            path = Path(path.values.at[count].set(jnp.exp(t)), path.scores.at[count].set(score))
            return moving, count + 1, jnp.where(moving, following, t), memory, path, at_df_limit

        if self.start is None:
            t = _coarse_scan(frozen, criterion, rough, smooth)
        else:
            t = jnp.clip(jnp.log(self.start), lower, upper)
        path = Path(jnp.zeros((self.steps + 1, *t.shape)), jnp.zeros(self.steps + 1))
        state = (jnp.array(True), 0, t, optimizer.init(t.ravel()), path, jnp.array(False))
        _, count, t, _, path, at_df_limit = stop_gradient(jax.lax.while_loop(lambda s: s[0], step, state))

        path = path.filled(count)
        score, slope, hessian = expand(near(frozen, jnp.exp(t)), criterion, t)
        at_bound = (t == lower) | (t == upper) | at_df_limit
        blocked = at_df_limit | ((t == lower) & (slope >= 0)) | ((t == upper) & (slope <= 0))
        # It has converged within 1% of the minimum by Newton's estimate, or where the loss is flat.
        free = ~blocked & (_steepness(slope, criterion.loss(score, n), n) >= 1e-6)
        hessian = hessian.reshape(t.size, t.size)
        ahead = newton_step((slope * free).ravel(), free.ravel(), hessian, jnp.array(1.0))
        converged = jnp.all(~free.ravel() | ((jnp.abs(ahead) < 0.01) & (jnp.diag(hessian) > 0)))
        if not t.ndim:
            best, enclosed = _best_if_enclosed(path, loss)
            t, converged = jnp.where(enclosed & ~converged, best, t), converged | enclosed
        return at_minimum(problem, criterion, t, at_bound, converged, path)


def _update(optimizer: Any, slope: Array, memory: Any, t: Array, value: Array, loss: Callable) -> Any:
    """One step. Some optimisers take no scalars, so t is a vector."""
    try:
        return optimizer.update(slope, memory, t, value=value, grad=slope, value_fn=loss)
    except (TypeError, ValueError, AttributeError) as error:
        raise TypeError(
            "`optimizer` must step from the gradient, the loss and its function, as adam and lbfgs do. "
            f"lookahead, sam and sophia need a loop of their own. This one raised: {error}"
        ) from error


def _steepness(slope: Array, loss: Array, n: Array) -> Array:
    """The slope of n × the loss. A user's criterion may be in tiny units, so a small loss is the unit."""
    return n * jnp.abs(slope) / jnp.clip(jnp.abs(loss), 1e-300, 1)


def _best_if_enclosed(path: Path, loss: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The best log value on the path, and whether the loss is higher 1% away on both sides.

    At a kink, no gradient is small.
    """
    best = jnp.log(path.values[jnp.argmax(ties_for_best(path.scores))])
    return best, jnp.argmin(jax.lax.map(loss, best + np.array([0, -0.01, 0.01]))) == 0


def _coarse_scan(problem: Scorable, criterion: Criterion, rough: Array, smooth: Array) -> Array:
    """The best log value on a grid, or for several values on one line of grid points after another."""

    def score(problem: Scorable, value: Array) -> Array:
        return jnp.where(too_rough(problem, value), jnp.inf, criterion.score(problem, value))

    def best(grid: Array) -> Array:
        scores = score_all(problem, replace(criterion, score=Partial(score)), jnp.exp(grid))
        return grid[jnp.argmax(ties_for_best(scores))]

    grid = jnp.linspace(smooth, rough, _COARSE)
    if not smooth.ndim:
        return best(grid)
    moving = scan_lines(len(smooth))
    return jax.lax.scan(lambda t, mask: (best(jnp.where(mask[None], grid, t[None])), None), smooth, moving)[0]
