"""The smoothers that the shared suite runs. A new one joins with a line in CASES."""

import dataclasses
import math
from collections.abc import Callable
from functools import reduce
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


def spline_matrices(x, smoother):
    """The basis at x and the penalty, without λ, of a filled-in PSpline."""
    knots, bounds, degree = smoother.knots, smoother.bounds, smoother.degree
    order = min(2, degree) if smoother.order is None else smoother.order
    if smoother.period is not None:
        basis, penalty = (
            js.basis.periodic(x, knots, bounds, degree),
            js.penalty.periodic(knots, bounds, degree, order),
        )
    elif smoother.basis == "truncated":
        basis, penalty = js.basis.truncated(x, knots, bounds, degree), js.penalty.ridge(len(knots), degree)
    elif smoother.penalty == "difference":
        basis = js.basis.bspline(x, knots, bounds, degree)
        penalty = js.penalty.difference(basis.shape[1], order)
    else:
        basis, penalty = (
            js.basis.bspline(x, knots, bounds, degree),
            js.penalty.derivative(knots, bounds, degree, order),
        )
    return basis, penalty


def dense_pspline(x, smoother, weights):
    return js.dense.penalized(*spline_matrices(x, smoother), smoother.lam, weights)


def tensor_matrices(x, smoother):
    """The basis at x and the penalty, with its λ, of a filled-in Tensor."""
    margins = smoother.margins
    bases, penalties = zip(*map(spline_matrices, x.T, margins), strict=True)
    integrals = [spline_matrices(x[:, 0], dataclasses.replace(m, order=0))[1] for m in margins]
    penalties = js.penalty.tensor(penalties, integrals)
    return reduce(js.basis.row_products, bases), sum(
        m.lam * p for m, p in zip(margins, penalties, strict=True)
    )


def dense_tensor(x, smoother, weights):
    return js.dense.penalized(*tensor_matrices(x, smoother), 1.0, weights)


def additive_matrices(x, smoother):
    """Each term's basis at x, and its penalty with its λ."""
    columns = iter(x.T)
    for term in smoother.terms:
        if isinstance(term, js.Tensor):
            yield tensor_matrices(np.column_stack([next(columns) for _ in term.margins]), term)
        elif isinstance(term, js.Linear):
            yield np.vander(np.asarray(next(columns)), 2), np.zeros((2, 2))
        else:
            basis, penalty = spline_matrices(next(columns), term)
            yield basis, term.lam * penalty


def dense_additive(x, smoother, weights):
    return js.dense.additive(*zip(*additive_matrices(x, smoother), strict=True), weights)


def dense_adaptive(x, smoother, weights):
    bounds = smoother.bounds
    knots = smoother.knots[smoother.knots < bounds[1]]
    penalties = js.penalty.adaptive(knots, bounds, smoother.penalties)
    return js.dense.penalized(js.basis.bspline(x, knots, bounds), penalties, smoother.lam, weights)


def two_variables(x):
    return jnp.stack([x, jnp.sin(40 * x)], axis=1)


def dense_penalized(x, smoother, weights):
    return js.dense.penalized(x, smoother.penalty, smoother.lam, weights)


def cosines(x):
    return jnp.cos(np.pi * x[:, None] * np.arange(14)[None])


SHAPES = {
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "boxcar": lambda u: 1.0 * (np.abs(u) <= 1),
    "triangular": lambda u: np.maximum(1 - np.abs(u), 0),
    "epanechnikov": lambda u: np.maximum(1 - u**2, 0),
    "biweight": lambda u: np.maximum(1 - u**2, 0) ** 2,
    "tricube": lambda u: np.maximum(1 - np.abs(u) ** 3, 0) ** 3,
}


def textbook_rows(x, smoother, weights, targets=None, deriv=0):
    """Weighted least squares at each target, in NumPy. The engine shares its windows with `js.dense`."""
    rows, h = [], float(smoother.bandwidth)
    for target in x if targets is None else targets:
        u = (x - target) / h
        roots = np.sqrt(weights * SHAPES[smoother.kernel](u))
        powers = np.vander(u, smoother.degree + 1, increasing=True)
        rows.append(np.linalg.pinv(roots[:, None] * powers)[deriv] * roots * math.factorial(deriv) / h**deriv)
    return np.array(rows)


def textbook_loess(x, smoother, weights, targets=None, deriv=0):
    """A tricube fit at each target, with that target's own bandwidth."""
    live, targets = x[weights > 0], x if targets is None else targets
    reaches = np.sort(np.abs(live - targets[:, None]))[:, int(len(live) * float(smoother.span) + 1e-5) - 1]
    each = (js.LocalPolynomial(bandwidth=h, degree=smoother.degree, kernel="tricube") for h in reaches)
    return np.vstack(
        [textbook_rows(x, own, weights, [t], deriv) for own, t in zip(each, targets, strict=True)]
    )


CASES = {
    "SmoothingSpline": Case(
        js.SmoothingSpline(), 1e-3, lambda x, s, w: js.dense.smoothing_spline(x, s.lam, w)
    ),
    "PSpline": Case(js.PSpline(), 1e-3, dense_pspline),
    "Penalized": Case(js.Penalized(np.diag(np.arange(14.0) ** 4)), 1e-2, dense_penalized, cosines),
    "NadarayaWatson": Case(js.NadarayaWatson(), 0.05, textbook_rows),
    "LocalPolynomial": Case(js.LocalPolynomial(), 0.07, textbook_rows),
    "Loess": Case(js.Loess(), 0.4, textbook_loess, smooth=False),
    "LocalAverage": Case(js.LocalAverage(), 0.1, textbook_rows, smooth=False),
    "Regressogram": Case(
        js.Regressogram(), 6, lambda x, s, w: js.dense.regressogram(x, s.bins, s.bounds, w), smooth=False
    ),
    "Polynomial": Case(js.Polynomial(), 5, lambda x, s, w: js.dense.polynomial(x, s.degree, w)),
    "Additive": Case(js.Additive([js.PSpline(knots=8)] * 2), [1e-3, 0.1], dense_additive, two_variables),
    "Tensor": Case(
        js.Tensor([js.PSpline(knots=3), js.PSpline(knots=1)]), [1e-3, 0.1], dense_tensor, two_variables
    ),
    "AdaptiveSpline": Case(js.AdaptiveSpline(), [1e-3, 1e-4, 1e-2, 1e-3, 0.1], dense_adaptive),
}


def sample(n=48, seed=0):
    """Unsorted x on (0, 1), a noisy curve and unequal weights."""
    rng = np.random.default_rng(seed)
    x = rng.permutation((np.arange(n) + rng.uniform(0.1, 0.9, n)) / n)
    return x, np.sin(6 * x) + 0.25 * rng.normal(size=n), rng.uniform(0.5, 2, n)
