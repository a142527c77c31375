import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from smoothers import cosines, dense_pspline, sample

import jaxsmooth as js

X, Y, W = sample()
X_NEW = np.linspace(-0.2, 1.2, 15)
VARIANTS = [
    js.PSpline(lam=0.1, knots=9, degree=1, penalty="difference", order=3),
    js.PSpline(lam=1e-3, knots=[0.2, 0.5, 0.5, 0.7], degree=2, basis="truncated"),
    js.PSpline(lam=1e-7, knots=6, bounds=(0.2, 0.7), degree=5, order=3),
    js.PSpline(lam=2, knots=5, degree=0),
]


@pytest.mark.parametrize("smoother", VARIANTS, ids=repr)
def test_variants_match_their_definitions(smoother):
    fit = js.fit(X, Y, smoother, weights=W)
    placed = fit.smoother
    assert_allclose(fit.fitted, dense_pspline(X, placed, W) @ Y, atol=1e-8)
    basis = js.basis.truncated if smoother.basis == "truncated" else js.basis.bspline
    for deriv in {0, placed.degree}:
        expected = basis(X_NEW, placed.knots, placed.bounds, placed.degree, deriv) @ fit.coef
        assert_allclose(fit.predict(X_NEW, deriv), expected, atol=1e-8 * np.max(np.abs(expected)))


def exact_fit(x, y, knots, lam):
    """The cubic spline with the penalty ∫f″², from the truncated power basis in 150 digits."""
    with mpmath.workdps(150):
        x, top = [mpmath.mpf(value) for value in x], mpmath.mpf(max(x))
        starts = [min(x), *map(mpmath.mpf, knots)]
        basis = mpmath.matrix(
            [[1, v, (v - starts[0]) ** 2, *(max(v - k, 0) ** 3 for k in starts)] for v in x]
        )
        penalty = mpmath.zeros(basis.cols)
        penalty[2, 2] = 4 * (top - starts[0])
        for i, one in enumerate(starts, 3):
            penalty[2, i] = penalty[i, 2] = 6 * (top - one) ** 2
            for j, other in enumerate(starts, 3):
                width = top - max(one, other)
                penalty[i, j] = 12 * width**3 + 18 * abs(one - other) * width**2
        coef = mpmath.lu_solve(basis.T * basis + lam * penalty, basis.T * mpmath.matrix(y))
        return np.array((basis * coef).tolist(), float).ravel()


@pytest.mark.parametrize("df", [2.5, 5.5])
@pytest.mark.parametrize("kind", ["skewed", "far point", "near ties", "two clusters"])
def test_awkward_spacing_matches_high_precision(kind, df):
    rng = np.random.default_rng(0)
    x = {
        "skewed": -np.exp(5 * rng.normal(size=len(X))),
        "far point": np.append(X[1:], 1e7),
        "near ties": np.round(6 * X) + 1e-12 * rng.normal(size=len(X)),
        "two clusters": X + 1e6 * (X > 0.5),
    }[kind]
    fit = js.fit(x, Y, js.PSpline(), df=df)
    expected = exact_fit(x, Y, np.asarray(fit.smoother.knots), float(fit.smoother.lam))
    assert_allclose(fit.fitted, expected, atol=1e-8)


def test_large_data_take_the_chunked_sums_and_agree():
    x, y, weights = sample(9000)
    fit = js.fit(x, y + 1e6, js.PSpline(), weights=weights)
    knots, bounds, lam = fit.smoother.knots, fit.smoother.bounds, fit.smoother.lam
    basis = np.asarray(js.basis.bspline(x, knots, bounds))
    inverse = np.linalg.inv(basis.T * weights @ basis + lam * js.penalty.derivative(knots, bounds))
    assert_allclose(fit.fitted - 1e6, basis @ (inverse @ (basis.T @ (weights * y))), atol=1e-8)
    assert_allclose(fit.leverage, weights * np.sum(basis @ inverse * basis, axis=1), atol=1e-10)


def test_precise_data_keep_their_rss():
    y = X**3 + 1e-9 * Y
    fit = js.fit(X, y, js.PSpline(lam=0))
    assert_allclose(fit.rss, np.sum(np.asarray(fit.residuals) ** 2), rtol=1e-4)


def test_reml_is_its_definition():
    basis, penalty, lam = np.asarray(cosines(X)), np.diag(np.arange(14.0) ** 4), 0.02
    matrix = basis.T * W @ basis + lam * penalty
    coef = np.linalg.solve(matrix, basis.T @ (W * Y))
    squares, free = W @ (Y - basis @ coef) ** 2 + lam * coef @ penalty @ coef, len(X) - 1
    expected = free * (1 + np.log(2 * np.pi * squares / free)) + np.linalg.slogdet(matrix)[1]
    expected -= np.log(lam * np.diag(penalty)[1:]).sum() + np.log(W).sum() + np.log(W.sum() / W.mean())
    fit = js.fit(basis, Y, js.Penalized(penalty, lam=lam), weights=W)
    assert_allclose(fit.reml, expected, rtol=1e-12)
    assert_allclose(fit.coef, coef, atol=1e-12)


def test_gradients_in_the_users_basis_and_penalty_survive_repeated_eigenvalues():
    basis, root = np.linalg.qr(np.asarray(cosines(X)))[0], np.eye(14)[2:]

    def outcome(basis, root):
        fit = js.fit(basis, Y, js.Penalized(root.T @ root, rank=12))
        return fit.reml + fit.fitted[0] + fit.df

    gradients = jax.jit(jax.grad(outcome, (0, 1)))(basis, root)
    moves = [np.random.default_rng(0).normal(size=array.shape) for array in (basis, root)]
    ahead, behind = (outcome(basis + step * moves[0], root + step * moves[1]) for step in (1e-5, -1e-5))
    assert_allclose(sum(map(jnp.vdot, gradients, moves)), (ahead - behind) / 2e-5, rtol=1e-5)


def test_a_fitted_smoother_serves_rows_that_leave_intervals_empty():
    x, y, _ = sample(200)
    whole, early = js.fit(x, y, js.PSpline()).smoother, x < 0.8
    fit = js.fit(x[early], y[early], whole)
    assert_allclose(fit.fitted, dense_pspline(x[early], whole, None) @ y[early], atol=1e-9)
    assert fit.problem.df_limits()[1] == np.linalg.matrix_rank(
        js.basis.bspline(x[early], whole.knots, whole.bounds)
    )


def test_data_that_huddle_inside_one_interval_keep_their_cubic():
    fit = js.fit(4.2 + X / 300, Y, js.PSpline(lam=0, knots=np.arange(1.0, 10), bounds=(0, 10)))
    assert_allclose(fit.fitted, np.polyval(np.polyfit(X, Y, 3), X), atol=1e-3)
