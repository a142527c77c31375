import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from smoothers import cosines, sample

import jaxsmooth as js

X, Y, W = sample()
BASIS = np.asarray(cosines(X))


def spoiled(values, bad):
    return np.where(np.arange(len(values)) == 7, bad, values)


MISTAKES = {
    r"y\[7\] is inf": lambda: js.fit(X, spoiled(Y, np.inf)),
    r"x\[7\] is -inf": lambda: js.fit(spoiled(X, -np.inf), Y),
    r"weights\[7\] is -1": lambda: js.fit(X, Y, weights=spoiled(W, -1)),
    "lam is -1": lambda: js.fit(X, Y, js.PSpline(lam=-1)),
    "lam is nan": lambda: js.gcv(js.prepare(X, Y), np.nan),
    r"values\[1\] is -2": lambda: js.fit(X, Y, search=js.Grid([1, -2])),
    "has 48 rows": lambda: js.fit(X, Y[1:]),
    "transpose": lambda: js.fit(X, np.column_stack([Y, Y])),
    "batch axes disagree": lambda: js.fit(X, [Y, Y], js.PSpline(lam=[1, 2, 3])),
    "empty": lambda: js.fit([], []),
    "distinct": lambda: js.fit(0 * X, Y, js.PSpline()),
    "are 2 and 34": lambda: js.fit(X, Y, js.PSpline(), df=40),
    "'gcv'": lambda: js.fit(X, Y, criterion="bic"),
    "cannot select": lambda: js.fit(X, Y, criterion="gcv_taylor"),
    "`criterion` would be ignored": lambda: js.fit(X, Y, js.PSpline(lam=1), criterion="gcv"),
    "`df` would be ignored": lambda: js.fit(X, Y, js.PSpline(lam=1), df=4),
    "`search` would be ignored": lambda: js.fit(X, Y, df=4, search=js.Descent()),
    "no `order`": lambda: js.PSpline(basis="truncated", order=2),
    "needs basis": lambda: js.PSpline(penalty="ridge"),
    "as a count": lambda: js.PSpline(penalty="difference", knots=[0.5]),
    "ascending": lambda: js.fit(X, Y, js.PSpline(knots=[0.6, 0.3])),
    "limit is 2,048": lambda: js.fit(X, Y, js.PSpline(knots=10**6)),
    "`knots` is 1,000,000,000": lambda: js.PSpline(knots=10**9),
    "has 100,004 functions": lambda: js.fit_stream([], js.PSpline(knots=np.arange(1e5), bounds=(0, 1e5))),
    "`degree` is 1,000, and": lambda: js.LocalPolynomial(degree=1000),
    "`order` is 1,000, and": lambda: js.PSpline(penalty="difference", order=1000),
    "`penalties` is 1,000, and": lambda: js.AdaptiveSpline(penalties=1000),
    "`steps` is 1,000,000,000": lambda: js.Descent(steps=10**9),
    "`count` is 1,000,000,000": lambda: js.fit(X, Y).draws(jax.random.key(0), X, count=10**9),
    "100,000 draws × 100,000 points": lambda: js.fit(X, Y).draws(
        jax.random.key(0), np.ones(10**5), count=10**5
    ),
    "chains × draws": lambda: js.sample(jax.random.key(0), X, Y, draws=10**9),
    "2,000 curves × 1,000,000 values": lambda: js.fit(X, [Y] * 2000, search=js.Grid(np.ones(10**6))),
    "limit is 10,000": lambda: js.basis.bspline(X, 10**9, (0, 1)),
    "`size` is 1,000,000": lambda: js.penalty.difference(10**6),
    "`max_degree` is 1,000": lambda: js.dense.polynomial(X, 2, max_degree=1000),
    "`shared` would be ignored": lambda: js.fit(X, Y, shared=True),
    "14 columns": lambda: js.fit(BASIS, Y, js.Penalized(np.eye(3))),
    "semi-definite": lambda: js.fit(BASIS, Y, js.Penalized(-np.eye(14))),
    "collinear": lambda: js.fit(BASIS[:, [0, *range(13)]], Y, js.Penalized(np.diag(np.arange(14) // 2))),
    "up to order 2": lambda: js.fit(X, Y).predict(X, deriv=3),
    r"x_new\[0\] is inf": lambda: js.fit(X, Y).predict([np.inf]),
    "GB": lambda: js.fit(X, Y).matrix(np.zeros(3 * 10**6)),
    "text": lambda: js.fit(X.astype(str), Y),
    "whole number": lambda: js.PSpline(knots=2.5),
    "instance": lambda: js.fit(X, Y, js.PSpline),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


def test_a_call_without_float64_names_the_fix():
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        js.fit(X, Y)


def test_a_bad_lam_under_jit_gives_nan():
    fit = jax.jit(js.fit)(X, Y, js.SmoothingSpline(lam=-1.0))
    assert fit.status == js.Status.BAD_VALUE
    assert np.isnan(fit.fitted).all()


def test_no_points_give_no_predictions_under_jit_too():
    fit = js.fit(X, Y)
    assert fit.predict([]).shape == jax.eval_shape(fit.predict, np.zeros(0)).shape == (0,)


def test_a_hopeless_curve_spoils_only_itself():
    with pytest.warns(UserWarning, match=r"1 of 3 curves gave NaN, first \[1\]"):
        fit = js.fit(X, [Y, np.nan * Y, Y])
    assert np.isnan(fit.df).tolist() == [False, True, False]


def test_the_fit_and_the_callers_arrays_are_independent():
    x, y, weights = X.copy(), spoiled(Y, np.nan), W.copy()
    expected = js.fit(x, y, weights=weights).residuals
    fit = js.fit(x, y, weights=weights)
    assert_array_equal([x, y, weights], [X, spoiled(Y, np.nan), W])
    x[:], y[:], weights[:] = 0, 0, 0
    assert_array_equal(fit.residuals, expected)
