import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from smoothers import cosines, sample

import jaxsmooth as js

X, Y, _ = sample(20)
KEY = jax.random.key(0)
BASIS, STIFFNESS = np.asarray(cosines(X)), np.arange(14.0) ** 4
PENALIZED = js.Penalized(np.diag(STIFFNESS))


def df_at(lam):
    return np.trace(np.linalg.solve(BASIS.T @ BASIS + lam * np.diag(STIFFNESS), BASIS.T @ BASIS))


def test_the_posterior_of_lam_matches_numerical_integration():
    t = np.linspace(-20, 12, 1500)

    def log_marginal(lam):
        """Of the contrasts that the flat prior on the constant leaves, with σ² integrated out."""
        contrasts = np.linalg.svd(BASIS[:, :1])[0][:, 1:]
        spread = contrasts.T @ BASIS[:, 1:] / np.sqrt(lam * STIFFNESS[1:])
        covariance, y = np.eye(19) + spread @ spread.T, contrasts.T @ Y
        return -np.linalg.slogdet(covariance)[1] / 2 - (19 / 2 + 1e-3) * np.log(
            y @ np.linalg.solve(covariance, y)
        )

    density = np.exp([log_marginal(lam) for lam in np.exp(t)]) * -np.gradient(
        [df_at(lam) for lam in np.exp(t)]
    )
    cdf = cumulative_trapezoid(density, initial=0)
    draws = np.log(js.sample(KEY, BASIS, Y, PENALIZED, draws=5000).lam).ravel()
    assert stats.kstest(draws, lambda value: np.interp(value, t, cdf / cdf[-1])).statistic < 0.012


def test_simulation_based_calibration():
    """The truth, drawn from the prior, must have a uniform rank among the posterior's draws."""
    rng, prior = np.random.default_rng(0), js.Prior(sigma2_shape=4.0, sigma2_scale=3.0)
    t = np.linspace(18, -25, 2000)
    dfs = [df_at(lam) for lam in np.exp(t)]
    ranks = []
    for key in jax.random.split(KEY, 300):
        lam, sigma = np.exp(np.interp(rng.uniform(1.001, 13.999), dfs, t)), np.sqrt(3 / rng.gamma(4))
        curve = BASIS[:, 1:] @ (sigma * rng.normal(size=13) / np.sqrt(lam * STIFFNESS[1:]))
        posterior = js.sample(
            key, BASIS, curve + sigma * rng.normal(size=20), PENALIZED, draws=100, prior=prior
        )
        draws = posterior.lam, posterior.sigma, np.asarray(posterior.predict(BASIS[:1]))
        ranks.append(
            [
                np.mean(np.asarray(part) < truth)
                for part, truth in zip(draws, (lam, sigma, curve[0]), strict=True)
            ]
        )
    assert all(stats.kstest(column, "uniform").pvalue > 0.005 for column in np.transpose(ranks))


def test_at_a_given_lam_the_curves_have_the_bayesian_mean_and_sd():
    posterior, points = js.sample(KEY, X, Y, js.SmoothingSpline(lam=1e-4)), np.array([-0.1, 0.33, 0.5, 1.2])
    fit = posterior.fit
    scale = np.sqrt(np.mean(posterior.sigma**2) / fit.sigma2)
    nearby = points + np.array([[0], [1e-6], [-1e-6]])
    heights, ahead, behind = np.moveaxis(np.asarray(posterior.predict(nearby)), 2, 0)
    slopes = np.asarray(posterior.predict(points, deriv=1))
    for deriv, curves in enumerate([heights, slopes]):
        sd = scale * fit.se(points, deriv)
        assert np.all(np.abs(curves.mean(axis=(0, 1)) - fit.predict(points, deriv)) < 0.06 * sd)
        assert_allclose(curves.std(axis=(0, 1)), sd, rtol=0.05)
    assert_allclose((ahead - behind) / 2e-6, slopes, atol=1e-4)
    lower, upper = np.array(posterior.band(points, kind="simultaneous"))
    inside = (lower <= heights) & (heights <= upper)
    assert_allclose(inside.all(axis=-1).mean(), 0.95, atol=0.002)


def test_a_prior_on_df_moves_the_posterior():
    posterior = js.sample(KEY, BASIS, Y, PENALIZED, prior=js.Prior(df=lambda df: -50 * (df - 10) ** 2))
    assert_allclose([posterior.df.mean(), posterior.df.std()], [10, 0.1], atol=0.03)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_finds_the_chains_mixed():
    import arviz

    data = js.sample(KEY, BASIS, Y, PENALIZED, draws=5000).to_arviz(BASIS[:2])
    assert arviz.rhat(data)["lam"] < 1.01
    assert arviz.ess(data)["lam"] > 15_000
    assert data.posterior["curve"].shape == (4, 5000, 2)


def test_a_smoother_without_one_penalty_is_refused():
    with pytest.raises(ValueError, match="one penalty"):
        js.sample(KEY, X, Y, js.LocalPolynomial())
