"""The numbers that sum up a solved curve."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaincc

from jaxsmooth.families.dispersion import has_fixed_variance, has_information, noise_of
from jaxsmooth.families.implicit import solve
from jaxsmooth.families.problem import LaplaceProblem
from jaxsmooth.inference.bands import Spread
from jaxsmooth.seam.scoring import ESTIMATED, Totals
from jaxsmooth.search import criteria
from jaxsmooth.support.loops import only_if

_SPIKE = 8.0  # a little more than a spike at a single event gains


class Statistics(NamedTuple):
    spread: Spread  # of the working problem
    phi: Array  # what its σ² is a multiple of
    deviance: Array
    aic: Array
    dispersion: Array
    excess: Array  # the factor on the variance that a band allows for


def statistics_of(problem: LaplaceProblem, value: Array) -> Statistics:
    posterior, family = problem.posterior, problem.fitted_family
    system, rows, eta = posterior.system, posterior.rows, posterior.eta(problem.solved.unknowns)
    weights, residuals = problem.working_rows()
    df, pearson = system.factor(value, system.sums(weights)).df(), weights @ residuals**2
    df = problem.working().totals(value).df if problem.is_shaped else df
    noise = noise_of(family, weights, residuals)

    def variance(noise: Any) -> tuple[Array, Array]:
        return criteria.noise_variance(replace(problem, noise=noise), Totals(pearson, df))

    spread, phi = Spread(df, df, pearson, *variance(noise)), 1.0 if family.phi is None else family.phi
    log_likelihood = jnp.sum(rows.each(family.log_density, eta))
    dispersion = phi * variance(ESTIMATED)[0] if has_information(family) else jnp.nan
    return Statistics(
        spread=spread,
        phi=jnp.asarray(phi),
        deviance=jnp.sum(rows.each(family.deviance, eta)),
        aic=2 * (df + len(problem.solved.logs) - log_likelihood),
        dispersion=jnp.asarray(dispersion),
        excess=noise.scale(spread, problem.n).sigma2 if noise.known else jnp.ones(()),
    )


def marginal_score(problem: LaplaceProblem, value: Array) -> Array:
    if problem.is_shaped:
        problem = replace(problem, solved=solve((problem,), value)[1][0])
    loss, log_det = problem.posterior.score(problem.fitted_family, value, problem.solved.unknowns)
    return loss + log_det + problem.reml_constant


def null_deviance(problem: LaplaceProblem, value: Array) -> Array:
    """That of a constant, with the family's parameters as they are."""
    flat = problem.with_family_held().flat()
    return jnp.sum(flat.rows.each(flat.family.deviance, flat.eta()))


def test_against_constant(problem: LaplaceProblem, value: Array, excess: Array) -> tuple[Array, Array]:
    """Twice the log of a likelihood ratio, and its p-value.

    The penalised part is integrated out. So under a constant, each unpenalised direction adds a χ²₁, and
    each λ adds one at most half of the time. Unlike Wald's, the statistic does not
    collapse where a curve falls to 0.
    """
    posterior, family, unknowns = problem.posterior, problem.fitted_family, problem.solved.unknowns
    system, eta, flat = posterior.system, posterior.eta(unknowns), problem.flat()

    def log_det(weights: Array) -> Array:
        factor = system.factor(value, system.sums(weights))
        return factor.log_det() - factor.free_log_det()

    # With a few events the fit's own weights collapse, and would make a spike look cheap. The constant's
    # do not, but they overcharge for the tiny λ of a separated fit.
    own, at_flat = jax.lax.map(log_det, jnp.stack([problem.working_rows()[0], flat.working_rows()[0]]))
    cost = jnp.maximum(jnp.minimum(at_flat, own + _SPIKE), 0)
    gains = posterior.rows.each(family.log_density, eta) - flat.rows.each(
        flat.fitted_family.log_density, flat.eta()
    )
    gain = 2 * jnp.sum(gains) - system.penalty(value, unknowns)
    statistic = jnp.maximum(gain / excess - cost, 0)
    if has_fixed_variance(family):
        smoother = partial(_at_larger_lam, problem, value, gain, excess)
        statistic = jnp.fmax(statistic, only_if(excess > 1.1, smoother, jnp.zeros(())))

    count = value.size
    shares = np.array([math.comb(count, k) / 2**count for k in range(count + 1)])
    freedom = jnp.maximum(problem.df_limits()[0] - 1, 0) + np.arange(count + 1)
    tails = gammaincc(jnp.maximum(freedom, 1e-9) / 2, jnp.full(count + 1, statistic / 2))
    return statistic, jnp.where(statistic > 0, shares @ tails, 1)


def _at_larger_lam(problem: LaplaceProblem, value: Array, gain: Array, excess: Array) -> Array:
    """Extra noise leaves λ too small. This is the best statistic at larger ones, by the mode's quadratic."""
    system, (weights, residuals) = problem.system, problem.working_rows()
    sums, force = system.sums(weights), system.project(weights * residuals)

    def at(factor: Array) -> tuple[Array, Array]:
        own = system.factor(factor * value, sums)
        score = system.score(factor * value, sums, problem.solved.unknowns, force, 0 * force)
        return score - own.log_det(), own.log_det() - own.free_log_det()

    losses, costs = jax.lax.map(at, np.exp(1.5 * np.arange(20)))
    # The wiggly fit's own residuals understate the noise, so each λ takes REML's estimate of it.
    squares = weights @ residuals**2 + system.penalty(value, problem.solved.unknowns) + losses - losses[0]
    excesses = jnp.maximum(squares / (problem.n - problem.df_limits()[0]), excess)
    return jnp.max(((gain - losses + losses[0]) / excesses - costs)[1:])
