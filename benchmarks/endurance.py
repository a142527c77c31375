"""Fit and plot 200 different settings and sizes in one process, and report the memory that it keeps."""

import itertools
import resource
import time

import matplotlib.pyplot as plt
import numpy as np

import jaxsmooth as js
from benchmarks.data import wave
from jaxsmooth.support.programs import count_maps


def settings():
    kernels = itertools.cycle(["gaussian", "epanechnikov", "tricube", "triangular", "biweight"])
    for i in range(40):
        yield js.PSpline(knots=20 + i), 100 + 7 * i
        yield js.PSpline(knots=60 + i, degree=2), 300 + 90 * i
        yield js.Polynomial(max_degree=12 + i), 150 + i
        yield js.SmoothingSpline(), 8192 * i + 50
        yield js.LocalPolynomial(degree=i // 10, kernel=next(kernels)), (100, 500)[i // 5 % 2] + i


def main() -> None:
    plt.switch_backend("Agg")
    start, most = time.perf_counter(), 0
    for count, (smoother, n) in enumerate(settings(), 1):
        x, y, truth = wave(n)
        fit = js.fit(x, y, smoother)
        plt.close(fit.plot().figure)
        assert np.std(fit.fitted - truth) < 1, smoother
        most = max(most, count_maps())
        if count % 20 == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            seconds = time.perf_counter() - start
            print(f"{count} fits, {seconds:,.0f} s: at most {most:,} maps and {peak:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
