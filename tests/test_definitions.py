import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import simpson
from scipy.interpolate import BSpline
from smoothers import sample

import jaxsmooth as js

X, Y, W = sample()
KNOTS, BOUNDS = np.array([0.1, 0.35, 0.4, 0.8]), (0.0, 1.0)


def scipy_basis(degree):
    sequence = np.concatenate([[0] * (degree + 1), KNOTS, [1] * (degree + 1)])
    return BSpline(sequence, np.eye(len(KNOTS) + degree + 1), degree)


@pytest.mark.parametrize(("degree", "deriv"), [(0, 0), (1, 1), (3, 0), (3, 2), (5, 1)])
def test_b_splines_are_scipys(degree, deriv):
    assert_allclose(
        js.basis.bspline(X, KNOTS, BOUNDS, degree, deriv), scipy_basis(degree)(X, deriv), atol=1e-10
    )


@pytest.mark.parametrize("basis", [js.basis.bspline, js.basis.truncated])
def test_bases_run_straight_beyond_their_bounds(basis):
    value, slope = (np.asarray(basis(np.array(BOUNDS), KNOTS, BOUNDS, 3, deriv)) for deriv in (0, 1))
    assert_allclose(basis(np.array([-2.0, 4]), KNOTS, BOUNDS), value + [[-2], [3]] * slope, atol=1e-12)


@given(st.lists(st.integers(-9, 9), min_size=12, max_size=12))
def test_knots_are_quantiles_of_the_distinct_x(x):
    assert_allclose(
        js.basis.quantile_knots(np.array(x), 5), np.quantile(np.unique(x), np.arange(1, 6) / 6), atol=1e-12
    )


@pytest.mark.parametrize("order", [1, 2])
def test_the_derivative_penalty_is_the_integral(order):
    grid = np.linspace(0, 1, 2001)
    values = scipy_basis(3)(grid, order)
    expected = simpson(values[:, :, None] * values[:, None, :], x=grid, axis=0)
    assert_allclose(js.penalty.derivative(KNOTS, BOUNDS, 3, order), expected, rtol=1e-7, atol=1e-7)


def test_the_difference_and_ridge_penalties():
    assert_allclose(Y[:9] @ js.penalty.difference(9, 2) @ Y[:9], np.sum(np.diff(Y[:9], 2) ** 2))
    assert_allclose(Y[:9] @ js.penalty.ridge(5, 3) @ Y[:9], np.sum(Y[4:9] ** 2))


def test_the_dense_matrix_solves_the_normal_equations_and_tends_to_the_line():
    basis, penalty = np.asarray(js.basis.bspline(X, KNOTS, BOUNDS)), js.penalty.derivative(KNOTS, BOUNDS)
    matrices = jax.vmap(js.dense.penalized, (None, None, 0, None))(basis, penalty, np.array([1e-3, 1e14]), W)
    assert_allclose(
        matrices[0], basis @ np.linalg.solve(basis.T * W @ basis + 1e-3 * penalty, basis.T * W), atol=1e-11
    )
    assert_allclose(matrices[1] @ Y, np.polyval(np.polyfit(X, Y, 1, w=W**0.5), X), atol=1e-11)
