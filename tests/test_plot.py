"""Figures show the fit's own numbers, under the data's own names."""

import io
import pickle

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js

X, Y = js.datasets.mcycle()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_the_curve_and_band_are_the_fits():
    fit, given = js.fit(X, Y), plt.subplots()[1]
    given.set_xlabel("mine")
    assert fit.plot(given, level=0.8) is given
    (grid, curve), points = given.lines[0].get_data(), given.lines[1].get_xydata()
    assert_allclose(curve, fit.predict(grid))
    assert sorted(map(tuple, points)) == sorted(zip(X, Y, strict=True))
    heights = given.collections[0].get_paths()[0].vertices[:, 1]
    assert set(heights) == set(np.ravel(fit.band(grid, level=0.8)))
    assert given.get_xlabel() == "mine"
    slope = fit.plot(deriv=1, kind=None)
    assert_allclose(slope.lines[0].get_ydata(), fit.predict(grid, deriv=1))
    assert (slope.get_ylabel(), len(slope.collections)) == ("slope of y", 0)


def test_dates_get_a_date_axis_and_names_stay_text():
    when = pd.Series(pd.Timestamp("2024-03-01", tz="Asia/Tokyo") + pd.to_timedelta(X, "h"), name="when")
    ax = js.fit(when, pd.DataFrame({r"$\oops$": np.where(X > 3, Y, np.nan), "_b": -Y})).plot(kind=None)
    ax.figure.savefig(io.BytesIO())  # Matplotlib would raise on the first name as mathematics
    assert [text.get_text().strip() for text in ax.get_legend().get_texts()] == [r"\$\oops\$", "_b"]
    assert ax.get_xlabel() == "when"
    assert_allclose(ax.dataLim.intervalx, mdates.date2num([when.min(), when.max()]), rtol=0, atol=1e-9)
    ticks = dict(zip([label.get_text() for label in ax.get_xticklabels()], ax.get_xticks(), strict=True))
    assert ticks["Mar-02"] == mdates.date2num(pd.Timestamp("2024-03-02", tz="Asia/Tokyo"))


def test_a_periodic_curve_is_folded_and_outliers_are_marked():
    x = np.arange(200) / 9.7
    y = np.sin(2 * np.pi * x) + np.random.default_rng(0).uniform(-0.1, 0.1, 200) + 5 * (np.arange(200) == 50)
    fit = js.fit(x[::-1], y[::-1], js.PSpline(lam=1e-3, knots=8, period=1.0), errors=js.Robust())
    curve, points, marks = fit.plot(kind=None).lines
    assert_allclose(curve.get_ydata(), np.sin(2 * np.pi * curve.get_xdata()), atol=0.1)
    assert points.get_xdata().max() <= 1
    assert_allclose(marks.get_xydata(), [[x[50] % 1, y[50]]])


def test_the_criterion_marks_the_choice_and_the_descent():
    fit = js.fit(X, Y, js.PSpline(), criterion="gcv", search=js.Descent(start=1e4))
    ax = fit.plot_criterion()
    curve, descent, choice = ax.lines
    assert_allclose(curve.get_ydata(), js.gcv(fit.problem, curve.get_xdata()))
    assert descent.get_xdata()[0] == pytest.approx(1e4)
    assert (choice.get_xdata()[0], ax.get_ylabel()) == (fit.smoother.lam, "GCV")

    fit = js.fit(X, Y)
    df, scores = fit.plot_criterion(against="df").lines[0].get_data()
    assert df[np.argmin(scores)] == pytest.approx(float(fit.df), rel=0.1)


def test_a_users_criterion_is_drawn_from_its_path_even_after_pickling():
    def gcv(problem, lam):  # not the built-in one of that name
        return (js.df(problem, lam) - 9) ** 2

    lams = np.geomspace(1, 1e3, 5)
    ax = pickle.loads(
        pickle.dumps(js.fit(X, Y, js.PSpline(), criterion=gcv, search=js.Grid(lams)))
    ).plot_criterion()
    assert_allclose(ax.lines[0].get_ydata(), gcv(js.prepare(X, Y, js.PSpline()), lams))
    assert ax.get_ylabel() == "gcv"


def test_residuals_and_rows_follow_from_the_dense_matrix():
    weights = 1.0 + np.arange(len(X)) % 3
    fit = js.fit(X[::-1], Y[::-1], weights=weights[::-1])
    matrix = np.asarray(js.dense.smoothing_spline(X, fit.smoother.lam, weights))
    errors = (Y - matrix @ Y) * np.sqrt(weights / (1 - np.diag(matrix)) / fit.sigma2)
    against_x, _, quantiles, _ = fit.plot_residuals()
    assert_allclose(against_x.lines[0].get_ydata(), errors[::-1], atol=1e-6)
    assert_allclose(quantiles.lines[0].get_ydata(), np.sort(errors), atol=1e-6)
    assert np.trace(fit.plot_matrix().images[0].get_array()) == pytest.approx(np.trace(matrix))
    x, row = fit.plot_rows(at=X[40]).lines[0].get_data()
    assert row @ x**2 == pytest.approx(matrix[40] @ X**2)
