"""The default for a smoothing spline: when it departs from independent errors, and what it then is."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import jaxsmooth as js

X = np.linspace(0, 1, 200)
SINE = np.sqrt(2) * np.sin(2 * np.pi * X)
TRIPLES = np.repeat(np.arange(0, 200, 4), 3)
POINTS = np.linspace(0.05, 0.95, 7)


def noise(rho=0.0, curves=1, seed=0):
    normals = np.random.default_rng(seed).normal(size=(curves, 300))
    return 0.4 * lfilter([np.sqrt(1 - rho**2)], [1, -rho], normals)[:, 100:].squeeze()


SERIES = SINE + noise(0.8)
REPLICATES = (SINE + noise())[TRIPLES] + 0.3 * noise(seed=1)[:150]


def error(fit, truth):
    return np.mean((np.asarray(fit.fitted) - truth) ** 2)


def dense_matrix(x, weights, lam, rho, tied):
    """L, from the means at each x and the inverse of their covariance."""
    levels, level, counts = np.unique(x, return_inverse=True, return_counts=True)
    sums, ranks = np.bincount(level, weights), np.arange(len(levels))
    roots = np.sqrt(sums / (1 + (counts - 1) * tied))
    precision = np.linalg.inv(rho ** np.abs(ranks[:, None] - ranks)) * np.outer(roots, roots)
    penalty = np.linalg.inv(js.dense.smoothing_spline(levels, lam)) - np.eye(len(levels))
    return np.linalg.solve(precision + penalty, precision)[level][:, level] * weights / sums[level]


@pytest.mark.parametrize(("rho", "tied"), [(0.6, 0.3), (0.0, 0.8)])
def test_neighbours_is_generalised_least_squares_on_the_means(rho, tied):
    rng = np.random.default_rng(0)
    x, weights = rng.choice(X[::8] ** 1.5, 90), rng.uniform(0.5, 2, 90)
    y = np.sin(6 * x) + noise()[:90]
    fit = js.fit(x, y, js.SmoothingSpline(lam=1e-3), weights=weights, errors=js.Neighbours(rho, tied))
    matrix = dense_matrix(x, weights, 1e-3, rho, tied)
    assert_allclose(fit.matrix(), matrix, atol=1e-7)
    assert_allclose(
        [fit.fitted, fit.leverage, fit.weights], [matrix @ y, np.diag(matrix), weights], atol=1e-7
    )
    assert_allclose([fit.df, fit.n], [np.trace(matrix), 90], rtol=1e-7)
    own = np.where(x[:, None] == x, matrix, 0)
    assert_allclose(fit.cv, weights @ (y - (matrix - own) @ y / (1 - own.sum(1))) ** 2, rtol=1e-6)


def test_correlated_noise_is_not_taken_for_signal():
    curves = SINE + noise(0.8, 40)
    fit, plain = js.fit(X, curves), js.fit(X, curves, errors=js.Independent())
    lower, upper = np.array(fit.band(X))
    assert error(fit, SINE) < 0.5 * error(plain, SINE)
    assert np.mean((lower < SINE) & (upper > SINE)) > 0.85
    assert abs(np.median(fit.errors.rho) - 0.8) < 0.05


@pytest.mark.parametrize(
    "signal", [SINE, np.exp(-((30 * (X - 0.5)) ** 2)), 1.0 * (X > 0.4), np.sin(40 * np.pi * X)], ids=range(4)
)
def test_independent_noise_keeps_the_textbook_fit(signal):
    curves = signal + 0.6 * signal.std() * noise(0, 40)
    assert error(js.fit(X, curves), signal) < 1.03 * error(js.fit(X, curves, criterion="reml"), signal)


def test_a_cycle_in_correlated_noise_is_kept_and_the_summary_doubts():
    y = np.sin(40 * np.pi * X) + 2 * noise(0.8)
    fit = js.fit(X, y)
    assert_allclose(fit.fitted, js.fit(X, y, errors=js.Independent()).fitted, atol=1e-9)
    assert "they hold a cycle" in repr(fit)
    assert "errors=js.AR1()" in repr(fit)


@pytest.mark.parametrize("options", [{"criterion": "reml"}, {"df": 9.0}, {"sigma": 0.4}], ids=str)
def test_any_option_of_the_tuning_gives_independent_errors(options):
    assert js.fit(X, SERIES, **options).errors is None


@pytest.mark.parametrize("y", [SINE + noise(), SERIES], ids=["independent", "correlated"])
def test_whole_copies_count_once(y):
    once, thrice = js.fit(X[:80], y[:80]), js.fit(np.tile(X[:80], 3), np.tile(y[:80], 3))
    assert_allclose(thrice.band(POINTS / 3), once.band(POINTS / 3), atol=1e-6)
    assert (thrice.errors.copies, thrice.n) == (3, 240)
    assert "3 copies" in repr(thrice)


def test_round_counts_of_yes_and_no_are_not_copies():
    doses, y = np.repeat(np.arange(5), 50), np.arange(50) < np.array([[10], [10], [20], [30], [40]])
    assert js.fit(doses, y.ravel()).errors.copies == 1


def test_a_faint_peak_is_not_taken_for_correlation():
    assert np.mean(js.fit(X, np.exp(-((50 * (X - 0.5)) ** 2)) + 0.6 * noise(0, 40)).errors.rho > 0) < 0.06


def test_replicates_that_share_their_error_are_averaged():
    fit = js.fit(X[TRIPLES], REPLICATES)
    means = js.fit(X[::4], REPLICATES.reshape(-1, 3).mean(1), errors=js.Independent())
    assert_allclose(fit.predict(POINTS), means.predict(POINTS), atol=1e-6)
    assert abs(fit.errors.tied - 1 / 1.09) < 0.05
    assert js.fit(X[TRIPLES], SINE[TRIPLES] + noise()[:150]).errors.tied == 0


@pytest.mark.parametrize(("x", "y"), [(X, SERIES), (X[TRIPLES], REPLICATES)], ids=["series", "replicates"])
def test_a_fit_that_switched_is_still_a_fit(x, y):
    fit, order = js.fit(x, y), np.random.default_rng(0).permutation(len(x))
    assert fit.errors.rho + fit.errors.tied > 0.5
    assert_allclose(js.fit(x, y, errors=fit.errors).fitted, fit.fitted, atol=1e-6)
    moved = js.fit(np.append(1e9 + 1e5 * x[order], 1e9 + 7), np.append(1e3 - 7 * y[order], np.nan))
    assert_allclose((1e3 - moved.fitted[:-1]) / 7, fit.fitted[order], atol=1e-6)
    assert_allclose([fit.matrix(POINTS) @ y, fit.to_scipy()(POINTS)], [fit.predict(POINTS)] * 2, atol=1e-8)
    lower, upper = fit.band(POINTS)
    spread = np.std(np.asarray(fit.draws(jax.random.key(0), POINTS, count=2000)), axis=0)
    assert_allclose(2 * 1.96 * spread, upper - lower, rtol=0.12)
    assert len(js.compare([fit, js.fit(x, y, js.PSpline(lam=1.0))])) == 2
    assert_allclose(np.sort(fit.plot().lines[1].get_ydata()), np.sort(y))


def test_every_route_makes_the_same_choice():
    curves = np.stack([SINE + noise(), SERIES, np.where(np.arange(200) % 7, SERIES, np.nan)])
    curves = np.vstack([curves, np.repeat(curves[0, ::2], 2)])
    x = np.stack([X, X, X, np.repeat(X[::2], 2)])
    alone = [js.fit(*own) for own in zip(x, curves, strict=True)]
    assert [fit.errors.rho > 0 for fit in alone] == [False, True, True, False]

    def read(fit):
        return fit.predict(POINTS), fit.df

    mapped = jax.jit(jax.vmap(lambda x, y: read(js.fit(x, y))))(x, curves)
    batch, groups = js.fit(X, curves[:3]), js.fit_groups(x.ravel(), curves.ravel(), np.arange(800) // 200)
    for found in (mapped, read(batch), read(groups)):
        for i, own in enumerate(zip(*found, strict=True)):
            assert_allclose(np.hstack(own), np.hstack(read(alone[i])), rtol=1e-5, atol=1e-6)
    assert_allclose(batch[1].fitted, alone[1].fitted, atol=1e-6)
    assert "in 2 of the curves, correlated" in repr(batch)


def test_gradients_hold_the_choice_fixed():
    errors, move = js.fit(X, SERIES).errors, noise(seed=2)
    ahead, behind = (js.fit(X, SERIES + h * move, errors=errors).predict(0.3) for h in (1e-3, -1e-3))
    slopes = jax.jit(jax.grad(lambda y: js.fit(X, y).predict(0.3)))(SERIES)
    assert_allclose(slopes @ move, (ahead - behind) / 2e-3, rtol=1e-3)


def test_independent_data_compile_nothing_more(compiles):
    x = np.linspace(0, 1, 700)
    y = np.sin(6 * x) + np.random.default_rng(0).normal(size=700)
    plain = js.fit(x, y, errors=js.Independent()).fitted
    assert not compiles(lambda: assert_allclose(js.fit(x, y).fitted, plain))


def test_other_summaries_remark_on_correlation_and_on_a_far_value():
    def summary(y):
        return repr(js.fit(X, y, js.PSpline(lam=1e-2)))

    assert "errors=js.AR1()" in summary(SERIES)
    assert "y = -999 lies far outside" in summary(np.where(X > 0.98, -999, SINE + noise()))
    assert "lies far outside" in summary(SINE + noise() + 999 * (X == 0) - 999 * (X == 1))
    assert "errors=" not in summary(SINE + noise())


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("rho is 1", {"errors": js.Neighbours(1)}),
        ("copies is 1.5", {"errors": js.Neighbours(copies=1.5)}),
        ("for SmoothingSpline", {"errors": js.Neighbours(0.5), "smoother": js.PSpline()}),
    ],
)
def test_bad_neighbours_are_named(message, options):
    with pytest.raises(ValueError, match=message):
        js.fit(X, SERIES, **options)
