"""What Robust sets aside, and what it must keep."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from smoothers import sample

import jaxsmooth as js

X, Y, W = sample()
EVEN, ROWS = np.linspace(0, 1, 200), np.arange(200)
PEAK = np.exp(-200 * (EVEN - 0.5) ** 2)

SIGNALS = {
    "no noise": lambda rng: np.sin(6 * EVEN),
    "rounded peak": lambda rng: PEAK.round(3),
    "fast decay": lambda rng: np.exp(-60 * EVEN) + 0.01 * rng.normal(size=200),
    "step": lambda rng: (EVEN > 0.4) + 0.05 * rng.normal(size=200),
    "pulse of counts": lambda rng: rng.poisson(20 * PEAK),
    "rare counts": lambda rng: rng.poisson(0.5, 200),
    "rain": lambda rng: rng.exponential(5, 200) * (rng.uniform(size=200) < 0.3),
    "frequent rain": lambda rng: rng.gamma(0.7, 8, 200) * (rng.uniform(size=200) < 0.6),
    "growing noise": lambda rng: np.exp(4 * EVEN) * rng.normal(size=200),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_real_signal_is_kept(name):
    y = SIGNALS[name](np.random.default_rng(0))
    fit, plain = js.fit(EVEN, y, errors=js.Robust()), js.fit(EVEN, y, errors=js.Independent())
    assert not np.any(fit.set_aside)
    assert_allclose(fit.fitted, plain.fitted, atol=0.02 * np.ptp(y))


@pytest.mark.parametrize(
    ("rows", "value"),
    [
        (ROWS // 20 == 3, -999),
        (ROWS > 185, -999),
        ((ROWS // 40 == 2) & (ROWS % 2 == 0), -999),
        (ROWS % 66 == 1, 1e37),
        (ROWS == 199, 4),
    ],
)
def test_faults_are_set_aside(rows, value):
    y = np.sin(6 * EVEN) + 0.25 * np.random.default_rng(0).normal(size=200)
    fit = js.fit(EVEN, np.where(rows, value, y), errors=js.Robust())
    assert np.array_equal(fit.set_aside, rows)
    assert_allclose(fit.fitted, js.fit(EVEN, np.where(rows, np.nan, y)).fitted, atol=0.03)
    assert np.ptp(fit.plot().get_ylim()) < 12


def test_a_run_that_empties_its_bins_stays_out():
    y, rows = np.sin(6 * EVEN) + 0.25 * np.random.default_rng(0).normal(size=200), (ROWS >= 75) & (ROWS < 105)
    fit = js.fit(EVEN, np.where(rows, -999, y), js.Regressogram(bins=20), errors=js.Robust())
    assert np.array_equal(fit.set_aside, rows)


def test_a_quarter_of_the_rows_can_go_with_a_warning():
    rng = np.random.default_rng(0)
    y, rows = np.sin(6 * EVEN) + 0.25 * rng.normal(size=200), rng.permutation(200) < 50
    with pytest.warns(UserWarning, match="set aside over 15%"):
        fit = js.fit(EVEN, y + 5 * rows, errors=js.Robust())
    assert np.array_equal(fit.set_aside, rows)
    assert fit.converged


def test_shared_curves_judge_outliers_on_one_scale():
    x, y, _ = sample(200)
    noise = y - np.sin(6 * x)
    curves = np.sin(6 * x) + np.stack([noise, noise[::-1], np.where(np.arange(200) == 7, 0.3, noise / 20)])
    curves[0, 3] = 9
    alone, shared = (js.fit(x, curves, js.PSpline(), errors=js.Robust(), shared=s) for s in (False, True))
    assert np.asarray(alone.set_aside)[[0, 2], [3, 7]].tolist() == [True, True]
    assert np.asarray(shared.set_aside)[[0, 2], [3, 7]].tolist() == [True, False]
    again = js.fit(x, curves, shared.smoother.with_value(None), weights=shared.weights, shared=True)
    assert_allclose(again.fitted, shared.fitted, atol=1e-6)


def test_robust_leaves_the_knots_where_all_the_rows_put_them():
    x, y, _ = sample(200)
    fit = js.fit(x, np.where(x == x.max(), -999, y), js.PSpline(), errors=js.Robust())
    assert fit.set_aside[np.argmax(x)]
    assert_allclose(fit.smoother.knots, js.basis.quantile_knots(x, 30))
    assert fit.smoother.bounds[1] == x.max()


def test_outliers_drive_neither_the_curve_nor_its_smoothness():
    x, y, _ = sample(200)
    spoiled = y.copy()
    spoiled[:10] += 5
    spoiled[np.argmax(x)], spoiled[20] = -999, np.nan
    fit, clean = js.fit(x, spoiled, errors=js.Robust()), js.fit(x, np.where(spoiled == y, y, np.nan))
    assert np.flatnonzero(fit.set_aside).tolist() == sorted({*range(10), np.argmax(x)})
    assert_allclose(fit.fitted, clean.fitted, atol=0.02)
    assert_allclose(fit.df, clean.df, rtol=0.03)
    assert_allclose(js.fit(x, spoiled, weights=fit.weights).fitted, fit.fitted, atol=1e-12)


def test_robust_says_whether_its_weights_settled(monkeypatch):
    curves = np.sin(6 * X) + 0.2 * np.random.default_rng(0).standard_t(2, (20, len(X)))
    assert js.fit(X, curves, js.Polynomial(degree=5), errors=js.Robust()).converged.all()
    monkeypatch.setattr("jaxsmooth.errors.robust._MAX_STEPS", 1)
    with pytest.warns(UserWarning, match="weights of Robust.. did not settle"):
        fit = js.fit(X, curves[0], js.Polynomial(degree=5, max_degree=7), errors=js.Robust())
    assert not fit.converged


def test_robust_batches_under_jit_match_single_curves():
    curves, smoother = np.stack([np.where(np.arange(len(Y)) == 3, 9, Y), Y]), js.Polynomial(degree=5)
    batch = jax.jit(js.fit)(X, curves, smoother, errors=js.Robust())
    assert np.sum(batch.set_aside, axis=1).tolist() == [1, 0]
    assert_allclose(batch[0].fitted, js.fit(X, curves[0], smoother, errors=js.Robust()).fitted, atol=1e-6)
