import jax
import numpy as np
import pandas as pd
import pytest
import quadratic
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.optimize import brentq
from smoothers import sample

import jaxsmooth as js

X, Y, W = sample(120)
Y = Y + 4 * X  # it rises, but for a dip
RISING, WIDE = js.PSpline(knots=8, shape="increasing"), np.linspace(-2, 3, 200)


@pytest.mark.parametrize("shape", ["increasing", "concave", ("decreasing", "convex")], ids=str)
@given(seed=st.integers(0, 2**32), power=st.integers(-8, 4), noise=st.sampled_from([0.3, 1e-3]))
def test_it_is_the_answer_to_the_quadratic_programme(shape, seed, power, noise):
    rng = np.random.default_rng(seed)
    x = [X, X**4, np.round(8 * X) / 8, X + 3 * (X > 0.5)][seed % 4]
    y = np.sin(rng.uniform(-9, 9) * x / x.max()) + noise * rng.normal(size=len(x))
    fit = js.fit(x, y, js.PSpline(knots=12, shape=shape, lam=10.0**power), weights=W)
    fitted, matrix = quadratic.solve(*quadratic.matrices(x, fit.smoother), y, W)
    assert_allclose(fit.fitted, fitted, atol=1e-9)
    assert_allclose(fit.rss, W @ (y - fitted) ** 2, rtol=1e-7)
    assert_allclose(fit.df, np.trace(matrix), atol=1e-4)
    assert_allclose(fit.leverage, np.diag(matrix), atol=1e-4)


def test_the_shape_holds_beyond_the_data_and_in_every_draw():
    fit, key = js.fit(X, Y, RISING), jax.random.key(0)
    draws = np.asarray(fit.draws(key, WIDE, count=50))
    sampled = js.sample(key, X, Y, RISING, chains=1, draws=50).predict(WIDE)[0]
    assert np.diff(np.vstack([fit.predict(WIDE), draws, sampled])).min() > -1e-12
    assert_allclose(draws.std(0)[85:115], fit.se(WIDE)[85:115], rtol=0.7)
    assert fit.band(WIDE, deriv=1)[0].min() == 0
    assert_allclose(fit.matrix() @ Y, fit.fitted, atol=1e-10)


def test_reml_ignores_the_shape_and_another_criterion_sees_it():
    assert_allclose(
        js.fit(X, Y, RISING).smoother.lam, js.fit(X, Y, js.PSpline(knots=8)).smoother.lam, rtol=1e-9
    )
    fit = js.fit(X, Y, RISING, criterion="gcv")

    def gcv(lam):
        fitted, matrix = quadratic.solve(
            *quadratic.matrices(X, fit.smoother.with_value(lam)), Y, np.ones(120)
        )
        return np.sum((Y - fitted) ** 2) / (1 - np.trace(matrix) / 120) ** 2

    assert_allclose(fit.gcv, gcv(fit.smoother.lam))
    assert fit.gcv <= min(map(gcv, np.logspace(-7, 1, 40))) * (1 + 1e-6)


def test_data_against_the_shape_give_a_constant_and_the_summary_says_so():
    fit = js.fit(X, -Y, RISING)
    assert_allclose(fit.predict(WIDE), -Y.mean(), atol=1e-10)
    rise = 100 * (np.var(Y) * 120 / js.fit(X, -Y, js.PSpline(knots=8)).rss - 1)
    assert f"{rise:,.1f}%" in repr(fit)
    assert "run against" in repr(fit)
    assert "correlated" not in repr(fit)
    assert "against" not in repr(js.fit(X, Y + 4 * X, RISING))


def test_a_map_a_stream_and_gradients():
    def curve(y):
        return js.fit(X, y, RISING).predict(np.array([0.3, 0.55]))

    curves, move = np.stack([Y, -Y, Y**2]), np.random.default_rng(0).normal(size=120) * 1e-6
    assert_allclose(jax.jit(jax.vmap(curve))(curves), [curve(y) for y in curves], atol=1e-7)
    slopes = jax.jit(jax.jacrev(curve))(Y)
    assert_allclose(slopes @ move, (curve(Y + move) - curve(Y - move)) / 2, rtol=1e-4)
    fixed = js.fit(X, Y, RISING).smoother
    assert_allclose(js.fit_stream([(X, Y)], fixed).predict(np.array([0.3, 0.55])), curve(Y), atol=1e-9)


def test_terms_by_level_beside_many_subjects():
    rng = np.random.default_rng(0)
    g, subject = np.arange(240) % 2, np.arange(240) // 3
    x = rng.uniform(size=240)
    y = np.sin(5 * x) * (1 - 2 * g) + rng.normal(size=80)[subject] + 0.2 * rng.normal(size=240)
    data = {"x": x, "y": y, "g": np.array(["a", "b"])[g], "subject": subject}
    fit = js.gam('y ~ s(x, knots=4, by=g, shape="decreasing") + g + re(subject)', data)
    by, effects = fit.smoother.terms[0], fit.smoother.terms[2]
    bases, roots, lowers = zip(
        *(quadratic.matrices(x, by.term.with_value(lam)) for lam in by.lam), strict=True
    )
    basis = np.hstack([*(own * (g == j)[:, None] for j, own in enumerate(bases)), np.eye(80)[subject]])
    root, lower = block_diag(*roots, np.eye(80) * effects.lam**0.5), np.hstack([*lowers, [-np.inf] * 80])
    fitted, matrix = quadratic.solve(basis, root, lower, y, np.ones(240))
    assert_allclose(fit.fitted, fitted, atol=1e-8)
    summary = fit.summary()
    assert_allclose([fit.df, summary.smooths.df.sum() + 2], np.trace(matrix), rtol=1e-7)
    assert "run against" in repr(summary)
    draws = fit.terms[0].draws(jax.random.key(0), {"x": WIDE, "g": "b"}, count=20)
    assert np.diff(draws).max() < 1e-12


def test_a_family_maximises_its_likelihood_under_the_shape():
    counts = np.random.default_rng(0).poisson(np.exp(Y - 1)) * 1.0
    fit, eta = js.fit(X, counts, RISING, family="poisson"), np.zeros(120)
    assert_allclose(fit.smoother.lam, js.fit(X, counts, js.PSpline(knots=8), family="poisson").smoother.lam)
    for _ in range(40):
        working = eta + np.minimum(counts / np.exp(eta) - 1, 3 if eta.max() < 1 else np.inf)
        eta, matrix = quadratic.solve(*quadratic.matrices(X, fit.smoother), working, np.exp(eta))
    assert_allclose(fit.fitted, np.exp(eta), rtol=1e-7)
    assert_allclose(fit.df, np.trace(matrix), rtol=1e-6)
    assert np.diff(fit.draws(jax.random.key(0), WIDE, count=20, scale="link")).min() > -1e-10
    dose = fit.inverse(9.0)
    assert_allclose(
        [fit.predict(dose.estimate), fit.band(dose.lower)[1], fit.band(dose.upper)[0]], 9, rtol=1e-4
    )


def test_inverse_reads_the_curve_and_its_band_backwards():
    y = -(X / (0.3 + X) + 0.03 * np.random.default_rng(0).normal(size=120))
    fit = js.fit(X, y, js.PSpline(knots=8, shape=("decreasing", "convex")))
    estimate, lower, upper = map(np.asarray, fit.inverse([-0.4, -0.75, -2, np.nan], weights=3))
    assert_allclose(fit.predict(estimate[:2]), [-0.4, -0.75], atol=1e-12)
    ends = [
        brentq(lambda x, j=j: fit.band(x, kind="prediction", weights=3)[j] + 0.4, 0.05, 0.9) for j in (0, 1)
    ]
    assert_allclose([lower[0], upper[0]], ends, atol=1e-5)
    assert upper[1] == upper[2] == np.inf
    assert np.isnan(estimate[2:]).all()
    assert np.isnan(lower[3])
    assert_allclose(lower[2], X.max())
    assert_allclose(jax.grad(lambda y: fit.inverse(y).estimate)(-0.4), 1 / fit.predict(estimate[0], deriv=1))

    dated = js.fit(
        pd.Timestamp("2020-01-01") + pd.to_timedelta(1000 * X, "D"),
        y,
        js.PSpline(knots=8, shape=fit.smoother.shape),
    )
    days = (dated.inverse(-0.4).estimate - np.datetime64("2020-01-01")) / np.timedelta64(1, "D")
    assert_allclose(days, 1000 * estimate[0], rtol=1e-5)
    with pytest.raises(ValueError, match="no inverse"):
        js.fit(X, np.sin(6 * X) + y, js.PSpline(knots=8)).inverse(0.0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: js.PSpline(shape=["increasing", "decreasing"]), "contradicts itself. Keep one"),
        (lambda: js.PSpline(shape="rising"), "Use one of 'increasing'"),
        (lambda: js.PSpline(shape="increasing", period=1), "Leave out `period` or `shape`"),
        (lambda: js.PSpline(shape="convex", degree=0), "Raise `degree`"),
        (lambda: js.Tensor([RISING, RISING]), "surface takes no `shape`"),
    ],
)
def test_a_shape_that_cannot_be_names_the_remedy(build, message):
    with pytest.raises(ValueError, match=message):
        build()
