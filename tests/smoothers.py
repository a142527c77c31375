"""The smoothers that the shared suite runs. A new one joins with a line in CASES."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxsmooth as js


class Case(NamedTuple):
    smoother: object  # with its tuned value left open
    value: object  # a sensible one for x on (0, 1)
    dense: Callable  # (x, filled-in smoother, weights) → L
    inputs: Callable = lambda x: x  # from one variable on (0, 1) to what the smoother takes as x
    smooth: bool = True  # whether the fit is differentiable in x and in the tuned value


def dense_pspline(x, smoother, weights):
    knots, bounds, degree = smoother.knots, smoother.bounds, smoother.degree
    order = min(2, degree) if smoother.order is None else smoother.order
    if smoother.basis == "truncated":
        basis, penalty = js.basis.truncated(x, knots, bounds, degree), js.penalty.ridge(len(knots), degree)
    elif smoother.penalty == "difference":
        basis = js.basis.bspline(x, knots, bounds, degree)
        penalty = js.penalty.difference(basis.shape[1], order)
    else:
        basis, penalty = (
            js.basis.bspline(x, knots, bounds, degree),
            js.penalty.derivative(knots, bounds, degree, order),
        )
    return js.dense.penalized(basis, penalty, smoother.lam, weights)


def dense_penalized(x, smoother, weights):
    return js.dense.penalized(x, smoother.penalty, smoother.lam, weights)


def cosines(x):
    return jnp.cos(np.pi * x[:, None] * np.arange(14)[None])


CASES = {
    "SmoothingSpline": Case(
        js.SmoothingSpline(), 1e-3, lambda x, s, w: js.dense.smoothing_spline(x, s.lam, w)
    ),
    "PSpline": Case(js.PSpline(), 1e-3, dense_pspline),
    "Penalized": Case(js.Penalized(np.diag(np.arange(14.0) ** 4)), 1e-2, dense_penalized, cosines),
    "NadarayaWatson": Case(
        js.NadarayaWatson(), 0.05, lambda x, s, w: js.dense.nadaraya_watson(x, s.bandwidth, weights=w)
    ),
    "LocalPolynomial": Case(
        js.LocalPolynomial(), 0.07, lambda x, s, w: js.dense.local_polynomial(x, s.bandwidth, weights=w)
    ),
    "LocalAverage": Case(
        js.LocalAverage(), 0.1, lambda x, s, w: js.dense.local_average(x, s.bandwidth, w), smooth=False
    ),
    "Regressogram": Case(
        js.Regressogram(), 6, lambda x, s, w: js.dense.regressogram(x, s.bins, s.bounds, w), smooth=False
    ),
    "Polynomial": Case(js.Polynomial(), 5, lambda x, s, w: js.dense.polynomial(x, s.degree, w)),
}


def sample(n=48, seed=0):
    """Unsorted x on (0, 1), a noisy curve and unequal weights."""
    rng = np.random.default_rng(seed)
    x = rng.permutation((np.arange(n) + rng.uniform(0.1, 0.9, n)) / n)
    return x, np.sin(6 * x) + 0.25 * rng.normal(size=n), rng.uniform(0.5, 2, n)
