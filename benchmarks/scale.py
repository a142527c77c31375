"""Jobs for ragged batches, groups, streams and large grids."""

import warnings
from functools import partial

import numpy as np

import jaxsmooth as js
from benchmarks.data import wave
from benchmarks.harness import Job, Python, R
from benchmarks.splines import BAM, fitted


def gaps(n, curves):
    x, y, truth = wave(n, curves)
    return x, np.where(np.random.default_rng(1).uniform(size=y.shape) < 0.1, np.nan, y), truth


def resamples(n, count):
    """x and y as two columns, and how often each resample draws each row."""
    x, y, truth = wave(n)
    return (
        np.column_stack([x, y]),
        np.random.default_rng(1).multinomial(n, np.full(n, 1 / n), count) * 1.0,
        truth,
    )


def bootstrap(data, counts):
    with warnings.catch_warnings(action="ignore"):  # repeated rows make some resamples fill the basis
        return js.fit(data[:, 0], data[:, 1], js.PSpline(), weights=counts).fitted


def stream(x, y):
    with warnings.catch_warnings(action="ignore"):  # so many rows would support more knots
        return js.fit_stream(((x, y) for _ in range(100)), js.PSpline(bounds=(0, 1))).predict(x)


def uneven_groups(x, y):
    """Half the rows form one group, and the rest groups of 50."""
    groups = np.maximum(np.arange(len(x)) - len(x) // 2, -1) // 50
    return js.fit_groups(x, y, groups).fitted


def grid(x, y, criterion, size):
    return fitted(x, y, js.PSpline(), criterion=criterion, search=js.Grid(np.geomspace(1e-8, 1e2, size)))


WITH_GAPS = R("apply(y, 2, function(y) { k <- !is.na(y); predict(smooth.spline(x[k], y[k]), x)$y })")
WITH_COUNTS = R("apply(y, 2, function(w) predict(smooth.spline(x[, 1], x[, 2], w), x[, 1])$y)")

JOBS = {
    "scale-ragged": Job(
        "PSpline, 10⁴ curves × 500 points, 10% of each missing",
        partial(gaps, 500, 10**4),
        {"jaxsmooth": Python(partial(fitted, smoother=js.PSpline())), "smooth.spline": WITH_GAPS},
    ),
    "scale-bootstrap": Job(
        "PSpline, 1,000 bootstrap refits at n = 1,000",
        partial(resamples, 1000, 1000),
        {"jaxsmooth": Python(bootstrap), "smooth.spline": WITH_COUNTS},
    ),
    "scale-stream": Job(
        "PSpline, a stream of 100 × 10⁶ rows. bam fits 10⁶, so per row the ratio is 100 times that shown",
        partial(wave, 10**6),
        {"jaxsmooth": Python(stream), "mgcv bam": BAM},
    ),
    "scale-groups": Job(
        "SmoothingSpline, a group of 250,000 rows among 5,000 of 50",
        partial(wave, 500_000),
        {"jaxsmooth": Python(uneven_groups)},
    ),
    "scale-cv-grid": Job(
        "PSpline, n = 10⁵, CV at 10⁴ values of λ",
        partial(wave, 10**5),
        {"jaxsmooth": Python(partial(grid, criterion="cv", size=10**4))},
    ),
    "scale-gcv-grid": Job(
        "PSpline, n = 10⁵, GCV at 10⁷ values of λ",
        partial(wave, 10**5),
        {"jaxsmooth": Python(partial(grid, criterion="gcv", size=10**7))},
    ),
}
