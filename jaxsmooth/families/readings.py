"""A solved curve at new points, on the scale of the response or of the link.

Each function stands for the one of its name in `inference.bands`, which it calls on the working problem.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.penalized.views import SomeTerms
from jaxsmooth.families.predictive import quantiles
from jaxsmooth.families.problem import LaplaceProblem
from jaxsmooth.inference import bands
from jaxsmooth.inference.bands import Deriv, Spread
from jaxsmooth.support.derivatives import slopes
from jaxsmooth.support.numerics import ratio


class Asked:
    """A curve, with a mask of the terms to keep, the offset at the points, and the scale."""

    def __init__(self, problem: LaplaceProblem, value: Array, kept: Any, offset: Array, scale: str) -> None:
        self.problem, self.value, self.kept, self.offset = problem, value, kept, offset
        self.family, self.is_link = problem.fitted_family, scale == "link"

    @cached_property
    def working(self) -> Any:
        whole: Any = self.problem.working()
        return whole if self.kept is None else SomeTerms.of(whole, self.kept)

    def curve(self) -> Callable[[Array, Deriv], Array]:
        return self.problem.curve(self.value) if self.kept is None else self.working.curve(self.value)

    def mean(self, eta: Array) -> Array:
        """From the predictor without its offset. Leading axes are those of draws."""
        eta = eta + jnp.broadcast_to(self.offset, eta.shape)
        return eta if self.is_link else self.family.mean(eta)

    def chained(self, at: Callable[[Deriv], Array], deriv: Deriv) -> Array:
        """A derivative of the mean, from those of the predictor."""
        if deriv == 0:
            return self.mean(at(0))
        if self.is_link:
            return at(deriv)
        _require_one_variable(deriv)
        series = [at(order) for order in range(deriv + 1)]

        def near(step: Array) -> Array:
            eta = series[-1]
            for order in reversed(range(deriv)):
                eta = series[order] + eta * step / (order + 1)
            return self.mean(eta)

        return slopes(near, jnp.zeros_like(series[0]), deriv)[-1]

    def variance(self, of_link: Callable[[Array, Deriv], Array], x: Array, deriv: Deriv) -> Array:
        """By the delta method. A curve's covariance with its slope is half the slope of its variance."""
        if self.is_link:
            return of_link(x, deriv)
        curve = self.curve()
        _, slope, bend = slopes(self.mean, curve(x, 0), 2)
        if deriv == 0:
            return slope**2 * of_link(x, 0)
        if deriv != 1:
            raise ValueError('On the scale of y, only a first derivative has errors. Pass scale="link".')
        (own, change), of_slope = slopes(lambda x: of_link(x, 0), x, 1), of_link(x, 1)
        most, lever = jnp.sqrt(own * of_slope), bend * curve(x, 1)
        return lever**2 * own + slope**2 * of_slope + 2 * lever * slope * jnp.clip(change / 2, -most, most)


def _require_one_variable(deriv: Deriv) -> None:
    if isinstance(deriv, tuple):
        raise ValueError('A partial derivative is that of the linear predictor. Pass scale="link".')


def predict(asked: Asked, x: Array, deriv: Deriv) -> Array:
    curve = asked.curve()
    return asked.chained(lambda order: curve(x, order), deriv)


def standard_error(asked: Asked, spread: Spread, x: Array, deriv: Deriv) -> Array:
    return jnp.sqrt(
        spread.sigma2 * asked.variance(lambda *at: asked.working.variance(asked.value, *at), x, deriv)
    )


def noise_sd(asked: Asked, spread: Spread, x: Array) -> Array:
    eta = asked.curve()(x, 0) + asked.offset
    information = asked.family.information(eta, jnp.ones_like(eta))
    if information is None:
        raise TypeError("The variance of y is not known. Give the family an `information` method.")
    factor = bands.noise_sd(asked.working, asked.value, spread, x)
    return factor * slopes(asked.family.mean, eta, 1)[1] / jnp.sqrt(information)


def band(
    asked: Asked,
    spread: Spread,
    x: Array,
    weights: Array,
    level: Array,
    kind: str,
    deriv: Deriv,
    varying: bool,
) -> tuple:
    def error(x: Array, deriv: Deriv) -> Any:
        return bands.error_of(asked.working, asked.value, spread, x, deriv, varying)

    if kind == "prediction":
        if asked.is_link:
            raise ValueError("A new observation is on the scale of y. Leave `scale` out, or change `kind`.")
        found = error(x, 0)
        eta = found.estimate + asked.offset
        limits = quantiles(asked.family, eta, jnp.sqrt(found.variance), weights, found.new_variance(), level)
        return asked.family.mean(eta), *limits
    found = bands.band(asked.working, asked.value, spread, x, weights, level, kind, deriv, varying)
    if deriv == 0:
        return tuple(map(asked.mean, found))
    if asked.is_link:
        return found
    variance = asked.variance(lambda *at: error(*at).variance, x, deriv)
    estimate, margin = (
        predict(asked, x, deriv),
        (found[2] - found[0]) * jnp.sqrt(ratio(variance, error(x, 1).variance)),
    )
    return estimate, estimate - margin, estimate + margin


def draws(
    asked: Asked, spread: Spread, place: Array, x: Array, key: Array, count: int, deriv: Deriv, varying: bool
) -> Array:
    def at(order: Deriv) -> Array:  # one key gives one function
        return bands.draws(asked.working, asked.value, spread, place, x, key, count, order, varying)

    return asked.chained(at, deriv)


_OWN = {getattr(bands, own.__name__): own for own in (predict, standard_error, noise_sd, band, draws)}


def on_scale(problem: LaplaceProblem, value: Array, kept: Any, offset: Array, *rest: Any) -> Any:
    """The stand-in for a function of `bands`. That function and the scale follow its own arguments."""
    *arguments, function, scale = rest
    return jax.tree.map(jnp.asarray, _OWN[function](Asked(problem, value, kept, offset, scale), *arguments))
