"""Log-gamma terms in forms that do not cancel at large arguments, and whose derivatives are arithmetic.

Those of `gammaln` call `digamma` and `zeta`, which would take most of a fit's time.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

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
