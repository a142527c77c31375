import jax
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
        least = jax.numpy.minimum(s, t)
        return least**2 * (3 * jax.numpy.maximum(s, t) - least) / 6 / lam

    prior = np.asarray(jax.numpy.vectorize(covariance)(X[:, None], X[None]))
    across = jax.numpy.vectorize(jax.grad(covariance) if deriv else covariance)(x_new[:, None], X[None])
    line = np.vander(X, 2)
    system = np.block([[prior + np.diag(1 / W), line], [line.T, np.zeros((2, 2))]])
    sides = np.hstack([across, np.tile([1, 0], (len(x_new), 1)) if deriv else np.vander(x_new, 2)])
    own = (x_new if deriv else x_new**3 / 3) / lam
    return np.sqrt(own - np.sum(sides * np.linalg.solve(system, sides.T).T, axis=1))


@pytest.mark.parametrize("deriv", [0, 1])
def test_the_smoothing_splines_se_is_the_posterior_sd_of_its_process(deriv):
    fit = js.fit(X, Y, js.SmoothingSpline(lam=1e-3), weights=W)
    assert_allclose(fit.se(GRID, deriv), np.sqrt(fit.sigma2) * process_sd(GRID, deriv, 1e-3), rtol=1e-8)


def test_a_band_is_the_t_interval_around_the_twiced_fit():
    fit = js.fit(X, Y, js.PSpline(lam=1e-3), weights=W)
    centre = fit.matrix(GRID) @ (Y + fit.residuals)
    t = stats.t.ppf(0.9, len(X) - fit.df)
    lower, upper = fit.band(GRID, level=0.8, noise="constant")
    assert_allclose([lower, upper], [centre - t * fit.se(GRID), centre + t * fit.se(GRID)], atol=1e-5)
    lower, upper = fit.band(GRID, level=0.8, kind="prediction", noise="constant", weights=GRID)
    assert_allclose(upper - lower, 2 * t * np.sqrt(fit.se(GRID) ** 2 + fit.sigma2 / GRID), rtol=1e-4)


def test_a_simultaneous_band_does_not_depend_on_the_points():
    fit = js.fit(X, Y, js.PSpline(lam=1e-3))
    few, many = (np.array(fit.band(x, kind="simultaneous", noise="constant")) for x in (GRID[:1], GRID))
    assert_allclose(few, many[:, :1])
    assert np.all(np.diff(many, axis=0) > 1.3 * np.diff(fit.band(GRID, noise="constant"), axis=0))


def test_bands_cover_under_rising_noise():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 200)
    hits = []
    for _ in range(60):
        y = np.sin(2 * np.pi * x) + 0.05 * (1 + 9 * x) * rng.normal(size=200)
        lower, upper = np.array(js.fit(x, y, js.PSpline()).band(x))
        hits.append((lower < np.sin(2 * np.pi * x)) & (np.sin(2 * np.pi * x) < upper))
    assert all(0.9 < third.mean() < 0.99 for third in np.array_split(np.array(hits), 3, axis=1))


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
