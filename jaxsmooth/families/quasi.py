"""A family with its dispersion left free, by the extended quasi-likelihood."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.families.family import Family
from jaxsmooth.families.rows import Rows, level_of
from jaxsmooth.support.derivatives import slopes

_CLEAR = 1.5  # below it, a spline's df is hardly raised. From 4 on, the spline would interpolate


class Quasi(Family):
    """It serves to choose λ, and no fit keeps it."""

    family: Any
    excess: Any  # a first estimate of the dispersion. At 1, that stays
    scale: Any = None

    parameters = property(lambda self: {"scale": self.scale})
    limits = property(lambda self: (1, jnp.where(self.excess > 1, 1e30, 1)))

    def predictor(self, mean: Array) -> Array:
        return self.family.predictor(mean)

    def mean(self, eta: Array) -> Array:
        return self.family.mean(eta)

    def spacing(self, weight: Array) -> Any:
        return self.family.spacing(weight)

    def kernel(self, y: Array, eta: Array, weight: Array) -> Array:
        return self.family.kernel(y, eta, weight) / self.scale

    def log_density(self, y: Array, eta: Array, weight: Array) -> Array:
        return -(self.family.deviance(y, eta, weight) / self.scale + jnp.log(self.scale)) / 2

    def guess(self, y: Array, eta: Array, weight: Array) -> dict[str, Array]:
        return {"scale": self.excess}


def clear_excess(family: Any, rows: Rows) -> Array:
    """Along an ascending x, the dispersion within pairs of neighbours, or 1 unless it is clearly more.

    A steep curve raises it too. The fit then finds that no dispersion is needed.
    """
    index = jnp.arange(len(rows.y))
    before = jnp.append(-1, jax.lax.cummax(jnp.where(rows.live, index, -1))[:-1])
    y, weights, offset = (
        jnp.stack([own[before], own], axis=1) for own in (rows.y, rows.weights, rows.offset)
    )
    level = level_of(family, y, weights, offset)
    # Where either end of the range is one step from the other, as for 0 and 1, the mean fixes the variance.
    spacing = family.spacing(weights)
    roomy = True if spacing is None else family.admits(2 * spacing).all(axis=1)
    used = rows.live & (before >= 0) & jnp.isfinite(level) & roomy
    eta = jnp.where(used, level, 0)[:, None] + offset
    squares = slopes(lambda eta: family.kernel(y, eta, weights), eta, 1)[1] ** 2 / family.information(
        eta, weights
    )
    count = jnp.maximum(jnp.sum(used), 1)
    excess = jnp.sum(jnp.where(used[:, None], squares, 0)) / count
    return jnp.where(excess > jnp.maximum(_CLEAR, 1 + 3 * jnp.sqrt(3 / count)), excess, 1)
