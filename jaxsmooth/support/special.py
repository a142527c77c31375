"""Gamma and beta functions, in forms that stay fast and accurate at large arguments.

The derivatives of these log-gamma terms are arithmetic. Those of `gammaln` call `digamma` and `zeta`, which
would take most of a fit's time.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc, gammainc, ndtr

_SHIFT = 8  # from here on, five terms of Stirling's series are right to 2e-13


def _series(x: Array) -> Array:
    inverse = 1 / x
    z = inverse * inverse
    return inverse * (1 / 12 - z * (1 / 360 - z * (1 / 1260 - z * (1 / 1680 - z * (1 / 1188)))))


def stirling(x: Array) -> Array:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π, for x > 0."""
    inverse = 1 / x
    product: Any = math.prod(1 + k * inverse for k in range(1, _SHIFT))
    return (
        _series(x + _SHIFT) + (x + (_SHIFT - 0.5)) * jnp.log1p(_SHIFT * inverse) - _SHIFT - jnp.log(product)
    )


def log_rising(a: Any, y: Array) -> Array:
    """log Γ(a + y) − log Γ(a) − y log a, which tends to 0 as a grows."""
    shifted = a + _SHIFT
    product: Any = math.prod(1 + y * (1 / (a + k)) for k in range(_SHIFT))
    leading = (y + (shifted - 0.5)) * jnp.log1p(y * (1 / shifted)) + y * (jnp.log1p(_SHIFT / a) - 1)
    return leading + (_series(y + shifted) - _series(shifted)) - jnp.log(product)


def log_factorial(y: Array) -> Array:
    return log_rising(1.0, y)


def xlogx(x: Array) -> Array:
    """With a derivative of 0 at 0, where it has none."""
    return x * jnp.log(jnp.where(x > 0, x, 1))


# The exact distribution functions take a step for about every root of their shapes. From this shape on,
# the saddlepoint approximation (Barndorff-Nielsen's r*) is right to about 1e-6.
_LARGE = 100.0


def gamma_chance(shape: Array, x: Array) -> Array:
    """The regularised lower incomplete gamma function."""
    exact, large = shape < _LARGE, jnp.maximum(shape, _LARGE)
    near = _saddlepoint(_divergence(large, x), (x - large) / jnp.sqrt(large), 1 / jnp.sqrt(9 * large))
    return jnp.where(exact, gammainc(jnp.where(exact, shape, 1), jnp.where(exact, x, 1)), near)


def beta_chance(a: Array, b: Array, x: Array) -> Array:
    """The regularised incomplete beta function."""
    exact, first, second = jnp.minimum(a, b) < _LARGE, jnp.maximum(a, _LARGE), jnp.maximum(b, _LARGE)
    total = first + second
    sd = jnp.sqrt(first * second / total)
    half = _divergence(first, total * x) + _divergence(second, total * (1 - x))
    near = _saddlepoint(half, (total * x - first) / sd, (second - first) / (3 * total * sd))
    return jnp.where(exact, betainc(*(jnp.where(exact, own, 0.5) for own in (a, b, x))), near)


def _divergence(shape: Array, x: Array) -> Array:
    change = x / shape - 1
    return shape * (change - jnp.log1p(jnp.maximum(change, -1 + 1e-15)))


def _saddlepoint(half_deviance: Array, score: Array, central: Array) -> Array:
    is_far = jnp.abs(score) > 0.01
    root, far = (
        jnp.sign(score) * jnp.sqrt(2 * jnp.where(is_far, half_deviance, 1)),
        jnp.where(is_far, score, 1),
    )
    root = jnp.where(is_far, root, 1)
    return ndtr(jnp.where(is_far, root + jnp.log(far / root) / root, score + central))
