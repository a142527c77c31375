"""The distribution of a new observation, and where an old one lies in its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.families.family import Family
from jaxsmooth.families.problem import LaplaceProblem
from jaxsmooth.search.implicit import follow_root

# Equal steps, which resolve a distribution that is narrow beside the error of its mean.
_NODES = np.linspace(-3.6, 3.6, 13)
_SHARES = np.exp(-(_NODES**2) / 2) / np.sum(np.exp(-(_NODES**2) / 2))
_REACH, _MAX_STEPS = 8.0, 36


def _chance(y: Array, family: Family, eta: Array, sd: Array, weight: Array, excess: Array) -> Array:
    """That a new row is at most y. Its variance is `excess` times the family's, as for a lower weight."""
    if (spacing := family.spacing(weight)) is not None:
        y += (spacing - family.spacing(weight / excess)) / 2  # which keeps the mean
    rows = jnp.broadcast_arrays(y, eta + sd * _NODES, weight / excess)
    if (chances := family.cdf(*rows)) is None:
        raise TypeError(
            f"A prediction band needs a distribution function. Give {type(family).__name__} a `cdf`."
        )
    return _SHARES @ jnp.nan_to_num(chances, nan=1)


def _quantile(share: Array, *given: Any) -> Array:
    """The least y whose chance reaches the share, by bisection on the scale of the link."""
    family, eta, sd, weight, _ = fixed = stop_gradient(given)
    spacing = family.spacing(weight)

    def y_at(place: Any) -> Array:
        y = family.mean(eta + (sd + 0.1) * jnp.sinh(place))
        return y if spacing is None else jnp.round(y / spacing) * spacing

    def halve(state: tuple) -> tuple:
        count, low, high = state
        middle = (low + high) / 2
        y = y_at(middle)
        reached = (_chance(jnp.minimum(y, 1e30), *fixed) >= stop_gradient(share)) | jnp.isinf(y)
        return count + 1, jnp.where(reached, low, middle), jnp.where(reached, middle, high)

    def is_wide(state: tuple) -> Array:
        count, low, high = state
        if spacing is None:
            return count < _MAX_STEPS
        # The lower end falls short of the share, unless it has yet to move.
        return (y_at(high) - y_at(low) > jnp.where(low == -_REACH, 0.5, 1.5) * spacing) & (count < _MAX_STEPS)

    y = y_at(jax.lax.while_loop(is_wide, halve, (0, -_REACH, _REACH))[2])
    if spacing is not None:
        return y
    return follow_root(lambda y, share, *given: _chance(y, *given) - share, y, (share, *given))


def quantiles(family: Family, eta: Array, sd: Array, weights: Array, excess: Array, level: Array) -> Array:
    """The two limits at each point, where the predictor has a normal error of this s.d."""
    at_points = jax.vmap(_quantile, (None, None, 0, 0, 0, 0))
    shares = jnp.stack([1 - level, 1 + level]) / 2
    return jax.vmap(lambda share: at_points(share, family, eta, sd, weights, excess * jnp.ones_like(eta)))(
        shares
    )


def chances_around(problem: LaplaceProblem, value: Array) -> tuple[Array, Array] | None:
    """At each row, the chances of a y below its own and of one up to its own. None without a `cdf`."""
    family, rows, eta = problem.fitted_family, problem.rows, problem.eta()
    if (upper := family.cdf(rows.y, eta, rows.weights)) is None:
        return None
    if (spacing := family.spacing(rows.weights)) is None:
        return upper, upper
    below = rows.y - spacing
    return jnp.where(below > -spacing / 2, family.cdf(jnp.maximum(below, 0), eta, rows.weights), 0), upper  # type: ignore[arg-type]
