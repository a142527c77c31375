"""Fitted splines as SciPy objects."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array


def to_ppoly(curve: Callable[[Array, int], Array], breaks: Any, degree: int) -> Any:
    """A `PPoly` from the curve's right-hand derivatives at the breaks, with a straight piece at each end."""
    from scipy.interpolate import PPoly  # slow to import, and rarely needed

    breaks = np.unique(breaks)
    reach = breaks[-1] - breaks[0]
    breaks = np.concatenate([[breaks[0] - reach], breaks, [breaks[-1] + reach]])
    terms = np.array([curve(breaks[:-1], k) / math.factorial(k) for k in range(degree + 1)])
    terms[2:, [0, -1]] = 0
    return PPoly(terms[::-1], breaks)
