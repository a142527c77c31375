"""xarray and scikit-learn give what `fit` gives."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxsmooth as js
from jaxsmooth.sklearn import SmoothingRegressor

X, Y = js.datasets.mcycle()
DATES = np.datetime64("2020-01-01") + np.round(5 * X).astype("m8[D]")


@pytest.fixture
def field():
    values = Y[None, :, None] + np.random.default_rng(0).normal(size=(2, len(X), 2)) * [[[1, 60]]]
    values[0, 5, 0] = values[1] = np.nan
    coordinates = {"site": ["sea", "land"], "time": ("time", DATES, {"axis": "T"}), "depth": [0, 10]}
    return xr.DataArray(values, coordinates, ("site", "time", "depth"), name="heat", attrs={"units": "K"})


def test_each_series_gets_its_own_lam(field):
    smooth = js.xarray.smooth(field[:1], "time")
    summary = js.xarray.summarize(field[:1], "time")
    for depth in (0, 1):
        alone = js.fit(DATES, field[0, :, depth])
        assert_allclose(smooth[0, :, depth], alone.fitted, atol=1e-4)
        assert_allclose(summary.lam[0, depth], alone.smoother.lam, rtol=1e-5)
    xr.testing.assert_identical(smooth, field[:1].copy(data=smooth.data))


def test_dask_stays_lazy_and_an_empty_block_is_nan(field):
    weights = xr.DataArray(np.arange(len(X)) % 3, dims="time")
    lazy = js.xarray.smooth(field.chunk(site=1, time=50), "time", weights=weights)
    assert lazy.chunks is not None
    found = lazy.compute()
    assert_allclose(found[0, :, 1], js.fit(DATES, field[0, :, 1], weights=weights).fitted, atol=1e-4)
    assert found[1].isnull().all()


def test_dask_can_work_in_other_processes(field):
    found = js.xarray.smooth(field[:1].chunk(), "time").compute(scheduler="processes", num_workers=1)
    assert_allclose(found, js.xarray.smooth(field[:1], "time"))


def test_cftime_dates_count_days_in_their_own_calendar():
    time = xr.date_range("1850-01-01", periods=len(Y), freq="MS", calendar="360_day", use_cftime=True)
    slopes = js.xarray.smooth(xr.DataArray(Y, {"time": time}), "time", deriv=1)
    days = 30 * np.arange(len(Y))
    assert_allclose(slopes, js.fit(days, Y).predict(days, deriv=1), atol=1e-6)


def test_data_arrays_are_never_paired_by_position():
    x, y = (xr.DataArray(values, {"id": np.arange(len(X))}) for values in (X, Y))
    assert_allclose(js.fit(x, y).fitted, js.fit(X, Y).fitted)
    with pytest.raises(ValueError, match="indexes of `x` and `y` disagree"):
        js.fit(x, y[::-1])
    with pytest.raises(ValueError, match="disagree"):
        js.fit(x.to_series(), y[::-1])
    curves = y.expand_dims(site=["a", "b"])
    with pytest.raises(ValueError, match="`y` and `weights` disagree"):
        js.fit(x, curves, weights=abs(curves)[::-1])
    with pytest.raises(ValueError, match="transpose"):
        js.fit(x, y.expand_dims(site=len(X)).T)


def test_a_hopeless_block_is_nan_but_a_bad_argument_raises(field):
    series = field[0, :, 0]
    with pytest.warns(UserWarning, match="gave NaN"):
        assert js.xarray.smooth(series.where(np.arange(len(X)) == 0), "time").isnull().all()
    with pytest.raises(ValueError, match="Unknown `criterion`"):
        js.xarray.smooth(series, "time", criterion="best")
    with pytest.raises(ValueError, match="`dim` is 'day'"):
        js.xarray.smooth(series, "day")


@pytest.mark.filterwarnings("ignore::UserWarning")  # many checks fit a few rows without noise
def test_check_estimator():
    results = check_estimator(SmoothingRegressor(), on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []
    assert sum(result["status"] == "passed" for result in results) > 50


def test_a_pipeline_takes_weights_and_a_search():
    weights = 1.0 + np.arange(len(X)) % 3
    pipeline = make_pipeline(StandardScaler(), SmoothingRegressor())
    pipeline.fit(X[:, None], Y, smoothingregressor__sample_weight=weights)
    assert_allclose(pipeline.predict(X[:, None]), js.fit(X, Y, weights=weights).fitted, atol=1e-4)
    grid = {"smoothingregressor__smoother__lam": [1e-9, 0.01, 1e4]}
    search = GridSearchCV(pipeline, grid, cv=KFold(3, shuffle=True, random_state=0)).fit(X[:, None], Y)
    assert search.best_estimator_[-1].fit_.smoother.lam == 0.01


def test_the_regressor_takes_dates_and_leaves_out_redundant_features():
    frame = pd.DataFrame({"constant": 1.0, "day": DATES})
    model = SmoothingRegressor().fit(frame, Y)
    assert_array_equal(model.columns_, [1])
    assert "against day" in repr(model.fit_)
    assert_allclose(model.predict(frame.astype({"day": "M8[ns]"})), js.fit(DATES, Y).fitted, atol=1e-9)
    with pytest.raises(TypeError, match="x held dates"):
        model.predict(frame.assign(day=X))


def test_a_category_is_not_a_number():
    frame = pd.DataFrame({"x": X, "site": pd.Categorical(np.arange(len(X)) % 3)})
    for call in (
        lambda: js.fit(frame, Y, js.Additive([js.PSpline(), js.Linear()])),
        lambda: js.fit(X, frame["site"]),
        lambda: js.fit(pa.array(np.arange(len(X))).dictionary_encode(), Y),
        lambda: SmoothingRegressor(js.Additive([js.PSpline(), js.Linear()])).fit(frame, Y),
    ):
        with pytest.raises(TypeError, match="is categorical"):
            call()
