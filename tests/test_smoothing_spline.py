import os

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.interpolate import CubicSpline, make_smoothing_spline
from smoothers import sample

import jaxsmooth as js

X, Y, W = sample()
X_NEW = np.linspace(-0.3, 1.3, 41)


def reinsch(x, y, weights, lam):
    """L from Reinsch's equations, in 120 digits."""
    with mpmath.workdps(120):
        n, x = len(x), [mpmath.mpf(value) for value in x]
        second, gram = mpmath.zeros(n, n - 2), mpmath.zeros(n - 2)
        for j in range(n - 2):
            left, right = x[j + 1] - x[j], x[j + 2] - x[j + 1]
            second[j, j], second[j + 1, j], second[j + 2, j] = 1 / left, -1 / left - 1 / right, 1 / right
            gram[j, j] = (left + right) / 3
            if j:
                gram[j, j - 1] = gram[j - 1, j] = left / 6
        spread = mpmath.diag([lam / mpmath.mpf(w) for w in weights]) * second
        matrix = mpmath.eye(n) - spread * (gram + second.T * spread) ** -1 * second.T
        return np.array(matrix.tolist(), float)


def awkward_x(kind, n=24):
    rng = np.random.default_rng(1)
    return np.sort(
        {
            "near ties": np.repeat(rng.uniform(size=n // 3), 3) + 1e-13 * rng.normal(size=n),
            "skewed": np.exp(6 * rng.normal(size=n)),
            "far point": np.append(rng.uniform(size=n - 1), -1e7),
            "timestamps": 1.7e9 + np.cumsum(rng.exponential(size=n)),
        }[kind]
    )


@pytest.mark.parametrize("kind", ["near ties", "skewed", "far point", "timestamps"])
@pytest.mark.parametrize("df", [2.5, 7])
@pytest.mark.parametrize("copies", [1, 12], ids=["one chunk", "many chunks"])
def test_awkward_spacing_matches_high_precision(kind, df, copies):
    x, y, weights = awkward_x(kind), Y[:24], W[:24]
    live = np.arange(24 * copies) % copies == 0  # the copies have weight 0, and spread the rows over chunks
    fit = js.fit(x.repeat(copies), y.repeat(copies), weights=weights.repeat(copies) * live, df=df)
    matrix = reinsch(x, y, weights, float(fit.smoother.lam))
    assert_allclose(np.trace(matrix), df, rtol=1e-8)
    assert_allclose(np.asarray(fit.fitted)[live], matrix @ y, atol=1e-9)
    assert_allclose(np.asarray(fit.leverage)[live], np.diag(matrix), atol=1e-9)
    assert_allclose(fit.rss, weights @ (y - matrix @ y) ** 2, rtol=1e-9)


def test_gradients_pass_between_chunks():
    def reml(x, y, weights):
        return js.fit(x, y, js.SmoothingSpline(lam=1e-3), weights=weights).reml

    point = np.array(sample(300))
    gradient, direction = jax.jit(jax.grad(lambda point: reml(*point)))(point), np.sin(1e3 * point)
    ahead, behind = (reml(*(point + step * direction)) for step in (1e-6, -1e-6))
    assert_allclose(np.sum(gradient * direction), (ahead - behind) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("lam", [1e-6, 1e-3, 1.0])
def test_agrees_with_scipy_on_even_x(lam):
    x = np.linspace(0, 1, len(Y))
    fit, theirs = js.fit(x, Y, js.SmoothingSpline(lam=lam), weights=W), make_smoothing_spline(x, Y, W, lam)
    for deriv in range(3):
        assert_allclose(fit.predict(X, deriv), theirs(X, deriv), atol=1e-8 * 10**deriv)


def test_zero_interpolates_the_weighted_means_and_infinity_is_the_line():
    x = np.round(X, 1)
    levels, group = np.unique(x, return_inverse=True)
    natural = CubicSpline(levels, np.bincount(group, W * Y) / np.bincount(group, W), bc_type="natural")
    fit = js.fit(x, Y, js.SmoothingSpline(lam=0), weights=W)
    assert_allclose(fit.df, len(levels), rtol=1e-12)
    for deriv in range(3):
        assert_allclose(fit.predict(X, deriv), natural(X, deriv), atol=1e-9)
    line = js.fit(x, Y, js.SmoothingSpline(lam=np.inf), weights=W)
    assert_allclose(line.predict(X_NEW), np.polyval(np.polyfit(x, Y, 1, w=W**0.5), X_NEW), atol=1e-12)


def test_an_interpolant_has_no_variance_estimate():
    fit = js.fit(X, Y, js.SmoothingSpline(lam=0))
    assert np.isnan(fit.sigma2)
    assert fit.gcv == fit.aicc == np.inf


def test_two_distinct_x_give_their_line():
    fit = js.fit([0, 0, 0, 1], [1, 2, 3, 5])
    assert_allclose(fit.predict([-1, 0.5]), [-1, 3.5])
    assert fit.cv == np.inf


@pytest.mark.parametrize("smoother", [js.SmoothingSpline(), js.PSpline()], ids=repr)
def test_scipy_gets_the_same_function(smoother):
    fit = js.fit(X, Y, smoother)
    spline = fit.to_scipy()
    for deriv in range(3):
        assert_allclose(spline(X_NEW, deriv), fit.predict(X_NEW, deriv), atol=1e-10)
    assert_allclose(spline.integrate(0.2, 0.8), quad(fit.predict, 0.2, 0.8)[0], atol=1e-7)
    assert np.ptp(fit.predict([1.1, 2, 50], deriv=1)) == 0


def test_reml_equals_that_of_the_full_b_spline_basis():
    full = js.PSpline(lam=1e-3, knots=np.sort(X)[1:-1])
    assert_allclose(
        js.fit(X, Y, js.SmoothingSpline(lam=1e-3), weights=W).reml, js.fit(X, Y, full, weights=W).reml
    )


def test_a_million_uneven_points():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=10**6)
    truth = np.sin(12 * (x + 0.2)) / (x + 0.2)
    for lam in [0, 1e-15, 1e-5, 1e30]:
        assert_allclose(
            js.fit(x, 3 * x - 1, js.SmoothingSpline(lam=lam)).fitted, 3 * x - 1, rtol=0, atol=1e-10
        )
    fitted = np.asarray(js.fit(x, truth + rng.normal(size=len(x))).fitted)
    assert np.sqrt(np.mean((fitted - truth) ** 2)) < 0.01


def hard_data(seed, n):
    rng = np.random.default_rng(seed)
    x, noise = rng.uniform(size=n), rng.normal(size=n) * 10 ** rng.uniform(-2, 0)
    match seed % 4:
        case 0:
            x = rng.choice(x[:6], n) + rng.normal(size=n) * 10 ** rng.uniform(-5, -1.5)
        case 1:
            x = np.round(x * rng.integers(4, 30)) / 30
        case 2:
            noise += noise.std() * rng.uniform(0.3, 1.5) * np.sin(x * n * rng.uniform(0.3, 1.2))
        case 3:
            return x, noise
    return x, np.sin(6 * x) + noise


@pytest.mark.parametrize("criterion", ["reml", "gcv", "cv", "aicc"])
def test_the_search_is_no_worse_than_a_fine_grid(criterion):
    for seed in range(int(os.environ.get("JAXSMOOTH_TEST_SETS", 16))):
        x, y = hard_data(seed, 20 + 37 * seed % 237)
        fit = js.fit(x, y, criterion=criterion)
        # The documented range, found apart from the search: by df, on a grid that overshoots both ends.
        problem, grid = js.prepare(x, y), np.geomspace(1e-36, 1e6, 4000)
        dfs, scores = np.array([js.df(problem, grid), getattr(js, criterion)(problem, grid)])
        most = min(0.9 * len(x), len(np.unique(x)) - 1e-3)
        assert dfs[-1] < 2.001 < most < dfs[0]
        best = np.min(scores[(dfs > 2.001) & (dfs < most)])
        assert getattr(fit, criterion) <= best + 1e-10 * abs(best), seed


def test_a_large_fit_finds_a_fine_ripple_under_a_trend():
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(size=20_000), rng.normal(size=20_000)
    for cycles, height in [(0, 0), (600, 1.5)]:
        fit = js.fit(x, np.sin(6 * x) + height * np.sin(2 * np.pi * cycles * x) + noise)
        scores = js.reml(fit.problem, np.geomspace(1e-14, 1e4, 45))
        assert fit.reml <= np.min(scores) + 1e-7
        assert fit.df > 2 * cycles


def test_a_large_batch_agrees_with_its_curves_alone():
    curves = Y + np.random.default_rng(0).normal(size=(64, len(Y))) * np.linspace(0, 1, 64)[:, None]
    batch = js.fit(X, curves, criterion="gcv")
    for index in (0, 31, 63):
        alone = js.fit(X, curves[index], criterion="gcv")
        assert_allclose(np.asarray(batch.fitted)[index], alone.fitted, atol=1e-6)
        assert_allclose(np.asarray(batch.reml)[index], alone.reml, rtol=1e-6)


def test_the_dense_form_maps_over_lam_with_its_derivative():
    def dense(lam):
        return js.dense.df(js.dense.smoothing_spline(X, lam))

    lams = np.array([1e-4, 1e12])
    dfs, slopes = jax.jit(jax.vmap(jax.value_and_grad(dense)))(lams)
    problem = js.prepare(X, Y)
    assert_allclose(dfs, js.df(problem, lams), rtol=1e-9)
    ahead, behind = js.df(problem, lams[0] + np.array([1e-9, -1e-9]))
    assert_allclose(slopes[0], (ahead - behind) / 2e-9, rtol=1e-6)


@pytest.mark.usefixtures("cpu_routes")
def test_huge_data_are_refined_on_the_sketch_to_the_exact_minimum():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=600_000)
    fit = js.fit(x, np.sin(3 * x) + rng.normal(size=len(x)), criterion="reml")
    lam, steps = float(fit.choice.value), np.linspace(-0.2, 0.2, 9)
    fine = fit.problem.for_scan().scan_plan.for_refining(lam)
    assert np.isfinite(fine.sketch[2])
    scores = np.asarray(js.reml(fit.problem, lam * np.exp(steps)))
    *_, bend, slope, _ = np.polyfit(steps, scores - scores[4], 6)
    assert abs(slope / (2 * bend)) < 3e-6
