"""What a fit under a family shows: its scales, bands, tables and figures, through each verb."""

import pickle

import jax
import laplace
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose
from scipy import stats
from test_families import NAMES, OFFSET, OPTIONS, SPLINE, W, X, Y

import jaxsmooth as js
from jaxsmooth.sklearn import SmoothingRegressor

AT = np.linspace(0.1, 0.9, 5)


def fit_of(name):
    return js.fit(X, Y[name], SPLINE, family=name, **OPTIONS)


def test_the_scale_of_y_follows_from_that_of_the_link():
    fit, key, shift = fit_of("binomial"), jax.random.key(0), np.arange(5.0)
    eta = fit.predict(AT, scale="link")
    mean = 1 / (1 + np.exp(-eta - shift))
    assert_allclose(fit.predict(AT, offset=shift), mean)
    assert_allclose(fit.se(AT, offset=shift), mean * (1 - mean) * fit.se(AT, scale="link"))
    assert_allclose(fit.band(AT), jax.nn.sigmoid(np.array(fit.band(AT, scale="link"))))
    for deriv in (1, 2):
        change = (fit.predict(AT + 1e-5, deriv - 1) - fit.predict(AT - 1e-5, deriv - 1)) / 2e-5
        assert_allclose(fit.predict(AT, deriv), change, rtol=1e-5)

    def slope(coef):
        def mean(x):
            return jax.nn.sigmoid(js.basis.bspline(x, fit.smoother.knots, fit.smoother.bounds) @ coef)

        return (mean(AT + 1e-5) - mean(AT - 1e-5)) / 2e-5

    jacobian = jax.jit(jax.jacobian(slope))(fit.coef)
    assert_allclose(fit.se(AT, 1), np.sqrt(np.diag(jacobian @ fit.cov @ jacobian.T)), rtol=1e-5)
    lower, upper = np.quantile(fit.draws(key, AT, 1, count=2000), [0.025, 0.975], axis=0)
    assert_allclose(np.subtract(*fit.band(AT, 1)), lower - upper, rtol=0.12)
    assert_allclose(pickle.loads(pickle.dumps(fit)).to_frame(AT, offset=shift).estimate, mean)
    for name in ("matrix", "gcv", "to_scipy"):
        with pytest.raises(AttributeError, match="not linear in y"):
            getattr(fit, name)


@pytest.mark.parametrize("name", NAMES)
def test_prediction_bands_and_quantile_residuals_follow_the_family(name):
    fit, rng, weights = fit_of(name), np.random.default_rng(0), np.full(5, 30.0 if name == "binomial" else 1)
    lower, upper = fit.band(AT, level=0.8, kind="prediction", weights=weights, offset=1.0)
    eta = rng.normal(fit.predict(AT, scale="link", offset=1.0), fit.se(AT, scale="link"), (20_000, 5))
    theta, shape = getattr(fit.family, "theta", 1), 1 / float(fit.sigma2)
    new = {
        "negative_binomial": rng.negative_binomial(theta, theta / (theta + np.exp(eta))),
        "gamma": rng.gamma(shape, np.exp(eta) / shape),
    }.get(name, laplace.draw(rng, name, eta, weights))
    step = 0 if name == "gamma" else 1.001 / weights[0]
    assert_allclose([lower, upper], np.quantile(new, [0.1, 0.9], 0, method="inverted_cdf"), 0.05, step)
    assert 0.78 < np.mean((lower[None] <= new + 1e-9) & (new - 1e-9 <= upper[None])) < 0.92

    ax = fit.plot_residuals(kind="x")
    assert ax.get_ylabel() == "quantile residual"
    mean, whole = np.asarray(fit.fitted), np.rint(W * Y[name])
    shapes = W / float(getattr(fit.family, "scale", 1))
    distribution, y = {
        "poisson": (stats.poisson(W * mean), whole),
        "binomial": (stats.binom(W, mean), whole),
        "negative_binomial": (stats.nbinom(theta, theta / (theta + mean)), Y[name]),
        "gamma": (stats.gamma(shapes, scale=mean / shapes), Y[name]),
    }[name]
    chances = stats.norm.cdf(ax.lines[0].get_ydata())
    assert np.all((distribution.cdf(y - 1e-9) - 1e-9 <= chances) & (chances <= distribution.cdf(y) + 1e-9))
    plt.close("all")


def test_a_plot_shows_the_data_at_offset_zero():
    ax = fit_of("poisson").plot()
    assert_allclose(ax.lines[1].get_ydata(), Y["poisson"] / np.exp(OFFSET))
    assert ax.get_ylabel() == "y, at offset 0"
    events = np.isin(np.argsort(np.argsort(X)), [40, 41, 70])
    sparse = js.fit(X, events, SPLINE, family="poisson", weights=np.ones(150), offset=np.zeros(150))
    assert sparse.band([1.0])[1] > 100 > sparse.plot().get_ylim()[1]
    fit = js.fit(X, Y["poisson"], family="poisson", **OPTIONS)
    values, scores = fit.plot_criterion().lines[0].get_data()
    assert abs(np.log(values[np.argmin(scores)] / fit.smoother.lam)) < 1
    plt.close("all")


def test_compare_takes_families_whose_likelihoods_compare():
    y = Y["negative_binomial"]
    fits = [js.fit(X, y, SPLINE, family=name, offset=OFFSET) for name in ("poisson", "negative_binomial")]
    table = js.compare(fits)
    assert table.columns.tolist() == ["df", "deviance", "dispersion", "aic"]
    assert table.aic.idxmin().startswith("NegativeBinomial")
    with pytest.raises(ValueError, match="a probability and others a density"):
        js.compare([fits[0], js.fit(X, y, SPLINE)])
    with pytest.raises(ValueError, match="A weight means something else"):
        js.compare([js.fit(X, y, SPLINE, family=fit.family, **OPTIONS) for fit in fits])


def test_a_formula_with_many_subjects_and_a_level_of_zeros():
    rng, n = np.random.default_rng(1), 700
    data = pd.DataFrame({"x": rng.uniform(size=n), "id": np.arange(n) % 70, "t": rng.uniform(1, 3, n)})
    data["arm"] = rng.choice(["a", "b", "none"], n, p=[0.48, 0.48, 0.04])
    eta = np.sin(5 * data.x) + 0.5 * (data.arm == "b") + rng.normal(0, 0.6, 70)[data.id]
    data["y"] = rng.poisson(data.t * np.exp(eta)) * (data.arm != "none")
    with pytest.warns(UserWarning, match="fitted perfectly"):
        fit = js.gam("y ~ s(x, knots=4) + arm + re(id) + offset(np.log(t))", data, family="poisson")
    rest, (spline, _, random) = data[data.arm != "none"], fit.smoother.terms
    matrices = (
        js.basis.bspline(rest.x.to_numpy(), spline.knots, spline.bounds),
        js.penalty.derivative(spline.knots, spline.bounds),
    )
    basis, diagonal = laplace.separated(*matrices, 2)
    basis = np.column_stack([basis, rest.arm == "b", np.eye(70)[rest.id]])

    def dense(factors):
        penalty = np.hstack([factors[0] * spline.lam * diagonal, 0, np.full(70, factors[1] * random.lam)])
        return laplace.dense_fit(
            js.Poisson(), basis, penalty, rest.y.to_numpy(), np.ones(len(rest)), np.log(rest.t.to_numpy())
        )

    expected = dense((1, 1))
    for step in 1e-3 * np.eye(2):
        assert abs(dense(np.exp(step)).score - dense(np.exp(-step)).score) < 2e-6
    assert_allclose(fit.predict(rest), np.exp(expected.eta), rtol=1e-5)
    assert_allclose(fit.se(rest, scale="link") ** 2, expected.variances, rtol=1e-4)

    summary, a = fit.summary(), {"x": AT, "arm": "a", "t": 1.0}
    flat = js.Poisson().deviance(
        data.y.to_numpy(), np.log(data.t * data.y.sum() / data.t.sum()).to_numpy(), 1
    )
    assert_allclose(summary.r2, 1 - fit.deviance / flat.sum(), rtol=1e-6)
    assert summary.variances.index.tolist() == ["re(id)"]
    assert "Poisson, log link, dispersion" in repr(summary)
    ratio, gap = (
        fit.difference(a | {"arm": "b"}, a, exclude="re(id)", scale=own) for own in ("link", "response")
    )
    assert_allclose(ratio.se, summary.coefficients.se.iloc[1], rtol=1e-4)
    assert_allclose(gap.estimate, fit.predict(a, exclude="re(id)") * np.expm1(ratio.estimate), rtol=1e-5)


def test_groups_xarray_and_the_regressor_give_the_same_fits():
    curves = np.stack([Y["negative_binomial"], Y["negative_binomial"][::-1]])
    alone = [js.fit(X, y, family="poisson", offset=OFFSET, criterion="reml") for y in curves]
    options, expected = {"family": "poisson", "criterion": "reml"}, np.stack([fit.fitted for fit in alone])
    fits = js.fit_groups(
        np.tile(X, 2), curves.ravel(), np.repeat(["a", "b"], 150), offset=np.tile(OFFSET, 2), **options
    )
    assert_allclose(fits.fitted, expected.ravel(), rtol=1e-5)
    assert_allclose(fits["b"].fitted, expected[1], rtol=1e-5)

    array = xarray.DataArray(curves.T, {"x": X}, ("x", "site"))
    offset = xarray.DataArray(OFFSET, {"x": X})
    assert_allclose(js.xarray.smooth(array, "x", offset=offset, **options).T, expected, rtol=1e-5)
    found = js.xarray.summarize(array, "x", offset=offset, **options)
    assert_allclose(found.dispersion, [fit.dispersion for fit in alone], rtol=1e-5)

    regressor = SmoothingRegressor(**options).fit(X[:, None], curves[0], offset=OFFSET)
    assert_allclose(regressor.predict(X[:, None], offset=OFFSET), expected[0], rtol=1e-6)
