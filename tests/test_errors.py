import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from smoothers import CASES, sample

import jaxsmooth as js

X, Y, W = sample()
GRID = np.linspace(-0.1, 1.1, 9)
AR1 = js.AR1(length=0.03, floor=0)


def correlated_sample(n=120, length=0.02):
    x, _, _ = sample(n)
    errors = np.linalg.cholesky(np.exp(-np.abs(x[:, None] - x) / length)) @ np.random.default_rng(1).normal(
        size=n
    )
    return x, np.sin(6 * x) + 0.3 * errors


def gls(x, y, weights, knots, lam, length, series=None):
    """Penalised generalised least squares: L, the covariance of the coefficients over σ², and REML."""
    bounds, n = (x.min(), x.max()), len(x)
    basis, penalty = (
        np.asarray(js.basis.bspline(x, knots, bounds)),
        np.asarray(js.penalty.derivative(knots, bounds)),
    )
    same = True if series is None else series[:, None] == series
    precision = np.linalg.inv(same * np.exp(-np.abs(x[:, None] - x) / length))
    precision *= np.sqrt(np.outer(weights, weights))
    inverse = np.linalg.inv(basis.T @ precision @ basis + lam * penalty)
    matrix = basis @ inverse @ basis.T @ precision
    values, vectors = np.linalg.eigh(lam * penalty)
    lines = basis @ vectors[:, :2]
    reml = (n - 2) * (1 + np.log(2 * np.pi * y @ precision @ (y - matrix @ y) / (n - 2))) - np.log(
        values[2:]
    ).sum()
    reml -= sum(
        np.linalg.slogdet(m)[1] for m in (inverse, precision, lines.T * weights @ lines / weights.mean())
    )
    return matrix, inverse, reml


@pytest.mark.parametrize("smoother", [js.PSpline(lam=1e-3), js.SmoothingSpline(lam=1e-3)], ids=repr)
def test_ar1_is_generalised_least_squares(smoother):
    kept = np.arange(len(X)) % 9 != 4
    x, y, weights = X[kept], Y[kept], W[kept]
    fit = js.fit(X, np.where(kept, Y, np.nan), smoother, weights=W, errors=AR1)
    knots = getattr(fit.smoother, "knots", np.sort(x)[1:-1])
    matrix, inverse, reml = gls(x, y, weights, knots, 1e-3, AR1.length)
    assert_allclose(np.asarray(fit.fitted)[kept], matrix @ y, atol=1e-9)
    assert_allclose(np.asarray(fit.leverage)[kept], np.diag(matrix), atol=1e-9)
    assert_allclose(np.asarray(fit.matrix())[kept][:, kept], matrix, atol=1e-9)
    assert_allclose([fit.df, fit.reml], [np.trace(matrix), reml], rtol=1e-8)
    rows = np.asarray(js.basis.bspline(x, knots, (x.min(), x.max())))
    assert_allclose(fit.se(x), np.sqrt(fit.sigma2 * np.sum(rows @ inverse * rows, axis=1)), rtol=1e-8)
    coef = np.linalg.lstsq(
        np.vstack([rows, 1e-7 * np.linalg.cholesky(np.linalg.inv(inverse)).T]),
        np.pad(matrix @ y, (0, len(inverse))),
    )[0]
    slopes = js.basis.bspline(GRID, knots, (x.min(), x.max()), deriv=1) @ coef
    assert_allclose(fit.predict(GRID, deriv=1), slopes, atol=1e-3)


def test_an_additive_model_is_correlated_along_its_named_column():
    case = CASES["Additive"]
    x = np.asarray(case.inputs(X))
    smoother = case.smoother.with_value(case.value)
    plain, fit = js.fit(x, Y, smoother), js.fit(x, Y, smoother, errors=js.AR1(length=0.03, floor=0, column=1))
    # L⁻¹ − I is W⁻¹ times the penalty, on the basis's span.
    values, vectors = np.linalg.eigh(plain.matrix())
    span, penalty = vectors[:, values > 1e-9], np.diag(1 / values[values > 1e-9] - 1)
    precision = np.linalg.inv(np.exp(-np.abs(x[:, 1, None] - x[:, 1]) / 0.03))
    matrix = span @ np.linalg.solve(span.T @ precision @ span + penalty, span.T @ precision)
    assert_allclose(fit.fitted, matrix @ Y, atol=1e-7)
    assert_allclose(fit.leverage, np.diag(matrix), atol=1e-7)


def test_rho_and_lam_minimise_reml_together_and_move_with_the_data():
    x, y = correlated_sample()
    fit = js.fit(x, y, js.PSpline(), errors=js.AR1())
    found = np.log([fit.smoother.lam, fit.errors.length])
    best = minimize(lambda t: gls(x, y, np.ones(len(x)), fit.smoother.knots, *np.exp(t))[2], found + 0.3)
    assert_allclose(found, best.x, atol=1e-3)
    assert_allclose(fit.findings.reml_gain, js.fit(x, y, js.PSpline()).reml - fit.reml, rtol=1e-8)
    assert "REML gain" in repr(fit)

    def outcome(y):
        return js.fit(x, y, js.PSpline(), errors=js.AR1()).fitted[5]

    move = np.random.default_rng(0).normal(size=len(y))
    slope = jax.jit(lambda y: jax.jvp(outcome, (y,), (move,))[1])(y)
    assert_allclose(slope, (outcome(y + 1e-4 * move) - outcome(y - 1e-4 * move)) / 2e-4, rtol=1e-4)


def test_shared_curves_take_the_one_rho_and_lam_that_minimise_their_reml():
    x, y = correlated_sample()
    knots, other = np.linspace(0.1, 0.9, 9), x**2 + (y - np.sin(6 * x))[::-1]
    curves = np.stack([y, other, np.nan * y])
    with pytest.warns(UserWarning, match="1 of 3 curves gave NaN"):
        fit = js.fit(x, curves, js.PSpline(knots=knots), errors=js.AR1(), shared=True)

    def reml(t):
        """Each curve's own, with the σ² that it profiled out replaced by their common one."""
        precision, free = np.linalg.inv(np.exp(-np.abs(x[:, None] - x) / np.exp(t[1]))), len(x) - 2
        own = [gls(x, curve, np.ones(len(x)), knots, *np.exp(t)) for curve in curves[:2]]
        squares = np.array(
            [c @ precision @ (c - parts[0] @ c) for c, parts in zip(curves, own, strict=False)]
        )
        return sum(parts[2] for parts in own) + free * np.sum(np.log(squares.mean() / squares))

    found = np.log([fit.smoother.lam[0], fit.errors.length[0]])
    assert_allclose(found, minimize(reml, found + 0.3).x, atol=1e-3)
    assert fit.errors.length[0] == fit.errors.length[1]


def test_several_series_share_the_curve_but_not_their_errors():
    x, series = np.tile(X[:16], 3), np.repeat(["b", "a", "c"], 16)
    fit = js.fit(
        x, Y, js.PSpline(lam=1e-3, knots=5), weights=W, errors=js.AR1(length=0.1, floor=0, by=series)
    )
    matrix, _, reml = gls(x, Y, W, fit.smoother.knots, 1e-3, 0.1, series)
    assert_allclose(fit.fitted, matrix @ Y, atol=1e-9)
    assert_allclose(fit.reml, reml, rtol=1e-8)


@pytest.mark.parametrize("gap", [1 / 1440, 0])
def test_two_readings_at_nearly_one_time_leave_rho_alone(gap):
    days, y = np.arange(120.0), correlated_sample()[1][np.argsort(correlated_sample()[0])]
    even = js.fit(days, y, js.PSpline(), errors=js.AR1())
    days[60] = days[59] + gap
    fit = js.fit(days, y, js.PSpline(), errors=js.AR1())
    assert even.errors.floor == 0
    assert abs(fit.errors.rho - even.errors.rho) < 0.08
    assert_allclose(fit.matrix() @ y, fit.fitted, atol=1e-9)


def test_outliers_do_not_hide_the_correlation():
    x, y = correlated_sample()
    rows = np.arange(120) % 30 == 4
    fit = js.fit(x, y + 6 * rows, js.PSpline(), errors=[js.AR1(), js.Robust()])
    clean = js.fit(x, np.where(rows, np.nan, y), fit.smoother.with_value(None), errors=js.AR1())
    assert np.array_equal(fit.set_aside, rows)
    assert_allclose(fit.errors[0].length, clean.errors.length, rtol=0.1)
    assert_allclose(fit.fitted, clean.fitted, atol=0.02)


def test_known_errors_fix_the_scale():
    sd = 0.1 / np.sqrt(W)
    fit = js.fit(X, Y, sigma=sd)
    weighted = js.fit(X, Y, fit.smoother, weights=sd**-2)
    assert_allclose(fit.fitted, weighted.fitted, atol=1e-12)
    assert_allclose(fit.se(GRID), weighted.se(GRID) / np.sqrt(weighted.sigma2))
    assert_allclose(fit.aicc, weighted.rss + 2 * weighted.df)
    assert "χ²" in repr(fit)
    # Where the score χ² + penalty + log-determinant is least, the penalty equals df − 2.
    assert_allclose(Y @ (fit.residuals / sd**2) - fit.rss, fit.df - 2, rtol=1e-5)
    lower, upper = fit.band(GRID[1:-1], kind="prediction", sigma=50.0)
    assert_allclose(upper - lower, 2 * 1.959964 * 50, rtol=1e-3)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("Give only one", {"sigma": W, "weights": W}),
        (r"sigma\[0\] is 0", {"sigma": 0 * W}),
        ("rho is 1", {"errors": js.AR1(1)}),
        ("cannot take `by`", {"errors": js.AR1(by=X > 0.5)}),
        ("by.* label", {"errors": js.AR1(by=np.where(X > 0.5, 1, np.nan)), "smoother": js.PSpline()}),
        ("by.* 48", {"errors": js.AR1(by=[1, 2]), "smoother": js.PSpline()}),
        ("penalised", {"errors": AR1, "smoother": js.LocalPolynomial()}),
        ("Only REML", {"errors": AR1, "criterion": "gcv"}),
    ],
)
def test_bad_error_models_are_named(message, options):
    with pytest.raises(ValueError, match=message):
        js.fit(**{"x": X, "y": Y} | options)


def test_both_models_match_mgcv():
    """mgcv 1.8-41 on s(x, bs="bs", m=c(3, 2), k=14): bam(rho=0.5), and gam(scale=1, method="REML")."""
    x, steps, points = np.linspace(0, 1, 60), np.arange(60), [0.1, 0.5, 0.95]
    y = np.sin(6 * x) + 0.3 * np.sin(0.7 * steps**2) + 0.2 * np.cos(0.9 * steps)
    smoother = js.PSpline(knots=np.linspace(0, 1, 12)[1:-1])
    fits = js.fit(x, y, smoother, errors=js.AR1(0.5**59)), js.fit(x, y, smoother, sigma=0.1 + 0.2 * x)
    theirs = [
        [5.8300203, 0.5777794, 0.2260972, -0.7319695, 0.148829, 0.142198, 0.1657991],
        [8.4529386, 0.5111299, 0.2394889, -0.6579846, 0.0487033, 0.066969, 0.1046679],
    ]
    assert_allclose([[fit.df, *fit.predict(points), *fit.se(points)] for fit in fits], theirs, atol=2e-6)
