"""Polynomials and regressograms."""

import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from smoothers import sample

import jaxsmooth as js

X, Y, W = sample()


def precise_polynomial(x, y, degree):
    with mpmath.workdps(400):
        basis = mpmath.matrix([[mpmath.mpf(value) ** k for k in range(degree + 1)] for value in x])
        return np.array(
            list(basis * ((basis.T * basis) ** -1 * (basis.T * mpmath.matrix(y.tolist())))), float
        )


@pytest.mark.parametrize(
    "x", [1975.0 + np.arange(48), np.r_[X[1:], 1e4], X + 1e3 * (X > 0.5)], ids=["years", "far x", "gap"]
)
def test_degree_15_is_accurate(x):
    fit = js.fit(x, Y, js.Polynomial(degree=15))
    assert_allclose(fit.fitted, precise_polynomial(x, Y, 15), atol=1e-10)
    assert_allclose(np.sum(fit.leverage), 16)


def test_coefficients_and_derivatives_match_numpy():
    fit = js.fit(X, Y, js.Polynomial(degree=4), weights=W)
    expected = np.polynomial.Polynomial.fit(X, Y, 4, w=np.sqrt(W)).convert()
    assert_allclose(fit.coef, np.pad(expected.coef, (0, 16)), atol=1e-9)
    assert_allclose(fit.predict([-1, 0.3, 1e30], deriv=2), expected.deriv(2)(np.array([-1, 0.3, 1e30])))


def test_a_given_degree_may_exceed_max_degree():
    assert js.fit(X, Y, js.Polynomial(degree=23)).df == 24


def test_exact_data_choose_their_own_degree():
    assert js.fit(X, 1e9 + 1e6 * (X - X**3), js.Polynomial()).smoother.degree == 3


def test_three_bins_give_three_blocks():
    x = np.arange(1, 10) / 9
    fit, blocks = js.fit(x, x, js.Regressogram(bins=3)), np.kron(np.eye(3), np.full((3, 3), 1 / 3))
    assert_allclose(fit.matrix(), blocks, atol=1e-15)
    assert_allclose(js.dense.regressogram(x, 3), blocks, atol=1e-15)
    assert fit.df == 3


def test_rows_beyond_the_bounds_are_left_out():
    smoother, inside = js.Regressogram(bounds=(0.2, 0.9)), (X >= 0.2) & (X <= 0.9)
    fit, clean = js.fit(X, Y, smoother), js.fit(X[inside], Y[inside], smoother)
    assert fit.n == inside.sum()
    assert_allclose(fit.aicc, clean.aicc)
    assert_allclose(fit.fitted, clean.predict(X))
    assert np.array_equal(np.isnan(fit.fitted), ~inside)


@given(seed=st.integers(0, 2**16))
@pytest.mark.parametrize(
    ("smoother", "dense", "values"),
    [
        (js.Polynomial(), js.dense.polynomial, range(21)),
        (js.Regressogram(), js.dense.regressogram, range(1, 40)),
    ],
)
def test_the_search_finds_the_least_cv(smoother, dense, values, seed):
    x, y, _ = sample(seed=seed)
    scores = [js.dense.cv(dense(x, value), y) for value in values]
    assert js.fit(x, y, smoother, criterion="cv").smoother.value == values[np.argmin(scores)]


def test_a_repeated_row_does_not_lead_gcv_to_interpolate():
    x = np.r_[np.arange(30), 4]
    y = np.sin(x / 5) + 0.3 * Y[x]
    assert js.fit(x, y, js.Regressogram(), criterion="gcv").df <= 27


def test_one_far_x_does_not_lump_the_rest_in_one_bin():
    assert js.fit(np.r_[X[1:], 1e4], np.r_[Y[1:], 0], js.Regressogram()).df > 4


@pytest.mark.parametrize(("smoother", "value"), [(js.Polynomial(), 6), (js.Regressogram(), 7)])
def test_df_takes_the_nearest_whole_number(smoother, value):
    assert js.fit(X, Y, smoother, df=7.3).smoother.value == value


def test_too_high_a_degree_is_nan_under_jit():
    fit = jax.jit(js.fit)(np.round(2 * X), Y, js.Polynomial(degree=np.array([2, 3, 2.5]), max_degree=3))
    assert fit.status.tolist() == [js.Status.OK, js.Status.UNDETERMINED, js.Status.BAD_VALUE]
    assert np.isnan(fit.fitted[1:]).all()


@pytest.mark.parametrize(
    ("x", "smoother", "message"),
    [
        (X, js.Polynomial(degree=2.5), "whole number"),
        (X, js.Polynomial(degree=500), "up to 100"),
        (np.round(X), js.Polynomial(degree=2), "lower `degree`"),
        (X, js.Regressogram(bins=0), "1 or more"),
        (X, js.Regressogram(bins=3, bounds=(1, 0)), "the lower first"),
        (X, js.Regressogram(bins=3, bounds=(5, 6)), "too few distinct"),
    ],
)
def test_bad_input_says_what_to_use(x, smoother, message):
    with pytest.raises(ValueError, match=message):
        js.fit(x, Y, smoother)
