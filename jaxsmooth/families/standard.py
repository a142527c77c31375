"""The Poisson, binomial, negative binomial and gamma families."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.families.family import Family
from jaxsmooth.support.numerics import ratio
from jaxsmooth.support.special import beta_chance, gamma_chance, log_factorial, log_rising, stirling, xlogx

_COUNTS = "A count must be 0 or more. Use NaN to leave a row out."


class Poisson(Family):
    """Counts with the variance μ, and a log link. With `weights`, y is a rate and its weight the exposure."""

    valid = _COUNTS

    def admits(self, y: Any) -> Any:
        return y >= 0

    def kernel(self, y: Array, eta: Array, weight: Array) -> Array:
        return weight * (y * eta - jnp.exp(eta))

    def log_density(self, y: Array, eta: Array, weight: Array) -> Array:
        return self.kernel(y, eta, weight) + weight * y * jnp.log(weight) - log_factorial(weight * y)

    def information(self, eta: Array, weight: Array) -> Array:
        return weight * jnp.exp(eta)

    def deviance(self, y: Array, eta: Array, weight: Array) -> Array:
        return 2 * (weight * (xlogx(y) - y) - self.kernel(y, eta, weight))

    def cdf(self, y: Array, eta: Array, weight: Array) -> Array:
        return 1 - gamma_chance(jnp.maximum(weight * y + 1, 1e-12), weight * jnp.exp(eta))

    def spacing(self, weight: Array) -> Array:
        return 1 / weight


class Binomial(Family):
    """Proportions, or outcomes of 0 and 1, with a logit link. A row's weight is its number of trials."""

    link = "logit"
    valid = (
        "A binomial y lies between 0 and 1. Divide the successes by the trials, and give those as `weights`."
    )

    def admits(self, y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def kernel(self, y: Array, eta: Array, weight: Array) -> Array:
        return weight * (y * eta - jax.nn.softplus(eta))

    def log_density(self, y: Array, eta: Array, weight: Array) -> Array:
        ways = log_factorial(weight) - log_factorial(weight * y) - log_factorial(weight * (1 - y))
        return self.kernel(y, eta, weight) + ways

    def information(self, eta: Array, weight: Array) -> Array:
        return weight * jax.nn.sigmoid(eta) * jax.nn.sigmoid(-eta)

    def deviance(self, y: Array, eta: Array, weight: Array) -> Array:
        return 2 * (weight * (xlogx(y) + xlogx(1 - y)) - self.kernel(y, eta, weight))

    def cdf(self, y: Array, eta: Array, weight: Array) -> Array:
        failures, more = jnp.maximum(weight * (1 - y), 1e-12), jnp.maximum(weight * y + 1, 1e-12)
        return jnp.where(y < 1, beta_chance(failures, more, jax.nn.sigmoid(-eta)), 1)

    def spacing(self, weight: Array) -> Array:
        return 1 / weight


class NegativeBinomial(Family):
    """Counts with the variance μ + μ²/θ, and a log link. A row's weight multiplies its log-density.

    Attributes:
        theta: θ, or None to have it chosen. Counts that vary no more than a Poisson's get 10⁹.
    """

    theta: Any = None

    valid = _COUNTS
    limits = (1e-6, 1e9)

    def admits(self, y: Any) -> Any:
        return y >= 0

    def kernel(self, y: Array, eta: Array, weight: Array) -> Array:
        return weight * (y * eta - (y + self.theta) * jnp.log1p(jnp.exp(eta) * (1 / self.theta)))

    def log_density(self, y: Array, eta: Array, weight: Array) -> Array:
        return self._varying(y, eta, weight) - weight * log_factorial(y)

    def _varying(self, y: Array, eta: Array, weight: Array) -> Array:
        return self.kernel(y, eta, weight) + weight * log_rising(self.theta, y)

    def information(self, eta: Array, weight: Array) -> Array:
        return weight / (jnp.exp(-eta) + 1 / self.theta)

    def deviance(self, y: Array, eta: Array, weight: Array) -> Array:
        best = xlogx(y) - (y + self.theta) * jnp.log1p(y / self.theta)
        return 2 * (weight * best - self.kernel(y, eta, weight))

    def cdf(self, y: Array, eta: Array, weight: Array) -> Array:
        mean, more = jnp.exp(eta), jnp.maximum(y + 1, 1e-12)
        theta = jnp.minimum(self.theta, 1e5 * (1 + mean))  # beyond which `betainc` loses its digits
        return beta_chance(theta, more, theta / (theta + mean))

    def spacing(self, weight: Array) -> Array:
        return jnp.ones_like(weight)

    def guess(self, y: Array, eta: Array, weight: Array) -> dict[str, Array]:
        mean = jnp.exp(eta)
        squares, excess = weight @ mean**2, weight @ ((y - mean) ** 2 - mean)
        return {"theta": 1 / jnp.clip(ratio(excess, squares), 0.05 * ratio(weight @ mean, squares), 10)}


class Gamma(Family):
    """Positive values with the variance φμ²/weight, and a log link.

    Attributes:
        scale: φ, the squared coefficient of variation, or None to have it chosen. `se` takes Pearson's.
    """

    scale: Any = None

    valid = (
        "A gamma response must be above 0. Use NaN to leave a row out, or fit the zeros apart as binomial."
    )
    phi = property(lambda self: self.scale)

    def admits(self, y: Any) -> Any:
        return y > 0

    def kernel(self, y: Array, eta: Array, weight: Array) -> Array:
        return self.deviance(y, eta, weight) * (-0.5 / self.scale)

    def log_density(self, y: Array, eta: Array, weight: Array) -> Array:
        shape = weight / self.scale
        return self.kernel(y, eta, weight) + jnp.log(shape / (2 * math.pi)) / 2 - stirling(shape) - jnp.log(y)

    def information(self, eta: Array, weight: Array) -> Array:
        return weight / self.scale

    def deviance(self, y: Array, eta: Array, weight: Array) -> Array:
        residuals = jnp.log(y) - eta
        return 2 * weight * (jnp.expm1(residuals) - residuals)

    def cdf(self, y: Array, eta: Array, weight: Array) -> Array:
        return gamma_chance(weight / self.scale, weight / self.scale * y * jnp.exp(-eta))

    def guess(self, y: Array, eta: Array, weight: Array) -> dict[str, Array]:
        return {"scale": jnp.sum(self.deviance(y, eta, weight)) / jnp.sum(weight > 0)}


FAMILIES: dict[str, Any] = {
    "poisson": Poisson,
    "binomial": Binomial,
    "negative_binomial": NegativeBinomial,
    "gamma": Gamma,
}
