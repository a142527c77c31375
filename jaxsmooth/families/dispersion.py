"""Rows that vary more than their family allows."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsmooth.families.family import Family
from jaxsmooth.seam import Noise
from jaxsmooth.seam.scoring import ESTIMATED, Scale
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import pytree, static


def has_information(family: Family) -> bool:
    return type(family).information is not Family.information


def has_fixed_variance(family: Family) -> bool:
    """Whether its mean alone gives the variance, which the rows may then contradict."""
    return has_information(family) and not family.parameters


def noise_of(family: Family, weights: Array, residuals: Array) -> Noise:
    """That of a working problem."""
    if family.phi is not None:
        return ESTIMATED
    if not has_fixed_variance(family):
        return Noise(known=True)
    total = jnp.sum(weights)
    moment = jnp.sum((weights * residuals) ** 2) / total
    return Overdispersed(moment=moment, sd=jnp.sqrt(jnp.sum(2 * weights**2 + weights)) / total)


@pytree
class Overdispersed(Noise):
    """The family's own variance, until the residuals show more. A band then follows them.

    The evidence weighs each squared residual by its information. In Pearson's statistic, one event at a
    tiny mean would pass for overdispersion.
    """

    known: bool = static(default=True)
    moment: Array  # that weighted mean square, which is about 1
    sd: Array  # of the same, for Poisson counts

    @property
    def may_vary(self) -> bool:
        return True

    def sureness(self, df: Array, n: Array) -> Array:
        """From 0 to 1, as the excess goes from one s.d. to two and a half."""
        return jnp.clip((ratio(self.moment * n, n - df) - 1 - self.sd) / (1.5 * self.sd), 0, 1) * (n - df > 1)

    def scale(self, spread: Any, n: Array) -> Scale:
        sure, pearson = self.sureness(spread.df, n), jnp.maximum(ratio(spread.rss, n - spread.df), 1)
        sigma2 = 1 + sure * (pearson - 1)
        freedom = jnp.maximum(n - spread.df, 1) / jnp.maximum(sure**2, 1e-9)
        return Scale(sigma2, freedom, lambda own: (1 + sure * jnp.maximum(pearson * own - 1, 0)) / sigma2)
