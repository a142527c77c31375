import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import jaxsmooth as js

X, Y = js.datasets.mcycle()
ADAM = optax.adam(0.1)


@pytest.mark.parametrize("criterion", ["cv", "gcv", "aicc", "reml"])
def test_the_three_searches_agree_on_the_motorcycle_data(criterion):
    def tuned(search):
        return js.fit(X, Y, js.PSpline(), criterion=criterion, search=search)

    best, lams = float(tuned(None).smoother.lam), np.geomspace(1e-2, 1e5, 4000)
    descent = tuned(js.Descent(ADAM, start=1000 * best))
    assert descent.converged
    assert_allclose(descent.smoother.lam, best, rtol=0.01)
    assert_allclose(descent.path.values[0], 1000 * best)
    assert_allclose(tuned(js.Grid(lams)).smoother.lam, best, rtol=lams[1] / lams[0] - 1)


@pytest.mark.parametrize("score", [js.gcv, js.reml])
def test_the_default_search_finds_where_the_gradient_vanishes(score):
    problem = js.prepare(X, Y, js.PSpline())
    root = brentq(jax.jit(jax.grad(lambda t: score(problem, jnp.exp(t)))), 0, 6, xtol=1e-10)
    assert abs(np.log(js.fit(X, Y, js.PSpline(), criterion=score).smoother.lam) - root) < 1e-6


def test_descent_takes_an_optimiser_with_a_line_search():
    fit = js.fit(X, Y, js.PSpline(), search=js.Descent(optax.lbfgs(), steps=20))
    assert_allclose(fit.df, js.fit(X, Y, js.PSpline()).df, rtol=1e-5)


def test_a_descent_that_stops_short_says_so():
    with pytest.warns(UserWarning, match="steps"):
        fit = js.fit(X, Y, js.PSpline(), search=js.Descent(ADAM, steps=3, start=1e4))
    assert not fit.converged


@pytest.mark.parametrize(
    "options",
    [
        {"search": js.Descent(optax.adam(optax.exponential_decay(0.1, 1, 0.9)), start=1000.0)},
        {"search": js.Descent(ADAM, start=1000.0), "criterion": lambda p, lam: 1e-25 * js.gcv(p, lam)},
    ],
    ids=["decaying steps", "tiny units"],
)
def test_a_stalled_descent_has_not_converged(options):
    with pytest.warns(UserWarning, match="die away"):
        fit = js.fit(X, Y, js.PSpline(), **options)
    assert fit.smoother.lam > 100
    assert not fit.converged


def test_a_criterion_may_be_any_function_with_parameters_of_its_own():
    @jax.jit
    @jax.value_and_grad
    def tuned_df(target):
        return js.fit(X, Y, js.PSpline(), criterion=lambda p, lam: (js.df(p, lam) - target) ** 2).df

    assert_allclose(tuned_df(9.0), [9, 1], rtol=1e-5)


def test_df_finds_lam_for_each_target_up_to_the_limits():
    targets = np.array([2, 2.0001, 7, 33.5, 34])
    assert_allclose(js.fit(X, Y, js.PSpline(), df=targets).df, targets, rtol=1e-9)


def test_scores_map_over_lam_and_follow_their_formulas():
    problem, lams = js.prepare(X, Y, js.PSpline()), np.array([0.1, 10, 1e3])
    rss, df = (np.asarray(jax.vmap(total, (None, 0))(problem, lams)) for total in (js.rss, js.df))
    assert_allclose(js.gcv_taylor(problem, lams), rss * (1 + 2 * df / 133))
    assert_allclose(js.aicc(problem, lams), np.log(rss / 133) + 1 + 2 * (df + 1) / (131 - df))


def test_a_straight_line_ends_at_the_bound_and_the_summary_says_so():
    fit = js.fit(X, 2 * X + (-1) ** np.arange(len(X)), js.PSpline())
    assert fit.at_bound
    assert fit.df < 2.002
    assert {"PSpline", "133", "REML", "yes"} <= set(repr(fit).split())
