"""Streamed fits against the same fit in memory."""

import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsmooth as js

N = 20_000
RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(size=N))  # so each chunk sees only a part of the range
OTHER, TIME = RNG.uniform(size=N), 1.7e9 + 100 * RNG.normal(size=N)
W = RNG.uniform(0.5, 2, N)
Y = np.sin(6 * X) + np.cos(4 * OTHER) + (TIME - 1.7e9) / 300 + RNG.normal(size=N)
SPLINE = js.PSpline(knots=8, bounds=(0, 1))
SMALL = js.PSpline(knots=2, bounds=(0, 1))
MODELS = {
    "PSpline": (SPLINE, X),
    "Penalized": (js.Penalized(np.diag(np.arange(9.0) ** 4)), np.cos(np.pi * np.outer(X, np.arange(9)))),
    "Additive": (js.Additive([SPLINE, js.Linear()]), np.column_stack([X, TIME])),
    "Tensor": (js.Tensor([SMALL, SMALL]), np.column_stack([X, OTHER])),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("jaxsmooth.inputs.chunks.block_length", lambda entries: 8192)


def chunks(*columns, cuts=(1, 700, 700, 9000, 19_990)):
    return zip(*(np.split(column, cuts) for column in columns), strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_equals_the_fit_in_memory(name):
    smoother, x = MODELS[name]
    y = np.where(np.arange(N) % 50, Y, np.nan)
    tuned = js.fit_stream(chunks(x, y, W), smoother)
    expected = js.fit(x, y, tuned.smoother.with_value(None), weights=W)
    assert_allclose(tuned.predict(x[::100]), expected.predict(x[::100]), atol=1e-6)

    # Parts that were summed apart, each about its own origin, and that travelled as bytes.
    parts = [pickle.loads(pickle.dumps(js.stream_sums([chunk], smoother))) for chunk in chunks(x, y, W)]
    fixed = js.fit_stream(sum(reversed(parts)), smoother.with_value(expected.smoother.value))
    assert fixed.n == expected.n
    assert_allclose(fixed.predict(x[::100]), expected.predict(x[::100]), atol=1e-9, rtol=0)
    assert_allclose(fixed.reml, expected.reml, rtol=1e-9)
    assert_allclose(fixed.gcv, expected.gcv, rtol=1e-9)
    if name == "Additive":
        assert_allclose(
            fixed.terms[1].predict(TIME[:9]), expected.terms[1].predict(TIME[:9]), atol=1e-9, rtol=0
        )


@given(
    cuts=st.lists(st.integers(0, N), max_size=4),
    baseline=st.sampled_from([0, 1e9]),
    slope=st.sampled_from([0, 1e9]),
)
def test_chunking_and_a_high_baseline_lose_nothing(cuts, baseline, slope):
    trend = baseline + slope * X
    y, smoother = Y + trend, js.PSpline(lam=0.1, knots=8, bounds=(0, 1))
    total = sum(js.stream_sums([chunk], smoother) for chunk in chunks(X, y, cuts=sorted(cuts)))
    fit, expected = js.fit_stream(total, smoother), js.fit_stream([(X, y - trend)], smoother)
    assert_allclose(
        fit.predict(X[::100]) - trend[::100], expected.predict(X[::100]), atol=1e-9 + 2e-15 * trend[-1]
    )
    assert_allclose(fit.rss, expected.rss, rtol=1e-7)


def test_a_late_chunk_on_a_high_baseline():
    late = np.arange(N) >= 19_990
    smoother, x = MODELS["Additive"][0], np.column_stack([OTHER, late])
    y = Y + 1e9 * late
    fit, expected = (js.fit_stream(chunks(x, values), smoother) for values in (y, y - 1e9 * late))
    assert_allclose(fit.predict(x[-100:]) - 1e9 * late[-100:], expected.predict(x[-100:]), atol=1e-6)
    assert_allclose(fit.sigma2, expected.sigma2, rtol=1e-7)


def test_bands_are_those_of_constant_noise():
    fit = js.fit_stream([(X, Y)], SPLINE.with_value(0.1))
    assert_allclose(
        fit.band(X[::999]), js.fit(X, Y, fit.smoother).band(X[::999], noise="constant"), atol=1e-9
    )


def test_a_count_of_knots_is_equally_spaced_and_a_buffer_may_be_reused():
    def reusing():
        buffer = np.empty((2, 1000))
        for part in chunks(X, Y, cuts=range(1000, N, 1000)):
            buffer[:] = part
            yield buffer[0], buffer[1]

    fit = js.fit_stream(reusing(), SPLINE)
    assert_allclose(fit.smoother.knots, np.arange(1, 9) / 9)
    assert fit.rss == js.fit_stream([(X, Y)], SPLINE).rss
    assert "n = 20,000" in repr(fit)


@pytest.mark.parametrize("name", ["fitted", "residuals", "leverage", "cv"])
def test_it_has_no_rows(name):
    with pytest.raises(ValueError, match="keeps no rows"):
        getattr(js.fit_stream([(X, Y)], SPLINE), name)


@pytest.mark.parametrize(
    ("stream", "smoother", "options", "message"),
    [
        ([(X, Y), (X, Y[1:])], SPLINE, {}, "Chunk 1 .* `y` has shape"),
        ([(X, Y), (X, Y), ([0, 1], [2, np.inf])], SPLINE, {}, r"Chunk 2 .* y\[1\] is inf"),
        ([(X, Y, -W)], SPLINE, {}, r"Chunk 0 .* weights\[0\]"),
        ((X, Y), SPLINE, {}, "Chunk 0 .* Give a tuple"),
        ([], SPLINE, {}, "stream is empty"),
        ([([], []), ([1], [np.nan])], SPLINE, {}, "stream is empty"),
        ([([0.5, 0.5], [1, 2])], SPLINE, {}, "too few distinct"),
        ([(X, Y)], js.PSpline(), {}, "`bounds`"),
        ([(X, Y)], js.PSpline(knots=8, bounds=(1, 0)), {}, "lower first"),
        ([(X, Y)], js.SmoothingSpline(), {}, "all the rows at once"),
        ([(X, Y)], SPLINE, {"criterion": "cv"}, "needs the rows"),
    ],
)
def test_bad_streams(stream, smoother, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        js.fit_stream(stream, smoother, **options)


def test_sums_of_different_smoothers_do_not_add():
    with pytest.raises(ValueError, match="different smoothers"):
        js.stream_sums([(X, Y)], SPLINE) + js.stream_sums([(X, Y)], js.PSpline(knots=8, bounds=(0, 2)))


@pytest.mark.usefixtures("accelerator_by_default")
def test_sums_add_under_jit_and_lower_for_cuda():
    sums = js.stream_sums([(X, Y)], SPLINE)
    assert jax.jit(lambda a, b: a + b)(sums, sums).n == 2 * N
    assert jax.export.export(jax.jit(js.fit_stream), platforms=["cuda"])(sums, SPLINE).platforms == ("cuda",)
