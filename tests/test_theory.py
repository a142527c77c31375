"""Exact and asymptotic bias and variance, and the plug-in bandwidth."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from smoothers import CASES, sample

import jaxsmooth as js

FOLDER = Path(__file__).parent / "reference"
X, Y, W = sample()
POINTS = np.array([0.35, 0.5, 0.6])


def truth(x):
    return jnp.exp(2 * x)


def density(x):
    return 0.5 + x


def design(n):
    """The quantiles of the density."""
    return np.sqrt(0.25 + 2 * (np.arange(n) + 0.5) / n) - 0.5


@pytest.mark.parametrize("name", ["PSpline", "LocalPolynomial", "Regressogram", "Polynomial"])
def test_exact_terms_follow_from_the_matrix(name):
    case, mean = CASES[name], np.exp(2 * X)
    smoother = js.fit(X, Y, case.smoother.with_value(case.value), weights=W).smoother
    matrix = np.asarray(case.dense(X, smoother, W))
    terms = js.theory.exact(X, truth, case.smoother.with_value(case.value), sigma2=0.3, weights=W)
    assert_allclose(terms.bias, matrix @ mean - mean, atol=1e-9)
    assert_allclose(terms.variance, 0.3 * matrix**2 @ (1 / W), rtol=1e-8)
    assert_allclose(terms.risk, terms.bias**2 + terms.variance)


def test_exact_terms_map_over_the_smoothing_parameter():
    def terms(h):
        return js.theory.exact(X, truth, js.LocalPolynomial(bandwidth=h), x_new=POINTS, deriv=1)

    values = np.array([0.05, 0.2])
    rows = np.array([js.dense.local_polynomial(X, h, x_new=POINTS, deriv=1) for h in values])
    for found in (terms(values), jax.jit(jax.vmap(terms))(values)):
        assert_allclose(found.bias, rows @ np.exp(2 * X) - 2 * np.exp(2 * POINTS), atol=1e-10)
        assert_allclose(found.variance, np.sum(rows**2, -1))


@pytest.mark.parametrize(
    "smoother",
    [
        js.NadarayaWatson(),
        js.LocalPolynomial(kernel="biweight"),
        js.LocalPolynomial(degree=2, kernel="biweight"),
    ],
    ids=repr,
)
def test_exact_terms_approach_the_asymptotic_ones(smoother):
    def errors(n):
        tuned = smoother.with_value((0.2 if smoother.kernel == "gaussian" else 0.7) * n**-0.2)
        # Weight 0 pads every design to one size, which compiles once.
        x, weights = np.resize(design(n), 30_000), np.arange(30_000) < n
        exact = js.theory.exact(x, truth, tuned, weights=weights, x_new=POINTS)
        limit = js.theory.asymptotic(POINTS, truth, density, tuned, n=n)
        return np.abs([exact.bias / limit.bias - 1, exact.variance / limit.variance - 1]).max(1)

    small, large = errors(300), errors(30_000)
    assert np.all(large < small / 4)
    assert np.all(large < 5e-3)


def test_asymptotic_terms_are_the_textbook_ones():
    h, r = np.array([[0.1], [0.2]]), np.exp(2 * POINTS)
    found = js.theory.asymptotic(
        POINTS, truth, density, js.NadarayaWatson(bandwidth=h[:, 0]), n=100, sigma2=2
    )
    assert_allclose(found.design_bias, h**2 * 2 * r / density(POINTS))
    assert_allclose(found.bias, h**2 / 2 * 4 * r + found.design_bias)
    assert_allclose(found.variance, 2 / (2 * np.sqrt(np.pi)) / (100 * h * density(POINTS)))


def test_the_optimal_bandwidth_minimises_the_integrated_risk():
    model, smoother = (lambda x: x**2, lambda x: 1), js.LocalPolynomial(kernel="epanechnikov")
    h = js.theory.optimal_bandwidth(*model, smoother, n=500)
    assert_allclose(h, (15 / 4 / 500) ** 0.2)
    risks = js.theory.integrated_risk(*model, smoother.with_value(h * np.array([0.99, 1, 1.01])), n=500)
    assert_allclose(risks[1], h**4 / 25 + 0.6 / (500 * h))
    assert np.argmin(risks) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.theory.exact(X, truth, js.PSpline()), "not linear"),
        (lambda: js.theory.asymptotic(0.5, truth, density, js.PSpline(lam=1), n=9), "theory.exact"),
        (lambda: js.theory.asymptotic(-1, truth, density, js.LocalAverage(bandwidth=1), n=9), "support"),
        (lambda: js.theory.optimal_bandwidth(truth, density, js.LocalAverage(), n=9, sigma2=-1), "variance"),
        (lambda: js.plugin_bandwidth(X[:5], Y[:5]), "at least 6 rows"),
        (lambda: js.plugin_bandwidth(X, X**2), "some noise"),
    ],
)
def test_bad_input_says_what_to_use(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_plugin_bandwidth_ignores_the_order_of_ties():
    x, y = js.datasets.mcycle()
    order = np.random.default_rng(0).permutation(len(x))
    assert_allclose(js.plugin_bandwidth(x[order], y[order]), js.plugin_bandwidth(x, y), rtol=1e-9)


def test_the_plugin_bandwidth_follows_units_and_ignores_order_and_gaps():
    x, y = np.r_[1.7e9 + 3e7 * X[::-1], np.nan, 0], np.r_[1e-6 * Y[::-1], 1, np.nan]
    assert_allclose(js.plugin_bandwidth(x, y), 3e7 * js.plugin_bandwidth(X, Y), rtol=1e-9)
