"""Options compose: the table in the manual, and what every error model must satisfy."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from smoothers import sample

import jaxsmooth as js
from jaxsmooth.sklearn import SmoothingRegressor

# A new error model joins with a line here.
MODELS = {
    "AR1": js.AR1(),
    "Robust": js.Robust(),
}

X, _, W = sample(60)
_NOISE = (
    np.random.default_rng(3).normal(size=(2, 60))
    @ np.linalg.cholesky(np.exp(-np.abs(X[:, None] - X) / 0.02)).T
)
CURVES = np.sin(6 * X) + 0.2 * _NOISE + 2.0 * (np.arange(60) == 9)
SPLINE = js.PSpline(knots=np.arange(1, 7) / 7, bounds=(0, 1))
POINTS = np.array([0.2, 0.5, 0.9])
COLUMNS = ("weights", "sigma")


def by_fit(options):
    fit = js.fit(X, CURVES if "shared" in options else CURVES[0], SPLINE, **options)
    return (fit[0] if "shared" in options else fit).predict(X)


def by_groups(options):
    options = {name: np.tile(value, 2) if name in COLUMNS else value for name, value in options.items()}
    return js.fit_groups(np.tile(X, 2), CURVES.ravel(), np.repeat([0, 1], 60), SPLINE, **options).predict(X)[
        0
    ]


def by_stream(options):
    weights = options.pop("weights", None)
    if "sigma" in options:
        weights, options["sigma"] = (3 / options["sigma"]) ** 2, 3.0
    return js.fit_stream([(X, CURVES[0], weights)], SPLINE, **options).predict(X)


def by_xarray(options):
    options = {name: xr.DataArray(v, dims="x") if name in COLUMNS else v for name, v in options.items()}
    array = xr.DataArray([*CURVES, np.nan * X], {"x": X}, ["curve", "x"]).chunk(curve=2)
    return js.xarray.smooth(array, "x", SPLINE, **options)[0].to_numpy()


def by_regressor(options):
    columns = {"sample_weight": options.pop("weights", None), "sigma": options.pop("sigma", None)}
    return SmoothingRegressor(SPLINE, **options).fit(X[:, None], CURVES[0], **columns).predict(X[:, None])


def by_sample(options):
    posterior = js.sample(jax.random.key(0), X, CURVES[0], SPLINE, draws=200, **options)
    assert_allclose(np.median(posterior.predict(POINTS), (0, 1)), posterior.fit.predict(POINTS), atol=0.05)
    return posterior.fit.predict(X)


VERBS = {
    "fit": by_fit,
    "fit_groups": by_groups,
    "fit_stream": by_stream,
    "xarray": by_xarray,
    "regressor": by_regressor,
    "sample": by_sample,
}


def cells():
    page = (Path(__file__).parents[1] / "docs" / "errors.md").read_text(encoding="utf-8")
    table = re.search(r"## What combines\n\n((?:\|.*\n)+)", page)[1].replace("`", "")
    (_, *verbs), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    assert verbs == list(VERBS)
    return [(options, verb, cell) for options, *row in rows for verb, cell in zip(verbs, row, strict=True)]


@pytest.mark.parametrize(("written", "verb", "cell"), cells())
def test_the_table_in_the_manual(written, verb, cell):
    def options():
        return eval(f"dict({written})", {"w": W, "sd": 0.2 / np.sqrt(W), **vars(js)})

    if cell == "yes":
        found = VERBS[verb](options())
        assert_allclose(found, by_fit(options()), atol=1e-5)
        assert np.abs(found - by_fit({})).max() > 1e-4
    else:
        with pytest.raises((TypeError, ValueError), match="unexpected keyword" if cell == "–" else cell[4:]):
            VERBS[verb](options())


@pytest.fixture(params=MODELS)
def errors(request):
    return MODELS[request.param]


def test_a_curve_gets_the_same_fit_in_a_batch_in_a_group_and_under_jit(errors):
    gapped = np.where(np.arange(60) % 7 == 3, np.nan, CURVES[1])
    alone = js.fit(X, gapped, errors=errors)
    batch = jax.jit(js.fit)(X, np.stack([CURVES[0], gapped]), errors=errors)
    groups = js.fit_groups(np.tile(X, 2), np.append(CURVES[0], gapped), np.repeat([0, 1], 60), errors=errors)
    for fit in (batch[1], groups[1]):
        assert_allclose([fit.fitted, fit.weights], [alone.fitted, alone.weights], atol=1e-5)
        assert np.array_equal(fit.set_aside, alone.set_aside)


def test_order_units_and_reuse_do_not_matter(errors):
    fit, order = js.fit(X, CURVES[0], SPLINE, errors=errors), np.argsort(X)
    spline = js.PSpline(knots=1e3 * SPLINE.knots + 5, bounds=(5, 1005))
    moved = js.fit(1e3 * X[order] + 5, 1e6 - 7 * CURVES[0, order], spline, errors=errors)
    assert_allclose((1e6 - moved.fitted) / 7, fit.fitted[order], atol=1e-5)
    assert_allclose(js.fit(X, CURVES[0], fit.smoother, errors=fit.errors).fitted, fit.fitted, atol=1e-5)


@pytest.mark.parametrize("shared", [False, True])
def test_gradients_match_finite_differences(errors, shared):
    def outcome(curves):
        return js.fit(X, curves, SPLINE, errors=errors, shared=shared).predict(POINTS).sum()

    move = np.random.default_rng(0).normal(size=CURVES.shape)
    expected = (outcome(CURVES + 1e-3 * move) - outcome(CURVES - 1e-3 * move)) / 2e-3
    assert_allclose(np.sum(jax.jit(jax.grad(outcome))(CURVES) * move), expected, rtol=1e-2)


def test_the_regressor_counts_a_column_among_all_its_features():
    features = np.column_stack([np.ones(60), X])
    model = (
        SmoothingRegressor(errors=js.AR1(column=1)).set_params(errors__length=0.02).fit(features, CURVES[0])
    )
    assert_allclose(
        model.predict(features), js.fit(X, CURVES[0], errors=js.AR1(length=0.02)).fitted, atol=1e-6
    )


def test_one_wild_or_dead_curve_costs_a_robust_pool_no_clean_rows():
    x = np.linspace(0, 1, 60)
    curves = np.sin(6 * x) + 0.2 * np.random.default_rng(0).normal(size=(8, 60))
    curves[:3], curves[3] = 0, 1e37
    planted = ([4, 5, 5], [30, 5, 59])
    curves[planted] = -999, 4, 1e37
    fit = js.fit(x, curves, errors=js.Robust(), shared=True)
    assert np.array(fit.set_aside)[planted].all()
    assert np.sum(fit.set_aside) < 8
    assert np.abs(np.array(fit.fitted)[4:] - np.sin(6 * x)).max() < 0.4


def test_an_empty_group_leaves_a_gap_in_the_plot():
    x = np.tile(np.linspace(0, 1, 20), 2)
    y = np.r_[np.random.default_rng(0).normal(size=20), np.full(20, np.nan)]
    with pytest.warns(UserWarning, match="distinct|rows"):
        lines = js.fit_groups(x, y, np.repeat([0, 1], 20)).plot().get_legend().get_texts()
    assert len(lines) == 2
