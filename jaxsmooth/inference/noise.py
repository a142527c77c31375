"""How the noise variance changes along x.

The squared residuals are summed in bins that hold equal shares of the distinct x, where they are
about σ²χ² with Σ(1 − Lᵢᵢ) degrees of freedom. The bins' log variances get a random-walk prior. Half
of the prior goes to a constant, half is spread over the walk's step size, and the fits are averaged
by Laplace's approximation to their evidence. So the variance varies only as far as the data insist.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.levels import level_quantiles
from jaxsmooth.numerics import ratio
from jaxsmooth.seam import Problem

_BINS = 32
# The s.d. of a step: 0 is a constant, and the rest run from barely visible to a sevenfold jump.
_STEPS = np.append(0, np.geomspace(0.02, 2, 8))
_LOG_PRIOR = np.log(np.append(0.5, np.full(8, 0.5 / 8)))


class Noise(NamedTuple):
    """A factor on σ² for each variable in x, given at the middles of its bins. Shapes are (p, bins)."""

    middles: Array
    log_factors: Array
    doubts: Array  # their variances, apart from that of σ² itself

    def at(self, x: Array) -> tuple[Array, Array]:
        """The factor at k points, and the variance of its log."""
        if not len(self.middles):
            return jnp.ones(len(x)), jnp.zeros(len(x))
        log_factor, doubt = (
            jax.vmap(jnp.interp)(x.reshape(len(x), -1).T, self.middles, values).sum(axis=0)
            for values in (self.log_factors, self.doubts)
        )
        return jnp.exp(log_factor), doubt


def estimate_noise(problem: Problem, value: Array, varying: bool) -> Noise:
    """The noise function. It is constant if the errors are modelled, or x is a bare basis matrix."""
    design = problem.design.with_own_levels()
    if not (varying and design.levels.size and design.plain_errors):
        return Noise(*jnp.zeros((3, 0, _BINS)))
    residuals = problem.y - problem.fitted(value)
    used = (design.weights > 0) & jnp.isfinite(residuals)
    squares = design.weights * jnp.where(used, residuals, 0) ** 2
    freedom = jnp.where(used, jnp.maximum(1 - problem.leverage(value), 0), 0)
    freedom *= jnp.sum(squares) > problem.rounding  # rounding error says nothing about the noise
    squares *= ratio(jnp.sum(freedom), jnp.sum(squares))

    def one_variable(squares: Array, variable: tuple[Array, Array]) -> tuple[Array, Noise]:
        x, levels = variable
        quantiles = level_quantiles(levels, jnp.sum(levels < jnp.inf), 2 * _BINS - 1)
        bins = jnp.sum(x[None] > quantiles[1::2, None], axis=0)
        sums = jax.ops.segment_sum(jnp.stack([squares, freedom], axis=1), bins, _BINS)
        log_factors, doubts = _smooth_log_variance(*sums.T)
        noise = Noise(quantiles[::2], log_factors, doubts)
        # The next variable explains only what this one leaves.
        return squares * jnp.exp(-log_factors)[bins], noise

    variables = design.x.reshape(len(design.x), -1).T, jnp.atleast_2d(design.levels)
    return jax.lax.scan(one_variable, squares, variables)[1]


@jax.jit  # its shapes are fixed, so every band shares one trace
def _smooth_log_variance(squares: Array, freedom: Array) -> tuple[Array, Array]:
    """The posterior mean of each bin's log variance, and its variance beyond that of their level."""
    squares, freedom = squares + 1e-9, freedom + 1e-9  # with no data at all, the factor is 1

    def fit(step: Any) -> tuple[Array, Array, Array]:
        def newton(state: tuple, _: None) -> tuple[tuple, None]:
            logs = state[0]
            precision = squares * jnp.exp(-logs) / 2
            target, *rest = _random_walk(precision, precision * (logs + 1) - freedom / 2, step)
            return (logs + jnp.clip(target - logs, -2, 2), *rest), None

        start = (jnp.zeros(_BINS), jnp.zeros(_BINS), jnp.zeros(()))
        (logs, variances, log_det), _ = jax.lax.scan(newton, start, length=14)
        roughness = ratio(jnp.sum(jnp.diff(logs) ** 2), step**2)
        return logs, variances, -(freedom @ logs + squares @ jnp.exp(-logs) + roughness + log_det) / 2

    logs, variances, evidence = jax.vmap(fit)(_STEPS)
    shares = jax.nn.softmax(evidence + _LOG_PRIOR)
    mean = shares @ logs
    spread = shares @ (variances - variances[:1] + (logs - mean[None]) ** 2)
    return mean, jnp.maximum(spread, 0)


def _random_walk(precision: Array, information: Array, step: Array) -> tuple[Array, Array, Array]:
    """The means, variances and log-determinant of a random walk with a Gaussian observation of each bin."""

    def carry(message: Array, own: Array) -> tuple[Array, Array]:
        return (message + own) / (1 + step**2 * (message + own)[:1]), message

    own = jnp.stack([precision, information], axis=1)
    left, right = (jax.lax.scan(carry, jnp.zeros(2), own, reverse=back)[1] for back in (False, True))
    total, seen = left + own + right, left[:, 0] + precision
    log_det = jnp.sum(jnp.log1p(step**2 * seen[:-1])) + jnp.log(seen[-1])
    return total[:, 1] / total[:, 0], 1 / total[:, 0], log_det
