import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from smoothers import sample

import jaxsmooth as js

X, Y, W = sample()
GRID = np.linspace(0.02, 0.98, 25)
KEY = jax.random.key(0)


def process_sd(x_new, deriv, lam):
    """The posterior s.d. of an integrated Wiener process with a flat prior on lines, at σ = 1."""

    def covariance(s, t):
        least = jnp.minimum(s, t)
        return least**2 * (3 * jnp.maximum(s, t) - least) / 6 / lam

    prior = np.asarray(jnp.vectorize(covariance)(X[:, None], X[None]))
    across = jnp.vectorize(jax.grad(covariance) if deriv else covariance)(x_new[:, None], X[None])
    line = np.vander(X, 2)
    system = np.block([[prior + np.diag(1 / W), line], [line.T, np.zeros((2, 2))]])
    sides = np.hstack([across, np.tile([1, 0], (len(x_new), 1)) if deriv else np.vander(x_new, 2)])
    own = (x_new if deriv else x_new**3 / 3) / lam
    return np.sqrt(own - np.sum(sides * np.linalg.solve(system, sides.T).T, axis=1))


@pytest.mark.parametrize("deriv", [0, 1])
def test_the_smoothing_splines_se_is_the_posterior_sd_of_its_process(deriv):
    fit = js.fit(X, Y, js.SmoothingSpline(lam=1e-3), weights=W)
    assert_allclose(fit.se(GRID, deriv), np.sqrt(fit.sigma2) * process_sd(GRID, deriv, 1e-3), rtol=1e-8)


def test_a_band_follows_its_definition():
    fit = js.fit(X, Y, js.LocalPolynomial(bandwidth=0.1), weights=W)
    rows = np.array(js.fit(X, Y, js.LocalPolynomial(degree=2, bandwidth=0.12), weights=W).matrix(GRID))
    estimate = np.array(fit.predict(GRID))
    variance = fit.sigma2 * rows**2 @ (1 / W) + (rows @ Y - estimate) ** 2 / 2
    t = stats.t.ppf(0.9, len(X) - fit.df)
    lower, upper = fit.band(GRID, level=0.8, noise="constant")
    assert_allclose([lower, upper], [estimate - t * variance**0.5, estimate + t * variance**0.5], atol=1e-6)
    lower, upper = fit.band(GRID, level=0.8, kind="prediction", noise="constant", weights=GRID)
    assert_allclose(upper - lower, 2 * t * np.sqrt(variance + fit.sigma2 / GRID), rtol=1e-6)


@pytest.mark.parametrize(
    ("x", "smoother"),
    [
        (np.random.default_rng(0).uniform(size=9000), js.SmoothingSpline(lam=1e-3)),
        (np.repeat(10.0 ** np.arange(-6, 1), 4), js.SmoothingSpline(lam=1e-14)),
        (np.random.default_rng(0).uniform(size=9000), js.LocalPolynomial(bandwidth=0.02)),
    ],
    ids=["a spline in chunks", "doses", "a kernel's tree"],
)
def test_the_sampling_variance_on_large_or_uneven_designs(x, smoother):
    problem, points = js.fit(x, np.sin(6 * x), smoother).problem, np.geomspace(2e-6, 1.1, 256)
    factors, weights = 1 + 5 * problem.design.x, np.array(problem.design.weights)
    value = jnp.array(getattr(smoother, smoother.tuned))

    @jax.jit
    def both(problem):
        return problem.rows(value, points, 0), problem.sampling_error(value, factors).variance(points, 0)

    rows, variance = both(problem)
    assert_allclose(variance, rows**2 @ (factors * (weights > 0)), rtol=1e-6)


@pytest.mark.parametrize("smoother", [js.SmoothingSpline(lam=1e-4), js.PSpline(lam=1e-4)], ids=repr)
def test_the_sampling_error_under_correlation(smoother):
    fit = js.fit(X, Y, smoother, weights=W, errors=js.AR1(length=0.05))
    rows = np.array(fit.matrix(GRID)) / np.sqrt(W)
    expected = np.diag(rows @ np.exp(-np.abs(X[:, None] - X) / 0.05) @ rows.T)

    @jax.jit
    def found(problem, value):
        error = problem.sampling_error(value, None)
        draws = jax.lax.map(lambda key: error.draw(key, GRID, 0), jax.random.split(KEY, 2000))
        return error.variance(GRID, 0), draws.var(axis=0)

    variance, drawn = found(fit.problem, fit.choice.value)
    assert_allclose(variance, expected, rtol=1e-6)
    assert_allclose(drawn, expected, rtol=0.12)


@pytest.mark.parametrize(
    "smoother", [js.SmoothingSpline(), js.PSpline(knots=8), js.LocalPolynomial(bandwidth=0.1)], ids=repr
)
def test_gradients_of_a_band_match_finite_differences(smoother):
    rng = np.random.default_rng(0)
    data = X, np.sin(6 * X) + (Y - np.sin(6 * X)) * np.exp(3 * X - 2), W
    directions = rng.normal(size=(3, len(X))) * np.array([[0.01], [1], [1]])

    @jax.jit
    @jax.value_and_grad
    def upper(steps):
        x, y, weights = jnp.array(data) + steps[:, None] * directions
        fit = js.fit(x, y, smoother, weights=weights, errors=js.Independent())
        return fit.band(GRID, kind="simultaneous")[1].sum()

    differences = [(upper(step)[0] - upper(-step)[0]) / 2e-5 for step in 1e-5 * np.eye(3)]
    assert_allclose(upper(np.zeros(3))[1], differences, rtol=1e-4)


def test_a_simultaneous_band_does_not_depend_on_the_points():
    fit = js.fit(X, Y, js.PSpline(lam=1e-3))
    few, many = (np.array(fit.band(x, kind="simultaneous", noise="constant")) for x in (GRID[:1], GRID))
    assert_allclose(few, many[:, :1])
    assert np.all(np.diff(many, axis=0) > 1.3 * np.diff(fit.band(GRID, noise="constant"), axis=0))


@pytest.mark.parametrize("sd", [0.3, 0.05 * (1 + 9 * np.linspace(0, 1, 200))], ids=["even", "rising"])
def test_bands_are_neither_too_narrow_nor_too_wide(sd):
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 200)
    truth = np.sin(2 * np.pi * x)
    curves, new = truth + sd * rng.normal(size=(2, 300, 200))
    fit = js.fit(x, curves)

    def covered(values, kind):
        lower, upper = np.array(fit.band(x, kind=kind))
        return (lower < values) & (values < upper)

    assert all(third.mean() > 0.93 for third in np.array_split(covered(truth, "pointwise"), 3, 1))
    assert all(0.94 < third.mean() < 0.98 for third in np.array_split(covered(new, "prediction"), 3, 1))
    assert covered(truth, "simultaneous").all(axis=1).mean() > 0.93
    # No band about the estimate beats the one that knows its mean squared error.
    best = 2 * 1.96 * np.sqrt(np.mean((np.array(fit.fitted) - truth) ** 2, axis=0))
    assert 1 < np.mean(np.diff(fit.band(x), axis=0)) / best.mean() < 1.25


def test_a_band_opens_where_the_curve_swings_between_doses():
    x = np.repeat([0, 0.01, 0.1, 1, 10, 100], 4)
    fit = js.fit(x, x / (1 + x) + 0.05 * np.random.default_rng(0).normal(size=24))
    lower, upper = np.array(fit.band([50, 100]))
    assert fit.predict(50) < 0 < 50 / 51 < upper[0]
    assert upper[1] - lower[1] < 0.2


def test_five_clean_points_get_a_usable_band():
    lower, upper = js.fit([1, 2, 3, 4, 5], [1, 3, 4, 4.4, 4.5]).band(3)
    assert 0.1 < upper - lower < 1


def test_rows_without_data_leave_a_band_alone():
    x, y = np.linspace(0, 1, 10), np.sin(np.arange(10))
    padded = js.fit(np.append(x, np.zeros(2000)), np.append(y, np.full(2000, np.nan)))
    assert_allclose(padded.band(GRID), js.fit(x, y).band(GRID), atol=1e-6)


def test_the_noise_is_nearly_constant_unless_it_changes():
    x, y, _ = sample(250)
    fit = js.fit(x, y)
    assert_allclose(fit.noise(GRID), np.sqrt(fit.sigma2), rtol=0.1)
    rising = js.fit(x, np.sin(6 * x) + (y - np.sin(6 * x)) * np.exp(3 * x - 3))
    assert_allclose(rising.noise(GRID), 0.25 * np.exp(3 * GRID - 3), rtol=0.45)


def test_the_motorcycle_prediction_band_is_narrow_before_the_impact():
    lower, upper = js.fit(*js.datasets.mcycle()).band([5, 30], kind="prediction")
    assert upper[1] - lower[1] > 5 * (upper[0] - lower[0])


@pytest.mark.parametrize(
    "smoother", [js.SmoothingSpline(lam=1e-5), js.LocalPolynomial(bandwidth=0.08)], ids=repr
)
def test_draws_have_the_bands_quantiles(smoother):
    fit, points = js.fit(X, Y, smoother, weights=W), np.array([-0.05, 0.3, 0.71])
    band = np.array(fit.band(points, noise="constant"))
    draws = fit.draws(KEY, points, count=3000, noise="constant")
    assert np.all(np.abs(np.quantile(draws, [0.025, 0.975], axis=0) - band) < 0.05 * np.diff(band, axis=0))


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("level is 95", {"level": 95}),
        ("'simultaneous'", {"kind": "global"}),
        ("'constant'", {"noise": "varying"}),
        ("ignored", {"weights": 2}),
        ("never observed", {"kind": "prediction", "deriv": 1}),
        ("weights is 0", {"kind": "prediction", "weights": 0}),
        ("second derivative", {"deriv": 2}),
    ],
)
def test_bad_band_options_are_named(message, options):
    with pytest.raises(ValueError, match=message):
        js.fit(X, Y).band(GRID, **options)


def test_an_interpolant_has_no_band():
    with pytest.raises(ValueError, match="σ² cannot be estimated"):
        js.fit(X, Y, js.SmoothingSpline(lam=0)).band(GRID)
