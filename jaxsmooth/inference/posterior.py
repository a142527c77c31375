"""The posterior of λ and σ² for a smoother with one penalty, with the curve integrated out.

The model is y = f + ε, with Var εᵢ = σ²/wᵢ and a prior on f proportional to exp(−λ penalty / 2σ²).
Given λ, σ² is inverse-gamma. Integrating it out too leaves a density in the one number t = log λ.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.seam import Problem, Totals, block_size
from jaxsmooth.search.limits import log_range
from jaxsmooth.support.loops import map_blocks
from jaxsmooth.support.programs import as_partial, snapshot
from jaxsmooth.trees import pytree, traced

_CELLS = 71


@pytree
class Prior:
    """Priors for `sample`. The defaults are proper, and free of the units of x and y.

    Attributes:
        df: The log density of df, up to a constant, as a JAX function of one number. The default is
            uniform. Either way it is confined to the range of the default search.
        sigma2_shape: The shape of σ²'s inverse-gamma prior.
        sigma2_scale: Its scale, in the squared units of y. The default is the RSS that rounding y
            would leave. So the prior is 1/σ² in effect, wherever the data can tell.
    """

    df: Callable[[Array], Array] | None = None
    sigma2_shape: Any = traced(default=1e-3, ndim=0)
    sigma2_scale: Any = traced(default=None, ndim=0)

    def __post_init__(self) -> None:
        if callable(self.df):
            object.__setattr__(self, "df", as_partial(self.df))

    def current(self) -> "Prior":
        """The prior for a compiled sampler, with the values that its density captures now."""
        if self.df is None:
            return self
        return replace(self, df=snapshot(as_partial(self.df), jax.ShapeDtypeStruct((), float)))

    def sigma2_given(self, problem: Problem, totals: Totals) -> tuple[Array, Array]:
        """The shape and scale of σ²'s posterior at one λ."""
        scale = problem.rounding if self.sigma2_scale is None else self.sigma2_scale
        return self.sigma2_shape + (problem.n - problem.df_limits()[0]) / 2, scale + totals.penalized_rss / 2  # type: ignore[operator]

    def log_likelihood(self, problem: Problem, totals: Any) -> Array:
        if problem.noise.known:
            return -(totals.log_det + totals.penalized_rss) / 2
        shape, scale = self.sigma2_given(problem, totals)
        return -totals.log_det / 2 - shape * jnp.log(scale)


def totals_at(problem: Problem, t: Array) -> Totals:
    return map_blocks(problem.totals, jnp.exp(t), block_size(problem, reads_rows=False))


class Table(NamedTuple):
    """The posterior of t, in equal cells that hold all but about 1e-12 of it."""

    edges: Array
    log_prior: Array  # its density in each cell
    log_mass: Array  # the posterior's, normalised

    def quantile(self, shares: ArrayLike) -> Array:
        return jnp.interp(shares, jnp.append(0, jnp.cumsum(jnp.exp(self.log_mass))), self.edges)


def tabulate(problem: Problem, prior: Prior, passes: int) -> Table:
    """Each pass narrows the range to where the last one found the mass."""

    def narrow(ends: Array, _: None) -> tuple[Array, Table]:
        edges = jnp.linspace(ends[0], ends[1], _CELLS + 1)
        totals = totals_at(problem, edges)
        log_prior = jnp.log(jnp.abs(jnp.diff(totals.df)) + 1e-14)
        if prior.df is not None:
            log_prior += jax.vmap(prior.df)((totals.df[1:] + totals.df[:-1]) / 2)
        heights = prior.log_likelihood(problem, totals)
        log_mass = jax.nn.log_softmax(log_prior + jnp.logaddexp(heights[1:], heights[:-1]))
        (first, last) = (jnp.argmax(cells > -30) for cells in (log_mass, log_mass[::-1]))
        return jnp.stack([edges[first], edges[_CELLS - last]]), Table(edges, log_prior, log_mass)

    tables = jax.lax.scan(narrow, jnp.stack(log_range(problem)), length=passes)[1]
    return jax.tree.map(lambda leaf: leaf[-1], tables)


class Chains(NamedTuple):
    """Draws of shape (chains, draws)."""

    lam: Array
    df: Array
    sigma: Array


def run_chains(
    key: Array, problem: Problem, prior: Prior, lam: Array | None, shape: tuple[int, int]
) -> Chains:
    """Independence Metropolis–Hastings on t, unless λ is given, and then an exact draw of σ².

    Proposals come from the tabulated posterior, so they are scored side by side and nearly all are
    accepted. The chains need no warm-up.
    """
    keys = jax.random.split(key, 3)
    if lam is None:
        table = tabulate(problem, prior, passes=3)
        t = table.quantile(jax.random.uniform(keys[0], shape)).ravel()
        totals, lam = totals_at(problem, t), jnp.exp(t)
        middles = (table.edges[1:] + table.edges[:-1]) / 2
        proposed = table.log_mass[jnp.clip(jnp.searchsorted(table.edges, t) - 1, 0, _CELLS - 1)]
        log_prior = jnp.interp(t, middles, jnp.maximum(table.log_prior, -1e3))
        excess = (prior.log_likelihood(problem, totals) + log_prior - proposed).reshape(shape)
        kept = jax.vmap(_accept)(excess, jax.random.exponential(keys[1], shape))
        kept += shape[1] * jnp.arange(shape[0])[:, None]
        lam, totals = jax.tree.map(lambda leaf: leaf[kept], (lam, totals))
    else:
        lam, totals = jax.tree.map(lambda leaf: jnp.full(shape, leaf), (lam, problem.totals(lam)))
    if problem.noise.known:
        return Chains(lam, totals.df, jnp.ones(shape))
    sigma2_shape, scale = prior.sigma2_given(problem, totals)
    return Chains(lam, totals.df, jnp.sqrt(scale / jax.random.gamma(keys[2], sigma2_shape, shape)))


def _accept(excess: Array, slack: Array) -> Array:
    """The proposal that a chain holds at each step, given log(target / proposal density) for each."""

    def step(held: Array, index: Array) -> tuple[Array, Array]:
        held = jnp.where(excess[index] + slack[index] > excess[held], index, held)
        return held, held

    return jax.lax.scan(step, jnp.array(0), jnp.arange(len(excess)))[1]
