"""MCMC over the curve, λ and σ²."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.engines.penalized.shaped import Shaped
from jaxsmooth.errors.options import Errors
from jaxsmooth.inference.posterior import Chains, Prior, run_chains
from jaxsmooth.results.fit import Fit
from jaxsmooth.seam import Problem, Smoother, block_size
from jaxsmooth.seam.either import on_own_side
from jaxsmooth.seam.scoring import relaxed
from jaxsmooth.status import FIRST_FAILURE
from jaxsmooth.support.checks import MAX_REPEATS, require, require_count, require_level, require_name
from jaxsmooth.support.loops import map_blocks
from jaxsmooth.support.optional import load
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.progress import task
from jaxsmooth.trees import pytree
from jaxsmooth.verbs.fit import DEFAULT, fit

_PRIOR = Prior()


@pytree
class Posterior:
    """Draws from `sample`. Every result has the leading axes (chains, draws).

    Attributes:
        fit: The REML fit to the same data.
    """

    fit: Fit
    chains: Chains
    key: Array

    @property
    def lam(self) -> Array:
        return self.chains.lam

    @property
    def df(self) -> Array:
        return self.chains.df

    @property
    def sigma(self) -> Array:
        """The noise s.d. at weight 1."""
        return self.chains.sigma

    def predict(self, x_new: ArrayLike, deriv: int = 0) -> Array:
        """Draws of the curve or a derivative. Every call reads the same curves."""
        points, layout, shape = self.fit._points(x_new, deriv, draws=self.lam.size)
        curves = _curves(self.key, self.fit.problem, self.chains, points[: layout.size], deriv)
        return layout.restore(curves).reshape(*self.lam.shape, *shape)

    def band(
        self, x_new: ArrayLike, deriv: int = 0, level: float = 0.95, kind: str = "pointwise"
    ) -> tuple[Array, Array]:
        """A credible band: equal-tailed if `"pointwise"`, or `"simultaneous"` over these points."""
        require_level(level)
        require_name(kind, "kind", ("pointwise", "simultaneous"))
        curves = self.predict(x_new, deriv)
        curves = curves.reshape(-1, *curves.shape[2:])
        if kind == "pointwise":
            lower, upper = jnp.quantile(curves, jnp.array([1 - level, 1 + level]) / 2, axis=0)
            return lower, upper
        mean, sd = curves.mean(axis=0, keepdims=True), curves.std(axis=0, keepdims=True)
        largest = jnp.nanmax((jnp.abs(curves - mean) / sd).reshape(len(curves), -1), axis=1)
        half_width = jnp.quantile(largest, level) * sd[0]
        return mean[0] - half_width, mean[0] + half_width

    def to_arviz(self, x_new: ArrayLike | None = None) -> Any:
        """ArviZ's container, whose posterior has `lam`, `df`, `sigma` and, at any given points, `curve`."""
        arviz = load("arviz", extra="arviz")
        draws = self.chains._asdict() | ({} if x_new is None else {"curve": self.predict(x_new)})
        # ArviZ 1 renamed it, and needs a newer Python than jaxsmooth does.
        convert = getattr(arviz, "convert_to_datatree", None) or arviz.convert_to_inference_data
        return convert({name: np.asarray(values) for name, values in draws.items()})

    def __repr__(self) -> str:
        return f"Posterior of a {type(self.fit.smoother).__name__}, (chains, draws) = {self.lam.shape}"


def sample(
    key: Array,
    x: ArrayLike,
    y: ArrayLike,
    smoother: Smoother = DEFAULT,
    *,
    weights: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    errors: Errors = None,
    chains: int = 4,
    draws: int = 1000,
    prior: Prior = _PRIOR,
) -> Posterior:
    """Draw from the posterior of a smoother with one penalty, under noise of constant variance.

    The curve is integrated out while λ and σ² are drawn, and is then an exact draw given them. If
    the smoother has a `lam`, it stays fixed. The data are as for `fit`, for one curve. What `errors`
    estimates, be it ρ or the weights, is held fixed.
    """
    require_count(chains, "chains", 1)
    require_count(draws, "draws", 1)
    require_count(int(chains) * int(draws), "chains × draws", 1, 10 * MAX_REPEATS)
    if isinstance(smoother, Smoother) and (not smoother.penalized or smoother.value_shape):
        raise ValueError(
            f"`sample` needs one penalty, and {type(smoother).__name__} has none or several. Use PSpline, "
            "Penalized or SmoothingSpline, or take fit.draws(key, x_new)."
        )
    for name in ("sigma2_shape", "sigma2_scale"):
        if (number := getattr(prior, name)) is not None:
            require(number > 0, number, name, "A proper prior needs it above 0.")
    fitted = fit(x, y, smoother, weights=weights, sigma=sigma, errors=errors)
    if fitted.status.ndim:
        raise ValueError("`sample` takes one curve. Map it over a batch with jax.vmap, with a key for each.")
    chain_key, curve_key = jax.random.split(key)
    lam = None if smoother.value is None else fitted.choice.value
    with task("sampling") as job:
        job.may_be_long()
        found = _chains(chain_key, fitted.problem, fitted.status, prior.current(), lam, (chains, draws))
        return Posterior(fit=fitted, chains=jax.block_until_ready(found), key=curve_key)


@compiled("shape")
def _chains(key: Array, problem: Problem, status: Array, prior: Prior, lam: Any, shape: tuple) -> Chains:
    found = on_own_side(
        lambda problem: run_chains(key, relaxed(problem), prior, lam, shape), problem.frozen()
    )
    return jax.tree.map(lambda leaf: jnp.where(status < FIRST_FAILURE, leaf, jnp.nan), found)


@compiled("deriv")
def _curves(key: Array, problem: Problem, chains: Chains, x: Array, deriv: int) -> Array:
    def draw(problem: Problem, item: tuple[Array, Array, Array]) -> Array:
        key, lam, sigma = item
        if isinstance(problem, Shaped):
            return problem.curve_of(problem.confinement(lam)(sigma * problem.theta_error(key, lam)))(x, deriv)
        return problem.curve(lam)(x, deriv) + sigma * problem.draw_error(key, lam, x, deriv)

    items = jax.random.split(key, chains.lam.size), chains.lam.ravel(), chains.sigma.ravel()
    block = max(1, block_size(problem) // 8)
    return on_own_side(lambda problem: map_blocks(partial(draw, problem), items, block), problem)
