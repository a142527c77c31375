"""Quantiles, and the loss that stands for a likelihood of them.

The residuals of an earlier fit calibrate that loss. They give it a width, which follows the noise along x,
and a rate, at which its information is the estimate's precision. They also move its level, to undo the bias
that the width would bring.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit

from jaxsmooth.families.family import Family
from jaxsmooth.families.pinball import Pinball
from jaxsmooth.inference.noise import relative_means
from jaxsmooth.seam import Design, Noise
from jaxsmooth.seam.scoring import Scale
from jaxsmooth.support.numerics import ratio, rough_order
from jaxsmooth.trees import pytree, static, traced

_WIDTH, _DF = 0.5, 8.0  # of the rule for the width, which takes a curve to have so many df


class Quantile(Family):
    """The curve under which a given share of y lies. A row's weight multiplies its loss.

    Attributes:
        level: That share, between 0 and 1. A list adds a leading batch axis. Its curves are fitted apart,
            and then sorted at each x, so they never cross.
    """

    level: Any = traced(ndim=0, kw_only=False)

    link = "identity"
    _columns = ("deviance",)

    def log_density(self, y: Array, eta: Array, weight: Array) -> Array:
        """The asymmetric Laplace's, at a scale of 1."""
        return jnp.log(self.level * (1 - self.level)) - self.deviance(y, eta, weight) / 2

    def admits(self, y: Any) -> Any:
        return y == y

    def deviance(self, y: Array, eta: Array, weight: Array) -> Array:
        """Twice the pinball loss."""
        return 2 * weight * (y - eta) * (self.level - (y < eta))


class Sample(NamedTuple):
    """Weighted values, in order."""

    values: Array
    shares: Array  # of the weight, up to the middle of each

    @classmethod
    def of(cls, values: Array, weights: Array) -> "Sample":
        last = jnp.max(values, where=weights > 0, initial=-jnp.inf)
        order = rough_order(jnp.where(weights > 0, values, jnp.inf))
        values, weights = jnp.where(weights > 0, values, last)[order], weights[order] / jnp.sum(weights)
        return cls(values, jnp.cumsum(weights) - weights / 2)

    def quantiles(self, *levels: Any) -> Array:
        return jnp.interp(jnp.stack(levels), self.shares, self.values)


def _mean(design: Design, values: Array) -> Array:
    return design.weights @ jnp.where(design.weights > 0, values, 0) / jnp.sum(design.weights)


def noise_scales(design: Design, residuals: Array, least: Array) -> Array:
    """About the size of each row's residual. A wild one counts for no more than several ordinary ones."""
    sizes = jnp.abs(residuals) + least
    most, nearly_all = Sample.of(sizes, design.weights).quantiles(0.75, 0.95)
    rest = _mean(design, jnp.sqrt(jnp.minimum(sizes, nearly_all))) ** 2 / 3  # in case most y are equal
    typical = jnp.clip(rest, most, 30 * most)
    sizes = jnp.minimum(sizes, 6 * typical)
    return _mean(design, sizes) * relative_means(design, sizes)


def calibrated(design: Design, level: Array, residuals: Array, scales: Array, inflation: Array) -> tuple:
    """The loss, and the residual at the quantile. Correlation multiplies a variance by `inflation`."""
    errors, shares = residuals / scales, design.weights / jnp.sum(design.weights)
    n, spread = 1 / jnp.sum(shares**2), level * (1 - level)
    # The width as a share of the rows, which balances its bias against the variance that it saves.
    share = jnp.minimum(_WIDTH * spread ** (2 / 3) * (_DF / (n + _DF)) ** (1 / 3), spread / 3)
    # The density comes from the quantiles on either side, which in a tail are nearly linear in the log-odds.
    reach = jnp.maximum(3 * share / spread, jnp.log1p(3 * _DF / (n * spread)) / 1.5)
    odds = jnp.clip(logit(level) + reach * np.array([-1, 0, 1]), -jnp.log(2 * n), jnp.log(2 * n))
    odds = odds.at[0].min(jnp.log(2 * n) - reach).at[2].max(reach - jnp.log(2 * n))
    ends = Sample.of(errors, design.weights).quantiles(*jax.nn.sigmoid(odds))
    held = jnp.diff(odds)
    slopes = ratio(jnp.diff(ends), held) + 0.1 * spread  # the floor serves where many y are equal
    width = share / spread * jnp.sum(held) / jnp.sum(held / slopes)

    moved = shares @ jax.nn.sigmoid((ends[1] - errors) / width)
    most = jnp.minimum(3.4 * share**2 / spread + 4 / n, spread / 2)  # that a smooth density would ask for
    moved = jnp.clip(moved, level - most, level + most)
    # Rates in proportion to the widths leave the plain pinball loss. Inverse variances would gain a little,
    # but a curve that bends most where it is noisiest, as in growth, would then be far too stiff there.
    factors = shares * scales / (shares**2 @ scales)
    rates = factors * share / ((spread - share) * inflation)
    return Pinball(moved, rates, width * scales, share), ends[1] * scales


@pytree
class WorkingNoise(Noise):
    """That of the working response, whose variances are known, but match the weights only on average."""

    known: bool = static(default=True)
    factors: Array

    @classmethod
    def of(cls, design: Design, loss: Pinball) -> Self:
        return cls(factors=loss.rates / _mean(design, loss.rates))

    @property
    def may_vary(self) -> bool:
        return True

    def scale(self, spread: Any, n: Array) -> Scale:
        return Scale(spread.sigma2, spread.freedom, lambda _: self.factors)
