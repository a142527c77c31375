import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from smoothers import sample, textbook_loess

import jaxsmooth as js

X, Y, W = sample(60)


def test_it_is_rs_loess():
    """R 4.2: loess(accel ~ times, mcycle, span = 0.3, surface = "direct")."""
    fit = js.fit(*js.datasets.mcycle(), js.Loess(span=0.3))
    assert_allclose(fit.predict([10, 20, 30]), [-1.5262649, -110.2316193, 31.3745989], atol=1e-6)
    assert_allclose(fit.df, 12.518104, atol=1e-6)


def test_the_dense_definition_and_a_slope_are_the_textbooks():
    weights, at, smoother = W * (np.arange(60) % 7 > 0), np.array([-0.2, 0.31, 1.0]), js.Loess(span=0.35)
    expected = textbook_loess(X, smoother, weights, at, 1)
    assert_allclose(js.dense.loess(X, 0.35, 2, weights, at, 1), expected, atol=1e-8)
    assert_allclose(js.fit(X, Y, smoother, weights=weights).predict(at, 1), expected @ Y, atol=1e-8)


def test_the_search_finds_the_best_count_of_rows():
    scores = js.aicc(js.prepare(X, Y, js.Loess()), np.arange(1, 61) / 60)
    assert_allclose(js.fit(X, Y, js.Loess()).aicc, np.min(scores))
    x, y, _ = sample(400)
    scores = js.aicc(js.prepare(x, y, js.Loess(degree=1)), np.arange(1, 401) / 400)
    assert_allclose(js.fit(x, y, js.Loess(degree=1)).aicc, np.min(scores), atol=2e-4)


def test_a_span_that_is_too_small_or_no_share_names_the_remedy():
    for x, span in ((X, 3 / 60), (np.round(4 * X), 0.4)):
        with pytest.raises(ValueError, match="Raise `span`, or lower `degree`"):
            js.fit(x, Y, js.Loess(span=span))
    assert js.fit(np.arange(60), Y, js.Loess(span=4 / 60)).converged
    with pytest.raises(ValueError, match="share of the rows"):
        js.fit(X, Y, js.Loess(span=1.5))
    fit = jax.jit(lambda span: js.fit(X, Y, js.Loess(span=span)))(0.04)
    assert fit.status == js.Status.SPAN_TOO_SMALL
    assert np.isnan(fit.fitted).all()


def test_with_robust_errors_it_ignores_outliers():
    wild, smoother = np.arange(60) % 15 == 0, js.Loess(span=0.3, degree=1)
    fit = js.fit(X, Y + 50 * wild, smoother, errors=js.Robust())
    assert (fit.set_aside == wild).all()
    assert_allclose(fit.fitted, js.fit(X, Y, smoother, weights=~wild).fitted, atol=0.03)
