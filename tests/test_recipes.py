"""The manual's recipes, read from the manual, against the other tools' figures on the motorcycle data.

They come from R 4.2.2, mgcv 1.8-41, KernSmooth, np 0.60-20, locfit 1.5-9.12 and statsmodels 0.15.
"""

import re
from pathlib import Path

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js

DOCS = Path(__file__).parents[1] / "docs"
X, Y = js.datasets.mcycle()
POINTS = [10, 20, 40]


def recipe(call, **names):
    """The value of the code that the manual sets beside another tool's call."""
    table = (DOCS / "moving.md").read_text(encoding="utf-8")
    (code,) = re.findall(rf"^\|[^|]*`{re.escape(call)}`[^|]*\| `(.*)` \|$", table, re.M)
    wide = X.min() - 0.001 * np.ptp(X), X.max() + 0.001 * np.ptp(X)
    return eval(code, {"js": js, "np": np, "x": X, "y": Y, "wide": wide} | names)


MGCV = {  # sp / S.scale, df, gcv.ubre and the predictions
    's(x, bs="ps", k=20)': (5.668815791 / 16, 11.164443, 561.4865714, [2.0468877, -112.4578113, 4.2751032]),
    's(x, bs="bs", k=20)': (
        3.133505022 / 0.1742118195,
        11.522272,
        565.0276662,
        [1.2118712, -112.1418409, 4.6063558],
    ),
    's(x, bs="cc", k=12)': (
        1.199529571 / 0.1229457121,
        9.717606,
        558.4587861,
        [4.5024634, -113.6560084, 1.7754328],
    ),
    's(x, bs="cr", k=m)': (
        109235.0855 / 5864.975484,
        12.252837,
        565.4837437,
        [0.5596521, -110.6623758, 3.990989],
    ),
}


@pytest.mark.parametrize("term", MGCV)
def test_mgcv(term):
    lam, df, gcv, predictions = MGCV[term]
    given = js.fit(X, Y, recipe(term).with_value(lam))
    assert_allclose(
        [given.df, given.gcv / len(X), *given.predict(POINTS)], [df, gcv, *predictions], atol=1e-5
    )
    assert_allclose(js.fit(X, Y, recipe(term), criterion="gcv").smoother.lam, lam, rtol=1e-3)


def test_smooth_spline():
    fit = recipe("smooth.spline(x, y, all.knots=TRUE)")
    assert_allclose(fit.smoother.lam, 0.0001106629673 * np.ptp(X) ** 3, rtol=2e-3)
    assert_allclose([fit.df, fit.gcv / len(X)], [12.255298, 565.48613], rtol=3e-4)


@pytest.mark.parametrize(
    ("call", "bandwidth", "score"),
    [('npreg(regtype="ll")', 1.4757617, 561.3394536), ('KernelReg(reg_type="ll")', 1.4758019, 561.3394535)],
)
def test_cross_validated_bandwidths(call, bandwidth, score):
    fit = recipe(call)
    assert_allclose(fit.smoother.bandwidth, bandwidth, rtol=1e-4)
    assert_allclose(fit.cv / len(X), score, rtol=1e-8)


def test_given_bandwidths():
    def local(bandwidth, kernel):
        return js.fit(X, Y, js.LocalPolynomial(bandwidth=bandwidth, kernel=kernel))

    binned = recipe("locpoly(x, y, bandwidth=h)", h=2).predict(POINTS)  # it cuts the kernel off at 4h
    assert_allclose(binned, [-3.861957, -100.246333, 4.755335], atol=0.03)
    assert_allclose(
        local(2 * 5**0.5, "epanechnikov").predict(POINTS), [-2.711881, -102.977144, 5.282097], atol=1e-6
    )
    rows = X[[19, 59, 99]]  # locfit, with alpha=c(0, 5)
    assert_allclose(local(5 / 2.5, "gaussian").predict(rows), [-13.510507, -100.920641, 21.951598], atol=1e-6)
    assert_allclose(local(5, "tricube").predict(rows), [-13.842902, -105.060619, 22.706861], atol=1e-6)


def test_dpill():
    steps = np.arange(1, 201)
    x = steps * 0.6180339887498949 % 1
    assert_allclose(
        recipe("dpill(x, y)", x=x, y=np.sin(6 * x) + 0.3 * np.sin(0.7 * steps**2)), 0.038245, rtol=0.02
    )


@pytest.mark.parametrize("smoother", [js.SmoothingSpline(), js.PSpline(period=30)], ids=repr)
def test_a_saved_spline_is_the_same_curve(smoother, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.findall(r"```python\n(.*?)```", (DOCS / "data.md").read_text(encoding="utf-8"), re.S)[-1]
    fit, beyond = js.fit(X, np.sin(X * np.pi / 15) + np.sin(np.arange(len(X)) ** 2), smoother), [-50, 200]
    names = {"np": np, "fit": fit, "time": X, "table": fit.to_frame(POINTS)}
    exec(code, names)
    assert_allclose(names["curve"](beyond), fit.predict(beyond), atol=1e-9)


def test_an_optimiser_that_takes_no_scalars():
    fit = js.fit(X, Y, js.PSpline(), search=js.Descent(optax.sm3(0.3), start=1000.0))
    assert_allclose(fit.smoother.lam, js.fit(X, Y, js.PSpline()).smoother.lam, rtol=0.01)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lookahead(optax.adam(0.1), 5, 0.5),
        optax.contrib.sam(optax.adam(0.1), optax.sgd(0.01)),
        optax.contrib.sophia(0.1),
    ],
    ids=["lookahead", "sam", "sophia"],
)
def test_optimisers_with_a_loop_of_their_own_are_refused(optimizer):
    with pytest.raises(TypeError, match="loop of their own"):
        js.fit(X, Y, js.PSpline(), search=js.Descent(optimizer))
