"""A draw of the integrated Wiener process, as a function that can be read anywhere.

In each gap its second derivative is white noise, expanded in Legendre polynomials. The first two
terms give the state at the gap's end exactly, and the rest fill in the wiggles between the ends.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Legendre, Polynomial

_TERMS = 10
# Each term, then its first and second integrals from 0, as coefficients of powers on (0, 1).
POWERS = np.zeros((3, _TERMS, _TERMS + 2))
for _k in range(_TERMS):
    _term = Legendre.basis(_k, domain=[0, 1]).convert(kind=Polynomial) * np.sqrt(2 * _k + 1)
    for _times in range(3):
        POWERS[_times, _k, : _k + _times + 1] = _term.integ(_times).coef


def draw_path(key: Array, knots: Array, x: Array, deriv: int) -> tuple[Array, Array]:
    """With unit intensity: its height at the ascending knots, and a derivative at x within their range."""
    gaps = jnp.diff(knots)
    normals = jax.random.normal(key, (len(gaps), _TERMS))
    slopes = jnp.append(0, jnp.cumsum(jnp.sqrt(gaps) * normals[:, 0]))
    rises = gaps * slopes[:-1] + gaps**1.5 * (normals @ POWERS[2].sum(axis=1))
    heights = jnp.append(0, jnp.cumsum(rises))

    # The top of the range belongs to the last gap that has a width.
    index = jnp.minimum(jnp.searchsorted(knots, x, side="right"), jnp.searchsorted(knots, knots[-1])) - 1
    gap, offset = gaps[index], x - knots[index]
    wiggle = jax.vmap(jnp.polyval)((normals[index] @ POWERS[2 - deriv])[:, ::-1], offset / gap)
    start = [heights[index] + offset * slopes[index], slopes[index], jnp.zeros(())][deriv]
    return heights, start + gap ** (1.5 - deriv) * wiggle
