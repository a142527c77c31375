"""Input that is spread over four CPU devices, or over two processes."""

import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxsmooth as js

EXAMPLE = Path(__file__).parents[1] / "examples" / "two_processes.py"
RNG = np.random.default_rng(0)
N = 20_000
X, OTHER = np.sort(RNG.uniform(size=N)), RNG.uniform(size=N)
Y = np.where(np.arange(N) % 50, np.sin(6 * X) + RNG.normal(size=N), np.nan)
W = RNG.uniform(0.5, 2, N)
SPLINE = js.PSpline(knots=np.arange(1, 9) / 9, bounds=(0, 1))


def spread(array):
    return jax.device_put(array, NamedSharding(jax.make_mesh((4,), ("devices",)), PartitionSpec("devices")))


def largest_transfer(compiled):
    """The most entries in any array that a compiled program sends between devices."""
    collective = r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)[a-z-]*\("
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(re.findall(collective, compiled.as_text())))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def test_spread_rows_equal_the_fit_in_memory():
    tuned = js.fit(spread(X), spread(Y), SPLINE, weights=spread(W))
    expected = js.fit(X, Y, SPLINE, weights=W)
    assert_allclose(tuned.fitted, expected.fitted, atol=1e-6)
    given = js.fit(spread(X), spread(Y), expected.smoother, weights=spread(W))
    assert_allclose(given.fitted, expected.fitted, atol=1e-9, rtol=0)
    assert_allclose(given.cv, expected.cv, rtol=1e-9)
    assert given.problem.y.sharding.spec == given.fitted.sharding.spec == PartitionSpec("devices")


def test_spread_rows_keep_their_bands_and_the_guard_against_repeated_rows():
    y = Y * np.exp(2 * X)
    spread_band, band = (js.fit(*data, SPLINE).band(X[::999]) for data in [(spread(X), spread(y)), (X, y)])
    assert_allclose(spread_band, band, atol=1e-6)
    x, y = np.tile(X[1::2500], 2500), np.tile(Y[1::2500], 2500)
    fits = [js.fit(spread(x), spread(y), SPLINE), js.fit_stream([(x, y)], SPLINE), js.fit(x, y, SPLINE)]
    assert_allclose([fit.df for fit in fits], 0.9 * 8, rtol=1e-6)


def test_no_rows_are_gathered():
    model = js.Additive([SPLINE.with_value(0.1), js.Linear()])
    data = spread(np.column_stack([X, 1e6 + OTHER])), spread(Y)
    compiled = jax.jit(lambda x, y: js.fit(x, y, model).fitted).lower(*data).compile()
    assert largest_transfer(compiled) <= 4 * 13**2  # each device's BᵀWB
    # The normal equations, on the dense basis.
    basis = np.column_stack([js.basis.bspline(X, SPLINE.knots, SPLINE.bounds), (1e6 + OTHER) - 1e6])
    used, penalty = basis[~np.isnan(Y)], np.pad(js.penalty.derivative(SPLINE.knots, SPLINE.bounds), (0, 1))
    expected = basis @ np.linalg.solve(used.T @ used + 0.1 * penalty, used.T @ Y[~np.isnan(Y)])
    assert_allclose(compiled(*data), expected, atol=1e-9, rtol=0)


def test_spread_curves_stay_where_they_lie():
    x, curves = X[::400], np.sin(6 * X[::400]) + Y[:400].reshape(8, 50)
    curves[1, 7] = np.nan
    fit = js.fit(x, spread(curves), SPLINE)
    assert fit.problem.spectrum.directions.sharding.spec[0] == fit.fitted.sharding.spec[0] == "devices"
    assert_allclose(fit.fitted, [js.fit(x, y, SPLINE).fitted for y in curves], atol=1e-6)


def test_a_spread_grid_is_scored_where_it_lies():
    grid = np.geomspace(1e-5, 10, 400)
    fit, scores = js.fit(X, Y, SPLINE, search=js.Grid(spread(grid))), js.reml(js.prepare(X, Y, SPLINE), grid)
    assert fit.path.scores.sharding.spec == PartitionSpec("devices")
    assert_allclose(fit.path.scores, scores, rtol=1e-12)
    assert fit.smoother.lam == grid[np.argmin(scores)]


def test_two_processes_equal_the_fit_in_memory():
    output = subprocess.run(
        [sys.executable, "-X", "utf8", EXAMPLE], capture_output=True, check=True, timeout=300
    )
    found = re.findall(r"^λ.*: (.*)$", output.stdout.decode(), re.MULTILINE)
    example = runpy.run_path(str(EXAMPLE))
    x, y = np.hstack([example["load"](rank) for rank in range(2)])
    for line, lam, tolerance in zip(found, (None, 0.01), (1e-6, 1e-9), strict=True):
        expected = js.fit(x, y, example["SPLINE"].with_value(lam)).predict(example["POINTS"])
        assert_allclose(np.array(line.split(), float), expected, atol=tolerance, rtol=0)
