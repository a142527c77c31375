"""Fits under a family: their values, searches, derivatives and failures."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import laplace
import numpy as np
import pytest
from jax.scipy.stats import t as student
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxsmooth as js
from jaxsmooth.support.special import beta_chance, gamma_chance, log_rising, stirling

RNG = np.random.default_rng(0)
X, W = RNG.uniform(size=150), RNG.integers(1, 6, 150) * 1.0
OFFSET = RNG.normal(0, 0.3, 150)
ETA = 0.5 + np.sin(6 * X) + OFFSET
NAMES = ("poisson", "binomial", "negative_binomial", "gamma")
Y = {name: laplace.draw(RNG, name, ETA, W) for name in NAMES}
SPLINE = js.PSpline(knots=8)
OPTIONS = {"weights": W, "offset": OFFSET}


def dense(spline, family, y, weights=W, offset=OFFSET):
    matrices = (
        js.basis.bspline(X, spline.knots, spline.bounds),
        js.penalty.derivative(spline.knots, spline.bounds),
    )
    basis, diagonal = laplace.separated(*matrices, 2)
    return laplace.dense_fit(family, basis, float(spline.lam) * diagonal, y, weights, offset)


def slopes(score, count):
    """In the logs of a factor on each value."""
    return [(score(np.exp(step)) - score(np.exp(-step))) / 2e-3 for step in 1e-3 * np.eye(count)]


def scaled(spline, family, factors):
    own = {name: value * factors[1] for name, value in family.parameters.items()}
    return replace(spline, lam=spline.lam * factors[0]), replace(family, **own)


@pytest.mark.parametrize("name", NAMES)
def test_a_tuned_fit_maximises_the_dense_marginal_likelihood(name):
    fit = js.fit(X, Y[name], SPLINE, family=name, **OPTIONS)
    spline, family = fit.smoother, fit.family
    expected = dense(spline, family, Y[name])
    assert_allclose(slopes(lambda f: dense(*scaled(spline, family, f), Y[name]).score, 2), 0, atol=1e-4)
    others = [dense(*scaled(spline, family, (f, 1)), Y[name]).score for f in np.logspace(-4, 6, 10)]
    assert expected.score < min(others)

    assert_allclose(fit.fitted, family.mean(expected.eta), rtol=1e-6)
    assert_allclose(fit.df, expected.leverage.sum(), rtol=1e-6)
    assert_allclose(fit.aic, 2 * (fit.df + len(family.parameters) - expected.log_likelihood), rtol=1e-8)
    _, slope, _, information = laplace.terms(family, Y[name], expected.eta, W)
    pearson = np.sum(slope**2 / information) / (150 - fit.df)
    assert_allclose(fit.dispersion, pearson * getattr(family, "scale", 1), rtol=1e-6)
    se = np.sqrt(expected.variances * (pearson if name == "gamma" else 1))
    assert_allclose(fit.se(X, scale="link"), se, rtol=1e-6)
    best = laplace.terms(family, Y[name], np.clip(family.predictor(Y[name]), -30, 30), W)[0].sum()
    assert_allclose(
        fit.deviance, 2 * (best - expected.log_likelihood) * getattr(family, "scale", 1), rtol=1e-6
    )


def test_grid_df_and_descent_choose_theta_anew_at_each_lam():
    y, options = Y["negative_binomial"], OPTIONS | {"family": "negative_binomial"}
    best = js.fit(X, y, SPLINE, **options)
    grid = js.fit(X, y, SPLINE, search=js.Grid(best.smoother.lam * np.array([1e-2, 1, 1e2])), **options)

    def profile(factor):
        def score(t):
            return dense(*scaled(best.smoother, best.family, (factor, np.exp(t))), y).score

        return optimize.minimize_scalar(score, bounds=(-2, 2)).fun

    expected = np.array([profile(factor) for factor in (1e-2, 1, 1e2)])
    assert_allclose(grid.path.scores, expected - expected[1] + best.reml, atol=1e-6)
    assert_allclose(grid.fitted, best.fitted, rtol=1e-5)

    given = js.fit(X, y, SPLINE, df=4, **options)
    assert_allclose(dense(given.smoother, given.family, y).leverage.sum(), 4, rtol=1e-5)
    descent = js.fit(X, y, SPLINE, search=js.Descent(steps=150), **options)
    assert descent.converged
    assert_allclose(descent.smoother.lam, best.smoother.lam, rtol=0.01)


def test_a_batch_tunes_each_curve_and_hopeless_ones_leave_the_rest_alone():
    rng, options = np.random.default_rng(1), OPTIONS | {"family": "negative_binomial"}
    curves = laplace.draw(rng, "negative_binomial", rng.uniform(size=(70, 1)) * ETA[None], W)
    curves[0], curves[1], curves[2] = 0, np.arange(150) == np.argmin(abs(X - 0.5) + W), Y["negative_binomial"]
    with pytest.warns(
        UserWarning, match="2 of 70 curves need a look, first .0.. Some rows are fitted perfectly"
    ):
        fits = js.fit(X, curves, SPLINE, **options)
    assert np.flatnonzero(fits.status).tolist() == [0, 1]
    assert np.isfinite(fits.fitted).all()
    assert np.max(fits.fitted[0]) < 1e-9
    for i in (2, 30, 69):
        alone = js.fit(X, curves[i], SPLINE, **options)
        assert_allclose(fits.fitted[i], alone.fitted, rtol=1e-5)
        assert_allclose(1 / fits.family.theta[i], 1 / alone.family.theta, atol=1e-5)
    assert fits.p_value[2] < 1e-8 < 0.05 < fits.p_value[1]
    assert fits.p_value[0] == 1
    assert_allclose(fits[np.array([30, 2])].family.theta, np.asarray(fits.family.theta)[[30, 2]])


def test_the_test_against_a_constant_keeps_its_level_and_finds_a_bump():
    rng = np.random.default_rng(2)
    bump = np.where(np.arange(600) < 500, 0, 0.8)[:, None] * np.exp(-(((X[None] - 0.5) / 0.15) ** 2))
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + bump + OFFSET[None])))
    for family in ("negative_binomial", "poisson"):
        p = np.asarray(js.fit(X, y, js.PSpline(knots=4), family=family, offset=OFFSET).p_value)
        assert 0.01 < np.mean(p[:500] < 0.05) < 0.07
        assert np.mean(p[500:] < 0.05) > 0.75


def test_shared_curves_maximise_the_sum_of_their_marginal_likelihoods():
    curves = laplace.draw(np.random.default_rng(3), "negative_binomial", np.outer([1, 0.5, 2], ETA), W)
    offsets = np.outer([1, 0.5, 2], OFFSET)
    fits = js.fit(X, curves, SPLINE, family="negative_binomial", weights=W, offset=offsets, shared=True)
    assert np.ptp(fits.smoother.lam) == np.ptp(fits.family.theta) == 0

    def score(factors):
        values = scaled(fits[0].smoother, fits[0].family, factors)
        return sum(dense(*values, y, offset=offset).score for y, offset in zip(curves, offsets, strict=True))

    assert_allclose(slopes(score, 2), 0, atol=1e-4)


@pytest.mark.parametrize(
    ("smoother", "name"), [(SPLINE, "negative_binomial"), (js.SmoothingSpline(), "gamma")]
)
def test_gradients_of_a_tuned_fit_match_finite_differences(smoother, name):
    def fitted(x, y, weights, offset):
        return js.fit(x, y, smoother, family=name, weights=weights, offset=offset).predict(0.4)

    data, rng = [X, Y[name] + 0.1, W, OFFSET], np.random.default_rng(4)
    gradients = jax.jit(jax.grad(fitted, (0, 1, 2, 3)))(*data)
    for j, gradient in enumerate(gradients):
        step = rng.normal(size=150) * (1e-7 if j == 0 else 1e-4)
        up, down = (fitted(*data[:j], data[j] + sign * step, *data[j + 1 :]) for sign in (1, -1))
        assert_allclose(gradient @ step, (up - down) / 2, rtol=2e-4)


def test_under_vmap_a_bad_response_gives_nan_and_its_status():
    curves = np.stack([Y["poisson"], np.where(np.arange(150) == 9, -1, Y["poisson"])])
    fits = jax.vmap(lambda y: js.fit(X, y, SPLINE, family="poisson", **OPTIONS))(curves)
    assert fits.status.tolist() == [js.Status.OK, js.Status.BAD_RESPONSE]
    assert np.isnan(fits.fitted[1]).all()
    assert_allclose(
        fits.fitted[0], js.fit(X, curves[0], SPLINE, family="poisson", **OPTIONS).fitted, rtol=1e-7
    )


def test_order_gaps_units_and_exposure_change_nothing():
    y, offset, rng = Y["poisson"] * W, OFFSET + np.log(W), np.random.default_rng(5)
    fit = js.fit(X, y, family="poisson", offset=offset)
    assert_allclose(js.fit(X, y / W, family="poisson", **OPTIONS).fitted * W, fit.fitted, rtol=1e-5)
    assert_allclose(js.fit(X, y / W, family="poisson", **OPTIONS).aic, fit.aic, rtol=1e-6)
    order, more = rng.permutation(153), [[0.5, 0.2, np.nan], [np.nan, 90, 90], [0, np.nan, 0]]
    x, y, offset = (
        np.append(*pair)[order] for pair in zip((1.7e9 + 1e6 * X, y, offset + 30), more, strict=True)
    )
    other = np.asarray(js.fit(x, y, family="poisson", offset=offset).fitted)[np.argsort(order)]
    assert_allclose(other[:150], fit.fitted, rtol=1e-5)
    assert np.isnan(other[151:]).all()

    sizes = js.fit(X, Y["gamma"], SPLINE, family="gamma", **OPTIONS).fitted
    other = js.fit(X, 1e-12 * Y["gamma"], SPLINE, family="gamma", weights=1e9 * W, offset=OFFSET)
    assert_allclose(other.fitted, 1e-12 * sizes, rtol=1e-5)


@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
def test_a_vast_range_of_counts_keeps_every_row(name):
    eta = 60 * X - 40
    y = laplace.draw(np.random.default_rng(6), name, eta, np.ones(150))
    fit = js.fit(X, y, SPLINE, family=name, weights=np.ones(150), offset=np.zeros(150))
    assert fit.converged
    assert fit.n == 150
    assert_allclose(np.log(fit.fitted)[eta > 5], eta[eta > 5], atol=0.5)


def test_the_default_spline_does_not_follow_overdispersion():
    rng, mean = np.random.default_rng(7), np.exp(6 + np.sin(6 * X))
    y = rng.negative_binomial(20, 20 / (20 + mean))
    fit = js.fit(X, y, family="poisson", offset=np.zeros(150))
    assert fit.df < 15 < 80 < js.fit(X, y, family="poisson", offset=np.zeros(150), criterion="reml").df
    assert "λ allows for a variance" in repr(fit)
    assert "varies more than the family allows" in repr(fit)
    assert_allclose(
        js.fit(X, y, fit.smoother, family=fit.family, offset=np.zeros(150)).fitted, fit.fitted, rtol=1e-6
    )
    lower, upper = fit.band(X)
    assert np.mean((lower < mean) & (mean < upper)) > 0.85


class Student(js.Family):
    link = "identity"
    width: float = None

    def log_density(self, y, eta, weight):
        return weight * student.logpdf(y, 4, eta, self.width)


def test_a_family_of_your_own_need_not_be_log_concave():
    y = 100 * (np.sin(6 * X) + 0.2 * np.random.default_rng(8).standard_t(2, 150))
    fit = js.fit(X, y, SPLINE, family=Student())
    spline, width = fit.smoother, float(fit.family.width)
    basis, penalty = (
        js.basis.bspline(X, spline.knots, spline.bounds),
        js.penalty.derivative(spline.knots, spline.bounds),
    )

    def score(factors):
        scale, matrix, coef = 4 * (width * factors[1]) ** 2, spline.lam * factors[0] * penalty, fit.coef
        for _ in range(8):
            r = y - basis @ coef
            observed = 5 * (scale - r**2) / (scale + r**2) ** 2
            hessian = basis.T @ (observed[:, None] * basis) + matrix
            coef = coef + np.linalg.solve(hessian, basis.T @ (5 * r / (scale + r**2)) - matrix @ coef)
        assert observed.min() < 0
        loss = coef @ matrix @ coef - 2 * stats.t.logpdf(r, 4, 0, width * factors[1]).sum()
        return loss + np.linalg.slogdet(hessian)[1] - 10 * np.log(factors[0])

    assert_allclose(slopes(score, 2), 0, atol=1e-3)
    with pytest.raises(TypeError, match="Give Student a `cdf`"):
        fit.band([0.5], kind="prediction")


def test_records_of_one_shape_are_told_apart():
    """Or `jit` would now and then run the program of one on the other."""
    assert jax.tree.structure(js.Poisson()) != jax.tree.structure(js.Binomial())
    assert jax.tree.structure(js.LocalAverage()) != jax.tree.structure(js.SmoothingSpline())


def test_the_log_gamma_terms_keep_their_digits():
    a, y = (grid.ravel() for grid in np.meshgrid(np.logspace(-6, 2, 9), [0, 0.5, 1, 7, 300, 1e6]))
    assert_allclose(
        log_rising(a, y), special.gammaln(a + y) - special.gammaln(a) - y * np.log(a), 1e-12, 1e-11
    )
    assert_allclose(log_rising(1e9, jnp.array(30.0)), np.log1p(np.arange(30) / 1e9).sum(), rtol=1e-7)
    expected = special.gammaln(a) - (a - 0.5) * np.log(a) + a - np.log(2 * np.pi) / 2
    assert_allclose(stirling(a), expected, atol=1e-11)


def test_the_distribution_functions_stay_right_at_large_shapes():
    a, b, share = (
        own.ravel() for own in np.meshgrid([3, 100, 1e4, 1e10], [2, 100, 1e7], [1e-4, 0.2, 0.5, 0.99])
    )
    assert_allclose(gamma_chance(a, stats.gamma.ppf(share, a)), share, atol=2e-5)
    a = np.minimum(a, 1e7)
    assert_allclose(beta_chance(a, b, stats.beta.ppf(share, a, b)), share, atol=2e-5)


def test_a_spline_does_not_interpolate_skewed_data():
    for seed in range(4):
        y = np.random.default_rng(seed).gamma(0.15, np.exp(ETA) / 0.15)
        assert js.fit(X, y, family="gamma", weights=np.ones(150), offset=OFFSET).df < 10


def spoilt(name, value):
    return {"family": name, "y": np.where(np.arange(150) == 7, value, Y[name])}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (spoilt("poisson", -1), r"y\[7\] is -1.0. A count must be 0 or more"),
        (spoilt("negative_binomial", -2), r"y\[7\] is -2.0"),
        (spoilt("binomial", 3), r"y\[7\] is 3.0.*Divide the successes by the trials"),
        (spoilt("gamma", 0), r"y\[7\] is 0.0.*above 0"),
        ({"offset": np.where(np.arange(150) == 4, -np.inf, 0)}, r"offset\[4\] is -inf"),
        ({"offset": np.zeros(3)}, "`offset` has shape"),
        ({"family": None, "offset": OFFSET}, "needs a `family`"),
        ({"family": "poison"}, "Unknown `family`"),
        ({"family": js.Poisson}, "an instance"),
        ({"family": js.NegativeBinomial(theta=0)}, "theta is 0.0"),
        ({"sigma": 1.0}, "`sigma` has no meaning"),
        ({"errors": js.AR1()}, "independent errors"),
        ({"criterion": "gcv"}, "Leave `criterion` out"),
        ({"smoother": js.LocalPolynomial()}, "needs a penalised smoother"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        js.fit(X, **{"y": Y["poisson"], "family": "poisson"} | options)
