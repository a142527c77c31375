import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from smoothers import sample, spline_matrices

import jaxsmooth as js
from jaxsmooth.families import pinball

LEVELS, SPLINE = np.array([0.9, 0.1, 0.5]), js.PSpline(knots=8)
X = sample(500)[0]
AT, WIDE = np.linspace(0.01, 0.99, 50), np.linspace(-5, 6, 200)


def law(x):
    return stats.gamma(2, np.sin(6 * x), 0.1 + 0.4 * x)


Y = law(X).rvs(random_state=0)


@pytest.fixture(scope="module")
def chart():
    return js.fit(X, Y, SPLINE, family=js.Quantile(LEVELS))


def test_new_points_fall_under_each_curve_at_its_level_and_bands_cover():
    fit = js.fit(X, law(X).rvs((40, 500), random_state=1), SPLINE, family=js.Quantile(LEVELS))
    assert_allclose(law(AT).cdf(fit.predict(AT)).mean((1, 2)), LEVELS, atol=0.02)
    (lower, upper), truth = map(np.asarray, fit.band(AT)), law(AT).ppf(LEVELS[:, None])[:, None]
    covered = ((lower < truth) & (truth < upper)).mean((1, 2))
    assert ((covered > 0.9) & (covered < 0.99)).all()
    frame = fit.to_frame([0.5])
    assert_allclose(fit[:, 7].predict(WIDE), fit.predict(WIDE)[:, 7])
    assert_allclose(frame.query("level == 0.1 and curve == 7").estimate, fit[1][7].predict(0.5))


def test_a_curve_that_grows_with_its_noise_is_followed_to_the_end():
    growth = stats.lognorm(0.5, 0, np.exp(6 * X))
    fit = js.fit(X, growth.rvs((40, 500), random_state=1), SPLINE, family=js.Quantile(LEVELS))
    truth = stats.lognorm(0.5, 0, np.exp(6 * 0.99)).ppf(LEVELS)
    assert_allclose(fit.predict(0.99).mean(1), truth, rtol=0.1)


def test_the_minimum_of_the_loss_is_scipys():
    loss = pinball.Pinball(np.array(0.2), np.full(500, 0.3), 0.02 + 0.05 * X, np.array(0.03))
    fit = js.fit(X, Y, SPLINE.with_value(1e-3), weights=loss.information)
    padded = jax.tree.map(lambda own: np.pad(own, (0, 524), "edge") if np.ndim(own) else own, loss)
    padded = padded._replace(rates=np.pad(loss.rates, (0, 524)))
    found, settled = jax.jit(pinball.minimize)(fit.problem, 1e-3, padded, fit.problem.y, np.zeros(1024))
    basis, penalty = map(np.asarray, spline_matrices(X, fit.smoother))

    def objective(coef):
        u = (Y - basis @ coef) / loss.widths
        return loss.rates @ (np.logaddexp(0, -u) + 0.2 * u) + 1e-3 / 2 * coef @ penalty @ coef

    assert settled
    assert_allclose(
        found[:500], basis @ minimize(objective, np.zeros(12), jac="3-point", tol=1e-9).x, atol=1e-6
    )


def test_curves_are_sorted_wherever_they_are_read(chart):
    apart = np.array([chart[i].to_scipy()(WIDE) for i in range(3)])
    assert (apart[0] < apart[1]).any()
    assert_allclose(chart.predict(WIDE), np.sort(apart, axis=0)[[2, 0, 1]], atol=1e-9)
    assert_allclose(chart[1].predict(WIDE), apart.min(axis=0), atol=1e-9)
    assert_allclose(chart.fitted, chart.predict(X), atol=1e-12)
    assert_allclose(
        chart.predict(WIDE, 1), (chart.predict(WIDE + 1e-6) - chart.predict(WIDE)) * 1e6, atol=1e-3
    )
    for values in (*chart.band(WIDE), chart.draws(jax.random.key(0), WIDE, count=8)):
        assert np.diff(np.asarray(values)[[1, 2, 0]], axis=0).min() >= 0
    assert len(chart[0].plot_residuals()) == 3
    assert_allclose((chart.band(AT)[1] - chart.predict(AT)) / chart.se(AT), 1.96, atol=0.01)
    assert_allclose(chart.residuals, Y[None] - np.asarray(chart.fitted))
    assert_allclose(chart.share_below, np.mean(np.asarray(chart.residuals) < 0, axis=1))


def test_units_order_gaps_and_a_given_lam_change_nothing(chart):
    order, family = np.argsort(X), js.Quantile(LEVELS)
    x, y = np.append(1.7e9 + 1e6 * X[order], 1.8e9), np.append(1e6 + 0.1 * Y[order], np.nan)
    moved = js.fit(x, y, SPLINE, family=family, weights=np.full(501, 7.0))
    assert_allclose((moved.predict(1.7e9 + 1e6 * AT) - 1e6) * 10, chart.predict(AT), atol=1e-5)
    assert_allclose(js.fit(X, Y, chart.smoother, family=chart.family).fitted, chart.fitted, atol=1e-6)


def test_the_default_spline_follows_no_outlier_and_no_run_of_zeros():
    rng = np.random.default_rng(0)
    wild = js.fit(X, np.where(rng.uniform(size=500) < 0.05, -1e20, Y), family=js.Quantile(0.55))
    assert np.abs(wild.predict(AT) - law(AT).ppf(0.5 / 0.95)).max() < 0.25
    rain = js.fit(X, rng.exponential(3, 500) * (rng.uniform(size=500) < 0.8 * X), family=js.Quantile(0.5))
    assert np.abs(rain.predict(AT[:20])).max() < 0.05
    assert 0.5 < rain.predict(0.95) < 2.5


def test_the_gradient_is_that_of_finite_differences():
    def height(y):
        return js.fit(X[:100], y, js.PSpline(knots=3), family=js.Quantile(0.75)).predict(0.4)

    move = np.random.default_rng(0).normal(size=100) * 1e-6
    assert_allclose(
        jax.grad(height)(Y[:100]) @ move, (height(Y[:100] + move) - height(Y[:100] - move)) / 2, rtol=1e-3
    )


def test_a_formula_draws_a_rising_chart_for_each_group():
    sex = np.where(np.arange(500) % 2, "$m$", "f")
    y = 4 * X + (sex == "f") + Y
    formula, data = 'y ~ s(x, knots=6, shape="increasing") + sex', {"x": X, "y": y, "sex": sex}
    fit = js.gam(formula, data, family=js.Quantile([0.25, 0.75]))
    assert np.diff(fit.predict({"x": WIDE, "sex": "f"})).min() > -1e-10
    assert_allclose(fit.share_below, [0.25, 0.75], atol=0.03)
    assert_allclose(fit[0].summary().coefficients.estimate.iloc[1], 1, atol=0.15)
    assert_allclose(fit.predict({"x": AT}, exclude="sex"), fit.predict({"x": AT, "sex": "$m$"}))
    axes = fit.plot()
    assert [ax.get_title() for ax in axes] == [r"sex = \$m\$", "sex = f"]
    assert [text.get_text() for text in axes[-1].get_legend().get_texts()] == ["75%", "25%"]


def test_bad_input_names_the_remedy(chart):
    for options, message in [
        ({"family": js.Quantile([0.5, 90])}, r"level\[1\] is 90.0. Give a share"),
        ({"family": js.Quantile(0)}, "between 0 and 1"),
        ({"family": js.Quantile(0.5), "offset": X}, "Subtract it"),
        ({"family": js.Quantile(0.5), "smoother": js.Loess()}, "penalised smoother"),
    ]:
        with pytest.raises(ValueError, match=message):
            js.fit(X, Y, **options)
    with pytest.raises(ValueError, match="one level at a time"):
        js.fit_groups(X, Y, X > 0.5, family=js.Quantile(LEVELS))
    with pytest.raises(ValueError, match="no prediction band"):
        chart.band(AT, kind="prediction")
    with pytest.raises(ValueError, match="of its level"):
        js.compare([chart[0], chart[1]])
