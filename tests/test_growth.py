"""A basis that is too coarse grows if it may, and says so if it may not."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import jaxsmooth as js

RNG = np.random.default_rng(0)
N = 1000
X, OTHER, NOISE = RNG.uniform(size=N), RNG.uniform(size=N), RNG.normal(size=N)
SLOW, FAST = np.sin(6 * X), np.sin(50 * np.pi * X)


def error(fit, truth):
    return np.sqrt(np.mean((np.asarray(fit.fitted) - truth) ** 2))


def test_the_default_basis_grows_until_it_follows_the_curve():
    fit = js.fit(X, FAST + 0.1 * NOISE, js.PSpline())
    assert len(fit.smoother.knots) == 120
    assert fit.status == js.Status.OK
    assert error(fit, FAST) < 0.05
    assert_allclose(js.fit(X, FAST + 0.1 * NOISE, fit.smoother).fitted, fit.fitted, atol=1e-12)
    order = np.argsort(X)
    moved = js.fit(1.7e9 + 1e7 * X[order], 1e6 + (FAST + 0.1 * NOISE)[order], js.PSpline())
    assert_allclose(np.asarray(moved.fitted) - 1e6, np.asarray(fit.fitted)[order], atol=1e-6)


@pytest.mark.filterwarnings("ignore:The residuals are correlated")
def test_data_without_noise_take_the_finest_basis():
    assert error(js.fit(X, FAST, js.PSpline()), FAST) < 2e-3


def test_it_grows_on_tied_x():
    x = np.repeat(np.linspace(0, 1, 200), 5)
    truth = np.sin(36 * np.pi * x)
    assert error(js.fit(x, truth + 0.2 * NOISE, js.PSpline()), truth) < 0.1


def test_robust_does_not_set_aside_a_peak_that_more_knots_would_follow():
    truth = 3 * np.exp(-(((X - 0.41) / 0.01) ** 2) / 2)
    assert error(js.fit(X, truth + 0.1 * NOISE, js.PSpline(), errors=js.Robust()), truth) < 0.06


def test_only_the_term_that_needs_it_grows():
    truth = FAST + np.sin(6 * OTHER)
    fit = js.fit(np.column_stack([OTHER, X]), truth + 0.1 * NOISE, js.Additive([js.PSpline()] * 2))
    assert [len(term.knots) for term in fit.smoother.terms] == [30, 120]
    assert error(fit, truth) < 0.05


@pytest.mark.parametrize("rho", [0.5, 0.8, 0.98])
def test_it_does_not_chase_correlated_noise(rho):
    x = np.linspace(0, 1, N)
    with pytest.warns(UserWarning, match="`knots`.*AR1"):
        fit = js.fit(x, np.sin(6 * x) + 0.1 * lfilter([1], [1, -rho], NOISE), js.PSpline())
    assert len(fit.smoother.knots) == 30


def test_a_basis_that_cannot_change_is_flagged():
    curves = np.stack([SLOW, FAST]) + 0.1 * NOISE
    with pytest.warns(UserWarning, match="`knots`.*AR1"):
        fit = js.fit(X, curves[1], js.PSpline(knots=30))
    assert fit.converged
    with pytest.warns(UserWarning, match=r"1 of 2 curves need a look, first \[1\]"):
        batch = js.fit(X, curves, js.PSpline())
    with pytest.warns(UserWarning, match="`knots`"):
        stream = js.fit_stream([(X, curves[1])], js.PSpline(bounds=(0, 1)))
    with pytest.warns(UserWarning, match=r"`terms` \[1\]"):
        model = js.fit(
            np.column_stack([OTHER, X]), curves[1], js.Additive([js.PSpline(), js.PSpline(knots=30)])
        )
    traced = jax.jit(js.fit)(X, curves[1], js.PSpline())
    assert {int(f.status) for f in (fit, batch[1], stream, model, traced)} == {js.Status.BASIS_TOO_SMALL}
    assert_allclose(traced.choice.misfits, fit.choice.misfits, rtol=1e-9)


def test_adequate_bases_are_left_in_peace():
    months = np.arange(N) % 12
    fits = [
        js.fit(months, RNG.normal(size=12)[months] + 0.1 * NOISE, js.PSpline(knots=11, period=12)),
        js.fit(X, SLOW, js.PSpline()),
        js.fit(X, SLOW + NOISE * np.exp(5 * X), js.PSpline()),
        js.fit(X, SLOW + 0.1 * NOISE, js.PSpline(), search=js.Grid([1e3, 1e4])),  # λ is at fault here
        js.fit(X, SLOW + RNG.standard_t(2, (500, N)), js.PSpline()),
    ]
    assert not any(np.any(fit.status) for fit in fits)


def test_on_large_data_only_a_misfit_that_matters_counts_whatever_the_order():
    x, noise = RNG.uniform(size=120_000), RNG.normal(size=120_000)
    wave, spline, order = np.sin(200 * x), js.PSpline(knots=30), np.argsort(x)
    assert js.fit(x, np.sin(6 * x) + 0.03 * wave + noise, spline).status == js.Status.OK
    with pytest.warns(UserWarning, match="`knots`"):
        fits = [js.fit(x[rows], (0.3 * wave + noise)[rows], spline) for rows in (order, slice(None))]
    assert_allclose(fits[0].choice.misfits, fits[1].choice.misfits, rtol=1e-9)
