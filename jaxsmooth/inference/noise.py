"""How the noise variance changes along x.

The squared residuals are summed in bins that hold equal shares of the distinct x, where they are
about σ²χ² with Σ(1 − Lᵢᵢ) degrees of freedom. The bins' log variances get a random-walk prior. Half
of the prior goes to a constant, half is excess over the walk's step size, and the fits are averaged
by Laplace's approximation to their evidence. So the variance varies only as far as the data insist.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.seam import Problem
from jaxsmooth.support.levels import level_quantiles
from jaxsmooth.support.numerics import ratio

_BINS = 32
# The s.d. of a step: 0 is a constant, and the rest run from barely visible to a sevenfold jump.
_STEPS = np.append(0, np.geomspace(0.02, 2, 8))
_LOG_PRIOR = np.log(np.append(0.5, np.full(8, 0.5 / 8)))


class NoiseFunction(NamedTuple):
    """A factor on σ² for each variable in x, given at the middles of its bins. Shapes are (p, bins)."""

    middles: Array
    log_factors: Array
    log_variances: Array  # their variances, apart from that of σ² itself

    def at(self, x: Array) -> tuple[Array, Array]:
        """The factor at k points, and the variance of its log."""
        if not len(self.middles):
            return jnp.ones(len(x)), jnp.zeros(len(x))
        along = partial(jax.vmap(jnp.interp), x.reshape(len(x), -1).T, self.middles)
        log_factor, log_variance = along(self.log_factors).sum(axis=0), along(self.log_variances).sum(axis=0)
        return jnp.exp(log_factor), log_variance


def estimate_noise(problem: Problem, value: Array, varying: bool) -> NoiseFunction:
    """It is constant if the errors are modelled, x is a bare basis matrix, or the rows are gone."""
    design = problem.design.with_all_levels()
    modelled = problem.noise.known or design.correlation is not None
    if modelled or not (varying and design.levels.size and design.x.size):
        return NoiseFunction(*jnp.zeros((3, 0, _BINS)))
    residuals = problem.y - problem.fitted(value)
    used = (design.weights > 0) & jnp.isfinite(residuals)
    squares = design.weights * jnp.where(used, residuals, 0) ** 2
    freedom = jnp.where(used, jnp.maximum(1 - problem.leverage(value), 0), 0)
    freedom *= jnp.sum(squares) > problem.rounding  # rounding error says nothing about the noise
    squares *= ratio(jnp.sum(freedom), jnp.sum(squares))

    def one_variable(squares: Array, variable: tuple[Array, Array]) -> tuple[Array, NoiseFunction]:
        x, levels = variable
        quantiles = level_quantiles(levels, jnp.sum(levels < jnp.inf), 2 * _BINS - 1)
        bins = jnp.sum(x[None] > quantiles[1::2, None], axis=0)
        sums = jax.ops.segment_sum(jnp.stack([squares, freedom], axis=1), bins, _BINS)
        log_factors, log_variances = _smooth_log_variance(*sums.T)
        noise = NoiseFunction(quantiles[::2], log_factors, log_variances)
        # The next variable explains only what this one leaves.
        return squares * jnp.exp(-log_factors)[bins], noise

    variables = design.x.reshape(len(design.x), -1).T, jnp.atleast_2d(design.levels)
    return jax.lax.scan(one_variable, squares, variables)[1]


@jax.jit  # its shapes are fixed, so every band shares one trace
def _smooth_log_variance(squares: Array, freedom: Array) -> tuple[Array, Array]:
    """The posterior mean of each bin's log variance, and its variance beyond that of their level."""
    squares, freedom = squares + 1e-9, freedom + 1e-9  # with no data at all, the factor is 1

    def fit(step: Array) -> tuple[Array, Array, Array]:
        def newton(state: tuple, _: None) -> tuple[tuple, None]:
            logs = state[0]
            precision = squares * jnp.exp(-logs) / 2
            target, *rest = _random_walk(precision, precision * (logs + 1) - freedom / 2, step)
            return (logs + jnp.clip(target - logs, -2, 2), *rest), None

        start = (jnp.zeros(_BINS), jnp.zeros(_BINS), jnp.zeros(()))
        (logs, variances, log_det), _ = jax.lax.scan(newton, start, length=14)
        roughness = ratio(jnp.sum(jnp.diff(logs) ** 2), step**2)
        return logs, variances, -(freedom @ logs + squares @ jnp.exp(-logs) + roughness + log_det) / 2

    logs, variances, evidence = jax.vmap(fit)(jnp.asarray(_STEPS))
    shares = jax.nn.softmax(evidence + _LOG_PRIOR)
    mean = shares @ logs
    excess = shares @ (variances - variances[:1] + (logs - mean[None]) ** 2)
    return mean, jnp.maximum(excess, 0)


def _random_walk(precision: Array, information: Array, step: Array) -> tuple[Array, Array, Array]:
    """The means, variances and log-determinant of a random walk with a Gaussian observation of each bin."""

    def carry(message: Array, own: Array) -> tuple[Array, Array]:
        return (message + own) / (1 + step**2 * (message + own)[:1]), message

    own = jnp.stack([precision, information], axis=1)
    left, right = (jax.lax.scan(carry, jnp.zeros(2), own, reverse=back)[1] for back in (False, True))
    total, seen = left + own + right, left[:, 0] + precision
    log_det = jnp.sum(jnp.log1p(step**2 * seen[:-1])) + jnp.log(seen[-1])
    return total[:, 1] / total[:, 0], 1 / total[:, 0], log_det
