"""Columns, frames and dates give the fit of plain arrays, and keep their names."""

import copy
import datetime as dt
import pickle
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxsmooth as js
from jaxsmooth.inputs.dates import Times, from_days, to_days
from jaxsmooth.inputs.frames import read_labelled, read_new_x
from jaxsmooth.inputs.settings import in_days

_TIMES, _ACCEL = js.datasets.mcycle()
X, Y = np.round(5 * _TIMES), np.round(_ACCEL)  # whole numbers, which every type holds exactly
GAP = np.arange(len(X)) == 7
DAYS = X + 19000
DATES = DAYS.astype(int).astype("M8[D]")
PARIS = ZoneInfo("Europe/Paris")
FRAME = pd.DataFrame({"day": DATES, "time": X, "accel": Y, "twice": 2 * Y})


def with_none(values):
    return [None if gap else value for gap, value in zip(GAP, values, strict=True)]


COLUMNS = {
    "list": with_none,
    "list with NA": lambda v: [pd.NA if item is None else item for item in with_none(v)],
    "Decimal": lambda v: with_none([Decimal(item) for item in v]),
    "float32": lambda v: np.where(GAP, np.nan, v).astype(np.float32),
    "masked integers": lambda v: np.ma.array(v.astype(np.int16), mask=GAP),
    "(n, 1)": lambda v: np.where(GAP, np.nan, v)[:, None],
    "pandas": lambda v: pd.Series(with_none(v), index=np.arange(len(v))[::-1]),
    "pandas Int64": lambda v: pd.Series(with_none(v), dtype="Int64"),
    "pandas Float32 frame": lambda v: pd.DataFrame({"a": with_none(v)}, dtype="Float32"),
    "pandas Arrow": lambda v: pd.Series(with_none(v), dtype="double[pyarrow]"),
    "Polars": lambda v: pl.Series(with_none(v)).cast(pl.Int32),
    "Polars frame": lambda v: pl.DataFrame({"a": with_none(v)}),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_columns_give_the_plain_fit(kind):
    weights = 1.0 + np.arange(len(X)) % 3
    fit = js.fit(COLUMNS[kind](X), COLUMNS[kind](Y), weights=COLUMNS[kind](weights))
    plain = js.fit(np.where(GAP, np.nan, X), Y, weights=weights)
    assert fit.n == len(X) - 1
    assert_array_equal(fit.fitted, plain.fitted)


_GAPPED = np.where(GAP, np.datetime64("NaT", "D"), DATES)
_MOMENTS = DATES.astype("M8[us]").tolist()
DATED = {
    **{unit: _GAPPED.astype(f"M8[{unit}]") for unit in ("D", "h", "15m", "ns")},
    "masked": np.ma.array(DATES, mask=GAP),
    "date": with_none(DATES.tolist()),
    "datetime": with_none(_MOMENTS),
    "zoned datetime": with_none([t.replace(tzinfo=dt.UTC).astimezone(PARIS) for t in _MOMENTS]),
    "Timestamps": list(pd.Series(_GAPPED)),
    "pandas": pd.Series(_GAPPED),
    "pandas zoned": pd.Series(_GAPPED).dt.tz_localize("UTC").dt.tz_convert(PARIS),
    "pandas zoned index": pd.DatetimeIndex(_GAPPED, tz="UTC").tz_convert("Asia/Tokyo").as_unit("ms"),
    "pandas periods": pd.DatetimeIndex(_GAPPED).to_period("D"),
    "pandas Arrow": pd.Series(_GAPPED).astype("timestamp[ms][pyarrow]"),
    "pandas Arrow dates": pd.Series(with_none(DATES.tolist()), dtype="date32[pyarrow]"),
    "Polars dates": pl.Series(_GAPPED),
    "Polars zoned": pl.Series(with_none(_MOMENTS))
    .dt.replace_time_zone("UTC")
    .dt.convert_time_zone(PARIS.key),
}


@pytest.mark.parametrize("kind", DATED)
def test_dates_are_days_since_1970(kind):
    days = np.where(GAP, np.nan, DAYS)
    fit, plain = js.fit(DATED[kind], Y), js.fit(days, Y)
    assert_array_equal(fit.fitted, plain.fitted)
    assert_array_equal(fit.predict(DATED[kind], deriv=1), plain.predict(days, deriv=1))
    assert fit.predict(np.datetime64("2022-03-01T12", "ns")) == plain.predict(19052.5)


@given(st.integers(-(9 * 10**9), 9 * 10**9))
def test_every_resolution_gives_the_same_day(seconds):
    moment = np.array([seconds], "M8[s]")
    days = [to_days(Times(moment.astype(f"M8[{unit}]")))[0][0] for unit in ("s", "ms", "us", "ns")]
    assert len(set(days)) == 1
    assert abs(Fraction(days[0]) - Fraction(seconds, 86400)) <= np.spacing(abs(days[0]))
    assert abs(from_days(np.array(days), "dates")[0] - moment[0]) <= np.timedelta64(1, "us")


def test_settings_take_dates_and_durations():
    ends = (dt.date(2022, 1, 1), pd.Timestamp("2023-01-01"))
    dated = js.fit(DATES, Y, js.PSpline(lam=1.0, knots=DATES[[30, 90]], bounds=ends))
    plain = js.fit(DAYS, Y, js.PSpline(lam=1.0, knots=DAYS[[30, 90]], bounds=(18993, 19358)))
    assert_array_equal(dated.fitted, plain.fitted)
    assert_array_equal(js.fit(DATES, Y, dated.smoother).fitted, plain.fitted)

    labels = read_labelled(FRAME[["time", "day"]], Y, js.Additive)[0]
    model, _, _ = in_days(labels, js.Additive([js.Linear(), js.PSpline(period=np.timedelta64(1, "Y"))]))
    assert model.terms[1].period == 365.2425
    local, grid, errors = in_days(
        dated.labels,
        js.LocalPolynomial(bandwidth=pd.Timedelta("36h")),
        js.Grid([dt.timedelta(weeks=1)]),
        js.AR1(length=np.timedelta64(6, "h")),
    )
    assert (local.bandwidth, grid.values, errors.length) == (1.5, [7], 0.25)


def test_durations_are_days():
    fit = js.fit(DATES - np.datetime64("2022-01-08"), Y)
    assert fit.predict(dt.timedelta(hours=2400)) == js.fit(X, Y).predict(100.0)


_INSTANTS = np.datetime64("2024-01-01", "ns") + X.astype("m8[us]")
REFUSED = {
    "numbers, but x held dates": lambda: js.fit(DATES, Y).predict(DAYS),
    "dates, but x held numbers": lambda: js.fit(DAYS, Y).se(DATES),
    "durations, but x held dates": lambda: js.fit(DATES, Y).band([dt.timedelta(1)]),
    "`knots` holds dates": lambda: js.fit(X, Y, js.PSpline(knots=DATES[[30, 90]])),
    "`bandwidth` holds dates. Give durations": lambda: js.fit(DATES, Y, js.LocalAverage(bandwidth=DATES[0])),
    "`y` holds dates": lambda: js.fit(X, FRAME.day),
    "mixes": lambda: js.fit([dt.date(2020, 1, 1), 3.0], [1, 2]),
    "millionth": lambda: js.fit(_INSTANTS, Y),
    "Subtract its first": lambda: js.fit(_INSTANTS.astype(int), Y),
    "'2022-01-20'. Convert dates with pandas.to_datetime": lambda: js.fit(pl.Series(DATES.astype(str)), Y),
    "to numbers with pandas.to_numeric": lambda: js.fit(X, FRAME.accel.astype(str)),
    "indexes of `x` and `y` disagree: row 0": lambda: js.fit(FRAME.time, FRAME.accel[::-1]),
    "indexes of `y` and `weights`": lambda: js.fit(X, FRAME[["accel"]], weights=FRAME.time[::-1]),
    "indexes of `x` and `y`": lambda: js.fit(FRAME.time, [FRAME.accel, FRAME.accel[::-1]]),
    "has the columns": lambda: js.fit(X, FRAME[["accel", "twice"]], weights=FRAME[["twice", "accel"]].abs()),
    "indexes of `x_new` and `weights`": lambda: js.fit(X, Y).band(
        FRAME.time, kind="prediction", weights=FRAME.time[::-1]
    ),
    "indexes of `x_new` and `sigma`": lambda: js.fit(X, Y, sigma=20.0).band(
        FRAME.time, kind="prediction", sigma=FRAME.time[::-1]
    ),
    "frame `y` has 2 rows": lambda: js.fit(X, pd.DataFrame([Y, Y])),
    "collect": lambda: js.fit(pl.LazyFrame({"time": X}), Y),
    "no column 'time'": lambda: js.fit(FRAME.time, Y).predict(FRAME[["day", "accel"]]),
    "do not compare": lambda: js.compare([js.fit(X, Y), js.fit(X, Y, weights=~GAP)]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


@pytest.mark.parametrize("library", [pd, pl])
def test_a_frame_as_y_is_a_curve_for_each_column(library):
    fit = js.fit(library.Series(FRAME.time), library.DataFrame({"accel": with_none(Y), "twice": 2 * Y}))
    assert_allclose(fit["twice"].fitted, 2 * js.fit(X, Y).fitted, atol=1e-4)
    assert "of accel, twice against time: 2 curves" in repr(fit)
    assert "of twice against time: n = 133" in repr(fit[-1])


def test_to_frame_holds_the_estimate_and_its_band():
    moments = FRAME.day.dt.tz_localize("UTC").dt.tz_convert(PARIS)[::-1]
    fit, plain = js.fit(moments, FRAME.accel[::-1]), js.fit(DAYS, Y)
    table = fit.to_frame(moments[::10], level=0.8)
    assert list(table) == ["day", "estimate", "se", "lower", "upper"]
    pd.testing.assert_series_equal(table.day, moments[::10].dt.as_unit("us"))
    at = DAYS[::-10]
    assert_allclose(
        table.iloc[:, 1:].T, [plain.predict(at), plain.se(at), *plain.band(at, level=0.8)], atol=1e-4
    )
    assert_allclose(fit.to_frame().estimate, fit.fitted, atol=1e-9)


def test_an_additive_model_matches_columns_by_name():
    frame = FRAME.assign(other=np.arange(len(X)) % 5)
    model = js.Additive([js.PSpline(lam=1.0, knots=4), js.Linear()])
    fit = js.fit(frame[["day", "other"]], frame.accel, model)
    plain = js.fit(np.column_stack([DAYS, frame.other]), Y, model)
    expected = plain.predict(np.column_stack([DAYS, frame.other]))
    for new in (frame, pl.from_pandas(frame[["other", "day"]]), frame[["day", "other"]].to_numpy()):
        assert_array_equal(fit.predict(new), expected)
    assert fit.predict([DATES[0], 0]) == expected[0]
    assert fit.predict(frame.iloc[0, ::-1]) == expected[0]
    assert "a Linear in other" in repr(fit.terms[1])
    assert fit.terms[0].labels.x[0].kind == "dates"
    with pytest.raises(TypeError, match="numbers in column 0"):
        fit.predict(np.ones((2, 2)))
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(frame), expected)


def test_terms_of_one_variable_take_its_values():
    labels = read_labelled(FRAME[["day", "day"]], Y, js.Additive)[0]
    for new in (DATES[:2], FRAME.day[:2], FRAME[:2]):
        assert_array_equal(read_new_x(new, labels, matrix=True), [[DAYS[0]] * 2, [DAYS[1]] * 2])


def test_groups_keep_dates_and_names():
    frame = FRAME.assign(side=np.where(np.arange(len(X)) % 2, "odd", "even"))
    fits = js.fit_groups(frame.day, frame.accel, frame.side, js.SmoothingSpline(lam=1e3))
    odd = js.fit(DAYS[1::2], Y[1::2], js.SmoothingSpline(lam=1e3))
    assert_allclose(fits.predict(DATES)[1], odd.predict(DAYS), atol=1e-9)
    assert fits.summary().loc["odd", "df"] == pytest.approx(float(odd.df))
    table = fits.to_frame(DATES[::50])
    assert list(table.side) == ["even"] * 3 + ["odd"] * 3
    assert_array_equal(table.day[3:], DATES[::50])
    assert_allclose(table.se[3:], odd.se(DAYS[::50]))
    assert fits.plot(kind=None).get_xlabel() == "day"
    with pytest.raises(ValueError, match="indexes of `x` and `groups`"):
        js.fit_groups(frame.day, frame.accel, frame.side[::-1])


def test_a_stream_takes_dates():
    spline = js.PSpline(lam=1.0, bounds=DATES[[0, -1]])
    fit = js.fit_stream([(part.day, part.accel) for part in (FRAME[:50], FRAME[50:])], spline)
    plain = js.fit_stream([(DAYS, Y)], js.PSpline(lam=1.0, bounds=DAYS[[0, -1]]))
    assert_array_equal(fit.predict(DATES), plain.predict(DAYS))
    with pytest.raises(TypeError, match=r"Chunk 1 .* holds numbers"):
        js.fit_stream([(DATES, Y), (DAYS, Y)], spline)
    with pytest.raises(TypeError, match="`bounds` holds dates"):
        js.fit_stream([(DAYS, Y)], spline)


def test_compare_tabulates_the_scores():
    fits = {"chosen": js.fit(X, Y), "stiff": js.fit(X[::-1], Y[::-1], js.SmoothingSpline(lam=1e6))}
    table = js.compare(fits)
    for name, fit in fits.items():
        assert list(table.loc[name]) == [fit.df, fit.cv, fit.gcv, np.sqrt(fit.sigma2), fit.aic]
    assert list(js.compare(fits.values()).index) == [
        "SmoothingSpline, chosen by REML",
        "SmoothingSpline, given",
    ]


def test_names_stay_out_of_compiled_programs(compiles):
    js.fit(FRAME.day, FRAME.accel).predict(FRAME.day)
    assert not compiles(lambda: js.fit(FRAME.time, FRAME.twice).predict(FRAME.time))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda fit: pickle.loads(pickle.dumps(fit))])
def test_fits_survive_copies(duplicate):
    fit = js.fit(DATED["pandas zoned"], FRAME.accel)
    twin = duplicate(fit)
    assert jax.tree.structure(twin) == jax.tree.structure(fit)
    assert_array_equal(twin.predict(DATES), fit.predict(DATES))


def test_a_fresh_process_unpickles_a_fit_and_imports_nothing_optional():
    script = """
import pickle, sys
fit = pickle.load(sys.stdin.buffer)
optional = ["matplotlib", "pandas", "polars", "xarray", "sklearn", "dask"]
assert not set(optional) & set(sys.modules)
print(float(fit.choice.value))
sys.modules.update(dict.fromkeys(optional))
import jaxsmooth as js
adapters = lambda: js.xarray.smooth(1, "t"), lambda: __import__("jaxsmooth.sklearn")
for use in (fit.plot, fit.to_frame, *adapters):
    try:
        use()
    except ModuleNotFoundError as error:
        print(str(error).split("`")[1])
"""
    fit = js.fit(FRAME.day, FRAME.accel)
    run = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(fit), capture_output=True)
    expected = [str(float(fit.choice.value)), "plot", "pandas", "xarray", "sklearn"]
    assert run.stdout.decode().split() == expected, run.stderr.decode()


@pytest.mark.parametrize(
    "column",
    [
        lambda ids: pd.Series(ids, dtype="Int64"),
        lambda ids: pd.array(ids, dtype="Int64"),
        lambda ids: pd.Series(ids, dtype="Int64").astype("category"),
        lambda ids: pd.DataFrame({"id": pd.array(ids, dtype="int64[pyarrow]")}),
        pl.Series,
    ],
)
def test_large_group_numbers_stay_exact_beside_a_missing_one(column):
    x, y = js.datasets.mcycle()
    ids = column([None] + [2**60 + i % 3 for i in range(1, len(x))])
    assert list(js.fit_groups(x, y, ids)) == [2**60, 2**60 + 1, 2**60 + 2]


def test_large_integers_as_x_are_not_rounded_beside_a_missing_one():
    with pytest.raises(ValueError, match="Subtract its first value"):
        js.fit(pd.Series([None, *range(2**60, 2**60 + 999)], dtype="Int64"), np.arange(1000))


@pytest.mark.parametrize("column", [pl.Series, pd.to_datetime, list])
def test_a_date_of_any_kind_finds_its_group(column):
    (x, y), day = js.datasets.mcycle(), dt.date(2024, 3, 2)
    fits = js.fit_groups(x, y, column([day.replace(day=1 + i % 3) for i in range(len(x))]))
    for label in (day, dt.datetime(2024, 3, 2), pd.Timestamp(day), np.datetime64(day, "ns")):
        assert fits[label].df == fits.df[1]
    assert day.replace(day=9) not in fits
