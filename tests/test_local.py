"""Kernel smoothers: the definition against high precision, and the fast paths against the definition."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import quad
from smoothers import sample, textbook_rows

import jaxsmooth as js
from jaxsmooth.dense.kernels import KERNELS

X, Y, W = sample()
N = 1100  # enough for the fast paths

SHAPES = {
    "gaussian": lambda u: mpmath.exp(-(u**2) / 2),
    "boxcar": lambda u: 1 * (abs(u) <= 1),
    "triangular": lambda u: max(1 - abs(u), 0),
    "epanechnikov": lambda u: max(1 - u**2, 0),
    "biweight": lambda u: max(1 - u**2, 0) ** 2,
    "tricube": lambda u: max(1 - abs(u) ** 3, 0) ** 3,
}

DESIGNS = {
    "uniform": lambda u: u,
    "one far x": lambda u: np.r_[u[1:], 1e6],
    "a long gap": lambda u: u + 1e4 * (u > 0.5),
    "ties": lambda u: np.round(150 * u) / 150,
    "near ties": lambda u: np.round(40 * u) / 40 + 1e-7 * np.sin(1e4 * u),
    "a heavy tail": lambda u: u / (1.001 - u),
    "timestamps": lambda u: 1.7e9 + u,
    "three values": lambda u: np.round(2 * u),
}


def precise_row(x, weights, target, h, degree, kernel, deriv):
    """The textbook formula, with enough digits for weights of 1e-500."""
    with mpmath.workdps(1500):
        gaps = [mpmath.mpf(value) - target for value in x]
        columns = mpmath.matrix([[gap**k for gap in gaps] for k in range(degree + 1)])
        weighted = columns * mpmath.diag(
            [w * SHAPES[kernel](gap / h) for w, gap in zip(weights, gaps, strict=True)]
        )
        rows = (weighted * columns.T) ** -1 * weighted
        return [float(mpmath.factorial(deriv) * rows[deriv, i]) for i in range(len(x))]


def large(design="uniform", seed=0):
    rng = np.random.default_rng(seed)
    u = rng.uniform(size=N)
    return DESIGNS[design](u), np.sin(9 * u) + 0.3 * rng.normal(size=N), rng


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_moments(name):
    kernel, end = KERNELS[name], 9 if name == "gaussian" else 1

    def integral(order, times):
        return 2 * quad(lambda u: u**order * float(SHAPES[name](u)) ** times, 0, end)[0]

    assert_allclose(kernel.moment(2), integral(2, 1) / integral(0, 1))
    assert_allclose(kernel.moment(2, squared=True), integral(2, 2) / integral(0, 1) ** 2)


@pytest.mark.parametrize(
    ("kernel", "degree", "deriv"),
    [("gaussian", 6, 2), ("boxcar", 1, 1), ("triangular", 0, 0), ("biweight", 2, 0), ("tricube", 1, 0)],
)
def test_the_definition_matches_high_precision(kernel, degree, deriv):
    targets = [0.0, 0.37, 1.05]
    rows = js.dense.local_polynomial(X, 0.2, degree, kernel, W, np.array(targets), deriv)
    expected = [precise_row(X, W, target, 0.2, degree, kernel, deriv) for target in targets]
    assert_allclose(rows, expected, atol=1e-10 * np.abs(expected).max())


def test_a_gaussian_keeps_its_degree_where_its_weights_underflow():
    x, targets = np.array([0, 0, 0.3, 1, 1.1, 4]), [0.1, 0.6, 2, 4, 5]
    rows = js.dense.local_polynomial(x, 0.1, 2, x_new=np.array(targets))
    assert_allclose(rows, [precise_row(x, [1] * 6, t, 0.1, 2, "gaussian", 0) for t in targets], atol=1e-12)


def test_a_local_average_closes_its_edges():
    x = np.arange(1, 10) / 9
    expected = (np.eye(9) + np.eye(9, k=1) + np.eye(9, k=-1)) / np.array([2, *[3] * 7, 2])[:, None]
    assert_allclose(js.dense.local_average(x, 1 / 9), expected, atol=1e-15)
    assert_allclose(js.fit(x, x, js.LocalAverage(bandwidth=1 / 9)).matrix(), expected, atol=1e-15)


@given(seed=st.integers(0, 2**16), h=st.floats(0.2, 50), degree=st.sampled_from([0, 3]))
def test_rows_sum_to_one_and_reproduce_polynomials(seed, h, degree):
    x, _, weights = sample(seed=seed)
    truth = np.polynomial.Polynomial(np.random.default_rng(seed).normal(size=degree + 1))
    smoother = js.LocalPolynomial(bandwidth=h, degree=degree, kernel="epanechnikov")
    fit = js.fit(x, truth(x), smoother, weights=weights)
    assert_allclose(np.sum(fit.matrix(), 1), 1, atol=1e-12)
    for deriv in {0, degree}:
        assert_allclose(fit.predict(X, deriv), truth.deriv(deriv)(X), atol=1e-8)


def test_a_thin_window_lowers_its_degree():
    x, y = np.array([0, 0, 5, 5.5, 9]), np.array([1, 3, 4, 6, 7])
    fit = js.fit(x, y, js.LocalPolynomial(bandwidth=1, degree=3, kernel="epanechnikov"))
    assert_allclose(fit.predict([0.5, 2, 5.25, 5.75]), [2, np.nan, 5, 7])
    assert_allclose(fit.predict([0.5, 5.25], deriv=1), [np.nan, 4])
    assert fit.cv == np.inf


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("kernel", "degree"), [("gaussian", 1), ("epanechnikov", 1), ("triangular", 2)])
def test_fast_paths_match_the_definition(kernel, degree, design):
    x, y, rng = large(design)
    points = np.r_[np.quantile(x, rng.uniform(size=300)), x.min() - 0.03, x.max() + 0.2]
    uneven = np.exp(3 * rng.normal(size=N)) * (rng.uniform(size=N) > 0.1)
    for h, weights in [(0.002, uneven), (0.03, np.ones(N)), (0.1, uneven), (300, np.ones(N)), (3e5, uneven)]:
        fit = js.fit(x, y, js.LocalPolynomial(bandwidth=h, degree=degree, kernel=kernel), weights=weights)
        matrix = np.asarray(js.dense.local_polynomial(x, h, degree, kernel, weights))
        leverage = np.where(weights > 0, np.diag(matrix), 0)
        assert_allclose(fit.fitted, matrix @ y, atol=1e-8, rtol=1e-8)
        if degree == 1:
            if leverage.max() < 1 - 1e-5:
                assert_allclose(fit.cv, js.dense.cv(matrix, y, weights), rtol=1e-8)
            slopes = np.asarray(js.dense.local_polynomial(x, h, degree, kernel, weights, points, 1))
            scale = np.abs(slopes).sum(1)
            assert_allclose(fit.predict(points, 1) / scale, slopes @ y / scale, atol=1e-8)
            assert_allclose(fit.gcv, js.dense.gcv(matrix, y, weights), rtol=1e-8)


def test_fast_leverages_and_variances_match_the_definition():
    x, y, rng = large("ties")
    weights, points = rng.uniform(0.5, 2, N), np.linspace(-0.1, 1, 300)
    smoother = js.NadarayaWatson(bandwidth=0.05)
    leverage = js.fit(x, y, smoother, weights=weights).leverage
    assert_allclose(leverage, np.diag(js.dense.nadaraya_watson(x, 0.05, weights=weights)), rtol=1e-8)
    rows = np.asarray(js.dense.nadaraya_watson(x, 0.05, weights=weights, x_new=points))
    variance = js.theory.exact(x, np.sin, smoother, weights=weights, x_new=points).variance
    assert_allclose(variance, rows**2 @ (1 / weights), rtol=1e-8)


@pytest.mark.parametrize(
    ("kernel", "degree"), [("gaussian", 1), ("boxcar", 0), ("epanechnikov", 1), ("tricube", 2)]
)
def test_a_large_tuned_fit_is_weighted_least_squares(kernel, degree):
    rng = np.random.default_rng(0)
    x, weights = rng.beta(1, 3, 80_000), rng.uniform(0.5, 2, 80_000)
    y = np.sin(12 * x) + rng.normal(size=len(x)) / np.sqrt(weights)
    fit = js.fit(x, y, js.LocalPolynomial(degree=degree, kernel=kernel), weights=weights)
    rows = np.r_[np.argmin(x), np.argsort(x)[-20], :20]
    matrix = textbook_rows(x, fit.smoother, weights, x[rows])
    assert_allclose(np.asarray(fit.fitted)[rows], matrix @ y, atol=1e-8)
    assert_allclose(np.asarray(fit.leverage)[rows], matrix[np.arange(len(rows)), rows], rtol=1e-7)
    assert_allclose(
        fit.predict(x[rows], degree), textbook_rows(x, fit.smoother, weights, x[rows], degree) @ y, rtol=1e-6
    )
    assert_allclose(fit.rss, weights @ np.asarray(fit.residuals) ** 2, rtol=1e-8)
    assert np.std(fit.fitted - np.sin(12 * x)) < 0.04


def test_a_spike_stays_inside_its_windows():
    x, y, _ = large()
    spiked = np.where(np.arange(N) == 7, 1e30, y)
    smoother = js.LocalPolynomial(bandwidth=0.05, kernel="epanechnikov")
    away = np.abs(x - x[7]) > 0.05
    assert_allclose(js.fit(x, spiked, smoother).fitted[away], js.fit(x, y, smoother).fitted[away], atol=1e-10)


def test_fast_cv_at_an_isolated_x_is_real_leave_one_out():
    x, y, _ = large()
    x[0] = 3
    others = js.dense.local_polynomial(x, 0.1, weights=np.arange(N) > 0, x_new=x[:1]) @ y
    matrix = np.asarray(js.dense.local_polynomial(x, 0.1))[1:]
    expected = (y[0] - others[0]) ** 2 + np.sum(((y[1:] - matrix @ y) / (1 - np.diag(matrix, 1))) ** 2)
    assert_allclose(js.fit(x, y, js.LocalPolynomial(bandwidth=0.1)).cv, expected, rtol=1e-8)


def test_fast_gradients_match_the_definition():
    x, y, _ = large()

    def fast(h, y):
        return js.gcv(js.prepare(x, y, js.NadarayaWatson()), h)

    def dense(h, y):
        return js.dense.gcv(js.dense.nadaraya_watson(x, h), y)

    in_h, in_y = jax.jit(jax.grad(dense, (0, 1)))(0.03, y)
    assert_allclose(jax.grad(fast)(0.03, y), in_h, rtol=1e-7)
    assert_allclose(jax.jit(jax.grad(fast, 1))(0.03, y), in_y, atol=1e-9)


def test_a_scan_goes_past_df_500_when_it_must():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=2000)
    y = np.sin(700 * x) + 0.03 * rng.normal(size=len(x))
    fit = js.fit(x, y, js.LocalPolynomial())
    assert fit.path.values.min() < fit.smoother.bandwidth < 7e-4  # df 500 is at 8e-4
    assert not fit.at_bound
    assert np.std(fit.fitted - np.sin(700 * x)) < 0.1


@pytest.mark.parametrize(
    ("smoother", "n", "better"),
    [(js.LocalPolynomial(), 4000, 2e-4), (js.Regressogram(), 8000, 2500)],
    ids=repr,
)
def test_a_fast_cycle_is_found_beyond_the_minimum_for_the_trend(smoother, n, better):
    x = np.arange(n) / n
    y = np.sin(6 * x) + np.sin(2 * np.pi * 600 * x) + 0.1 * np.random.default_rng(0).normal(size=n)
    assert js.fit(x, y, smoother).aicc <= js.aicc(js.prepare(x, y, smoother), better) < np.log(0.5) + 1


@settings(max_examples=12)
@given(seed=st.integers(0, 2**16), cycles=st.floats(0.3, 6), noise=st.sampled_from([0.05, 0.3, 1]))
@pytest.mark.parametrize(("kernel", "criterion"), [("epanechnikov", "cv"), ("triangular", "gcv")])
def test_the_search_finds_the_lowest_of_many_dips(kernel, criterion, seed, cycles, noise):
    rng = np.random.default_rng(seed)
    x = rng.beta(1, rng.choice([1, 4]), size=30)
    y, smoother = np.sin(6 * cycles * x) + noise * rng.normal(size=len(x)), js.LocalPolynomial(kernel=kernel)
    fit = js.fit(x, y, smoother, criterion=criterion)
    problem, values = js.prepare(x, y, smoother), np.geomspace(1e-4, 1e3, 2000)
    dfs, scores = np.array([js.df(problem, values), getattr(js, criterion)(problem, values)])
    assert getattr(fit, criterion) <= np.min(scores[(dfs > 2.001) & (dfs < 0.9 * len(x))]) * (1 + 1e-4)


def test_an_exact_line_takes_the_smoothest_fit():
    x = large()[0]
    fit = js.fit(x, 3 * x + 1, js.LocalPolynomial())
    assert fit.at_bound
    assert_allclose(fit.df, 2, atol=1e-3)


@pytest.mark.parametrize("search", [None, js.Descent()], ids=["scan", "descent"])
def test_searches_reach_a_minimum_at_a_kink(search):
    kernel = "triangular"
    fit = js.fit(X, Y, js.NadarayaWatson(kernel=kernel), criterion="gcv", search=search)
    scores = jax.vmap(lambda h: js.dense.gcv(js.dense.nadaraya_watson(X, h, kernel), Y))(
        np.geomspace(0.03, 1, 300)
    )
    assert fit.converged
    assert fit.gcv <= jnp.min(scores) * (1 + 1e-6)


@settings(max_examples=8)
@given(df=st.floats(1.5, 30))
def test_a_boxcar_takes_the_nearest_df(df):
    gaps = np.unique(np.abs(X[:, None] - X[None]))
    possible = np.sum(1 / np.sum(np.abs(X[:, None] - X[None]) <= gaps[:, None, None], 2), 1)
    assert_allclose(js.fit(X, Y, js.LocalAverage(), df=df).df, possible[np.argmin(np.abs(possible - df))])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.LocalPolynomial(kernel="normal"), "'gaussian', 'boxcar', 'triangular'"),
        (lambda: js.LocalPolynomial(degree=-1), "at least 0"),
        (lambda: js.fit(X, Y, js.NadarayaWatson(bandwidth=0)), "above 0"),
        (lambda: js.fit(X, Y, js.LocalAverage(bandwidth=0.1)).predict(X, deriv=1), "higher degree"),
        (lambda: js.dense.local_polynomial(X, 0.1, deriv=2), "degree=2"),
        (lambda: js.fit(X, Y, js.LocalAverage(), criterion="reml"), "aicc"),
        (lambda: js.fit(X, Y, js.LocalAverage(), search=js.Descent()), "step function"),
        (lambda: js.fit(X, Y, js.LocalAverage(), df=100), "1 and 48"),
        (lambda: js.fit(0 * X, Y, js.LocalAverage(bandwidth=0.1)), "too few distinct"),
    ],
)
def test_bad_input_says_what_to_use(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("criterion", ["gcv", "cv"])
def test_a_search_on_cells_finds_the_least_exact_score(criterion):
    rng = np.random.default_rng(0)
    u = rng.uniform(size=40_000)
    designs = (
        u,
        np.tanh(rng.normal(size=len(u)) / 3),
        np.round(u, 4),
        np.round(u, 1),
        np.r_[9, 9.01, 9.03, u[3:]],
    )
    for x, waves in [(x, 12) for x in designs] + [(u, 600)]:  # the last is too rough for the cells
        y = np.sin(waves * x) + rng.normal(size=len(x))
        fit = js.fit(x, y, js.LocalPolynomial(kernel="epanechnikov"), criterion=criterion)
        scores = getattr(js, criterion)(fit.problem, fit.choice.value * np.exp(np.linspace(-0.3, 0.3, 40)))
        assert fit.converged
        assert getattr(fit, criterion) <= np.min(np.asarray(scores)) * (1 + 1e-6)
    with pytest.raises(ValueError, match="distinct"):
        js.fit(0 * u, u, js.LocalPolynomial(kernel="epanechnikov"), criterion=criterion)
