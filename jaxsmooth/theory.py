"""Bias, variance and risk when the true curve is known: exactly on a design, and as n grows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.core.read import read
from jaxsmooth.dense import kernels
from jaxsmooth.inputs import arrays
from jaxsmooth.inputs.points import read_points
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.smoothers.local import Windowed
from jaxsmooth.support.checks import MAX_DEGREE, require, require_count, require_pair, require_x64
from jaxsmooth.support.numerics import gauss_legendre
from jaxsmooth.trees import with_axes
from jaxsmooth.verbs.fit import fit

__all__ = ["Asymptotic", "Exact", "asymptotic", "exact", "integrated_risk", "optimal_bandwidth"]

Function = Callable[[Any], Any]
_PANELS, _NODES = 128, 8  # of the composite Gauss–Legendre rule


class Exact(NamedTuple):
    """Each has the shape of the smoothing parameter, then that of the points."""

    bias: Array
    variance: Array
    risk: Array  # bias² + variance


class Asymptotic(NamedTuple):
    """Each has the shape of the bandwidth, then that of the points."""

    bias: Array
    variance: Array
    risk: Array  # bias² + variance
    design_bias: Array  # the part of the bias that comes from the density's slope: 0 at odd degrees


def exact(
    x: ArrayLike,
    truth: Function,
    smoother: Smoother,
    *,
    sigma2: ArrayLike = 1.0,
    weights: ArrayLike | None = None,
    x_new: ArrayLike | None = None,
    deriv: int = 0,
) -> Exact:
    """The bias Σ lᵢ(t)r(xᵢ) − r(t) and the variance σ² Σ lᵢ(t)²/wᵢ, for y = r(x) + noise.

    Args:
        x: The design.
        truth: r, applied to a whole array. For `deriv` above 0, `jax.grad` must be able to take it.
        smoother: Any smoother with its smoothing parameter given, as a number or an array of them.
        sigma2: The noise variance at weight 1.
        x_new: The points t. The default is x.
        deriv: The derivative whose estimate to assess.
    """
    _require_value(arrays.read_smoother(smoother))
    x = arrays.read_x(x, smoother)
    points = x if x_new is None else arrays.as_floats(x_new, "x_new")
    mean = fit(x, truth(x), smoother, weights=weights)
    estimate = mean.predict(points, deriv)
    target = _derivative(truth, deriv)(points) if deriv else truth(points)
    bias = estimate - jnp.broadcast_to(target, estimate.shape)

    rows, layout, _ = read_points(points, smoother)
    variance = layout.restore(read(_variance, mean.problem, mean.choice.value, rows, options=(deriv,)))
    variance = _read_sigma2(sigma2) * variance.reshape(bias.shape)
    return Exact(bias, variance, bias**2 + variance)


def asymptotic(
    x: ArrayLike,
    truth: Function,
    density: Function,
    smoother: Smoother,
    *,
    n: ArrayLike,
    sigma2: ArrayLike = 1.0,
) -> Asymptotic:
    """The leading terms at interior points x, for n draws from the density f and a kernel smoother.

    Nadaraya–Watson has bias ½h²μ₂(K)(r″ + 2r′f′/f), and a local line ½h²μ₂(K)r″. Both have variance
    σ²∫K²/(nhf). Higher degrees follow the same forms with the equivalent kernel in place of K.
    `truth` and `density` are functions of one number, which `jax.grad` differentiates.
    """
    terms = _terms(arrays.as_floats(x, "x"), truth, density, smoother, n, sigma2)
    h = _bandwidth(smoother)
    curvature, design, variance = with_axes(terms, h.ndim)
    h = h.reshape(h.shape + (1,) * terms[0].ndim)
    scale = h ** _bias_order(smoother)
    bias = scale * (curvature + design)
    return Asymptotic(bias, variance / h, bias**2 + variance / h, scale * design)


def integrated_risk(
    truth: Function,
    density: Function,
    smoother: Smoother,
    *,
    n: ArrayLike,
    sigma2: ArrayLike = 1.0,
    bounds: Any = (0.0, 1.0),
) -> Array:
    """∫ of the asymptotic risk over the bounds, with the shape of the smoother's bandwidth."""
    bias, variance = _integrals(truth, density, smoother, n, sigma2, bounds)
    h = _bandwidth(smoother)
    return bias * h ** (2 * _bias_order(smoother)) + variance / h


def optimal_bandwidth(
    truth: Function,
    density: Function,
    smoother: Smoother,
    *,
    n: ArrayLike,
    sigma2: ArrayLike = 1.0,
    bounds: Any = (0.0, 1.0),
) -> Array:
    """The bandwidth that minimises `integrated_risk`. It is +∞ if the leading bias is 0 throughout."""
    bias, variance = _integrals(truth, density, smoother, n, sigma2, bounds)
    if smoother.value is not None:
        raise ValueError("`bandwidth` is given, and would be ignored. Leave it out.")
    power = 2 * _bias_order(smoother)
    return (variance / (power * bias)) ** (1 / (power + 1))


def _variance(problem: Problem, value: Array, x: Array, deriv: int) -> Array:
    return problem.sampling_error(value, None).variance(x, deriv)


def _require_value(smoother: Smoother) -> None:
    if smoother.value is None:
        raise ValueError(
            f"`{smoother.tuned}` is not given, and a smoother that tunes it to y is not linear. "
            "Give a value, or an array of them."
        )


def _bandwidth(smoother: Smoother) -> Array:
    _require_value(smoother)
    h = arrays.read_value(smoother.value, smoother)
    return jnp.where(smoother.admits(h), h, jnp.nan)


def _read_sigma2(sigma2: ArrayLike) -> Array:
    value = arrays.as_floats(sigma2, "sigma2")
    if value.ndim:
        raise ValueError("`sigma2` must be one number. Give noise that varies as `weights`, or use jax.vmap.")
    require(value >= 0, value, "sigma2", "A variance must be 0 or more.")
    return jnp.where(value >= 0, value, jnp.nan)


def _derivative(function: Function, order: int) -> Function:
    require_count(order, "deriv", 0, MAX_DEGREE)

    def derivative(x: Array) -> Array:
        return jnp.asarray(function(x), float)

    for _ in range(order):
        derivative = jax.grad(derivative)
    return jnp.vectorize(derivative)


def _bias_order(smoother: Any) -> int:
    return smoother.degree // 2 * 2 + 2


def _terms(
    x: Array, truth: Function, density: Function, smoother: Smoother, n: ArrayLike, sigma2: ArrayLike
) -> tuple[Array, Array, Array]:
    """At h = 1: the bias from the curve, that from the design, and the variance."""
    require_x64()
    if not isinstance(smoother, Windowed):
        raise TypeError(
            f"The asymptotic terms are those of kernel smoothers, not of {smoother!r}. "
            "Use theory.exact, which takes any smoother."
        )
    n, f = arrays.as_floats(n, "n"), _derivative(density, 0)(x)
    require(n > 0, n, "n", "The sample size must be above 0.")
    require(~(f <= 0), f, "density", "It must be above 0 at every point. Stay inside its support.")
    n, f = jnp.where(n > 0, n, jnp.nan), jnp.where(f > 0, f, jnp.nan)

    kernel, order = kernels.named(smoother.kernel), _bias_order(smoother)
    factors = list(enumerate(kernel.equivalent(smoother.degree)))
    moment = sum(a * kernel.moment(i + order) for i, a in factors) / math.factorial(order)
    roughness = sum(a * b * kernel.moment(i + j, squared=True) for i, a in factors for j, b in factors)
    design = jnp.zeros_like(f)
    if smoother.degree % 2 == 0:
        design = moment * order * _derivative(truth, order - 1)(x) * _derivative(density, 1)(x) / f
    return moment * _derivative(truth, order)(x), design, _read_sigma2(sigma2) * roughness / (n * f)


def _integrals(
    truth: Function, density: Function, smoother: Smoother, n: ArrayLike, sigma2: ArrayLike, bounds: ArrayLike
) -> tuple[Array, Array]:
    """At h = 1, the integrals of the squared bias and of the variance."""
    ends = arrays.as_floats(bounds, "bounds")
    require_pair(ends)
    width = ends[1] - ends[0]
    remedy = "Give two finite numbers, the lower first."
    require((width > 0) & (width < np.inf), width, "The width of `bounds`", remedy)
    x, weights = gauss_legendre(jnp.linspace(ends[0], ends[1], _PANELS + 1), _NODES)
    weights = jnp.where(width > 0, weights, jnp.nan)
    curvature, design, variance = _terms(x, truth, density, smoother, n, sigma2)
    return weights @ (curvature + design) ** 2, weights @ variance
