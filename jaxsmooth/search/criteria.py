"""Scores of one curve at one value of the tuned parameter, written once against the seam."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsmooth.seam import Scorable, Totals
from jaxsmooth.support.numerics import EPS, ratio
from jaxsmooth.support.programs import snapshot
from jaxsmooth.trees import pytree, static

Score = Callable[[Scorable, Array], Array]


def _inf_unless(exists: Array, formula: Callable[[Array], Array], operand: Array) -> Array:
    """The formula, or +∞. The operand is masked too, or its gradient would be NaN."""
    return jnp.where(exists, formula(jnp.where(exists, operand, 1)), jnp.inf)


def _above_rounding(problem: Scorable, squares: Array) -> Array:
    """Residuals at the rounding level of y all count alike, so that rounding never chooses a fit."""
    return jnp.maximum(squares, problem.rounding)


def df(problem: Scorable, value: Array) -> Array:
    """tr L."""
    return problem.totals(value).df


def rss(problem: Scorable, value: Array) -> Array:
    """Σ wᵢ(yᵢ − ŷᵢ)²."""
    return problem.totals(value).rss


def noise_variance(problem: Scorable, totals: Totals) -> tuple[Array, Array]:
    """σ², which is NaN at df = n, and the degrees of freedom of that estimate."""
    if problem.noise.known:
        return jnp.ones(()), jnp.full((), jnp.inf)
    if problem.noise.pooled is not None:
        return problem.noise.pooled
    freedom = problem.n - totals.df
    return jnp.where(freedom > 1e3 * EPS * problem.n, ratio(totals.rss, freedom), jnp.nan), freedom


def cv(problem: Scorable, value: Array) -> Array:
    """Σ wᵢ(yᵢ − f̂₋ᵢ(xᵢ))², and +∞ if a left-out fit does not exist."""
    return _above_rounding(problem, problem.left_out_squares(value))


def gcv(problem: Scorable, value: Array) -> Array:
    """RSS / (1 − df/n)², and +∞ at df = n."""
    totals = problem.totals(value)
    slack = 1 - totals.df / problem.n
    squares = _above_rounding(problem, totals.rss)
    return _inf_unless(slack > 1e3 * EPS, lambda slack: squares / slack**2, slack)


def gcv_taylor(problem: Scorable, value: Array) -> Array:
    """RSS (1 + 2 df/n), the form that GCV takes at large n."""
    totals = problem.totals(value)
    return totals.rss * (1 + 2 * totals.df / problem.n)


def aicc(problem: Scorable, value: Array) -> Array:
    """log(RSS/n) + 1 + 2(df + 1)/(n − df − 2), and +∞ for df ≥ n − 2. With known errors, χ² + 2 df."""
    totals, n = problem.totals(value), problem.n
    if problem.noise.known:
        return totals.rss + 2 * totals.df
    slack = n - totals.df - 2
    complexity = _inf_unless(slack > 1e3 * EPS * n, lambda slack: 2 * (totals.df + 1) / slack, slack)
    return jnp.log(_above_rounding(problem, totals.rss) / n) + 1 + complexity


def reml(problem: Scorable, value: Array) -> Array:
    """−2 × the restricted log-likelihood, with an unknown σ² profiled out. It needs a penalty."""
    (penalized_rss, log_det), design = problem.likelihood(value), problem.design
    if penalized_rss is None or log_det is None:
        raise ValueError(
            f'REML needs a penalty; {type(problem.smoother).__name__} has none. Use "aicc", "cv" or "gcv".'
        )
    nullity = problem.df_limits()[0]
    squares = _above_rounding(problem, penalized_rss)
    free = problem.n - nullity
    misfit = _inf_unless(free > 0, lambda free: free * (1 + jnp.log(2 * jnp.pi * squares / free)), free)
    if problem.noise.known:
        misfit = penalized_rss + free * jnp.log(2 * jnp.pi)
    return misfit + log_det - design.log_weights + nullity * jnp.log(design.mean_weight)


@pytree
class Criterion:
    """A score to select by."""

    name: str = static()
    score: Partial
    # loss(score, n) has the score's minimum, and gradients of about the same size in any units of y.
    loss: Callable[[Array, Array], Array] = static(default=lambda score, n: score)
    reads_rows: bool = static(default=True)
    relaxes: bool = static(default=False)  # whether it is that of the fit without any constraints

    def current(self, problem: Scorable) -> Self:
        """The criterion for a compiled search of this problem, with what its score captures now."""
        return self


@pytree
class UserCriterion(Criterion):
    """The user's own function, which may read variables that change between calls."""

    def current(self, problem: Scorable) -> Self:
        ndim = problem.status.ndim
        curve = jax.tree.map(lambda a: jax.ShapeDtypeStruct(np.shape(a)[ndim:], jnp.result_type(a)), problem)
        value = jax.ShapeDtypeStruct(problem.smoother.value_shape, float)
        return replace(self, score=snapshot(self.score, curve, value))


CRITERIA = {
    "cv": Criterion(name="CV", score=Partial(cv), loss=lambda score, n: jnp.log(score)),
    "gcv": Criterion(name="GCV", score=Partial(gcv), loss=lambda score, n: jnp.log(score), reads_rows=False),
    "aicc": Criterion(name="AICc", score=Partial(aicc), reads_rows=False),
    "reml": Criterion(
        name="REML", score=Partial(reml), loss=lambda score, n: score / n, reads_rows=False, relaxes=True
    ),
}
