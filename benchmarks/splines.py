"""Jobs for penalised splines and the smoothing spline."""

from functools import partial

import numpy as np

import jaxsmooth as js
from benchmarks.data import wave
from benchmarks.harness import Job, Python, R

BAM = R('fitted(bam(y ~ s(x, bs = "cr", k = 34), discrete = TRUE))', "mgcv")
SMOOTH_SPLINE = R("predict(smooth.spline(x, y), x)$y")
ALL_KNOTS = R("predict(smooth.spline(x, y, all.knots = TRUE, control.spar = list(high = 3)), x)$y")
LAMS = np.logspace(-8, 4, 10**6)


def each_curve(tool: R) -> R:
    return tool._replace(code=f"apply(y, 2, function(y) {tool.code})")


def fitted(x, y, smoother, **options):
    return js.fit(x, y, smoother, **options).fitted


def huge_grid(x, y):
    return fitted(x, y, js.PSpline(), criterion="gcv", search=js.Grid(LAMS))


def groups(x, y):
    sizes = np.geomspace(20, 2000, 50).astype(int)
    return [fitted(x[:n], y[:n], js.PSpline()) for n in sizes][-1]


def scipy_spline(x, y):
    from scipy.interpolate import make_smoothing_spline

    order = np.argsort(x)
    return make_smoothing_spline(x[order], y[order])(x)


SPLINE = {"jaxsmooth": Python(partial(fitted, smoother=js.SmoothingSpline())), "smooth.spline": ALL_KNOTS}
SCIPY = {"SciPy": Python(scipy_spline, "scipy.interpolate")}
PSPLINE = {"jaxsmooth": Python(partial(fitted, smoother=js.PSpline()))}

JOBS = {
    "pspline-1e6": Job("PSpline, n = 10⁶", partial(wave, 10**6), {**PSPLINE, "mgcv bam": BAM}),
    "pspline-1e3": Job(
        "PSpline, n = 1,000", partial(wave, 1000), {**PSPLINE, "smooth.spline": SMOOTH_SPLINE}
    ),
    "pspline-batch": Job(
        "PSpline, 10⁴ curves × 500 points",
        partial(wave, 500, 10**4),
        {**PSPLINE, "smooth.spline": each_curve(SMOOTH_SPLINE)},
    ),
    "pspline-grid": Job(
        "PSpline, n = 10⁶, GCV at 10⁶ values of λ",
        partial(wave, 10**6),
        {"jaxsmooth": Python(huge_grid), "mgcv bam, one fit": BAM},
    ),
    "pspline-1e7": Job("PSpline, n = 10⁷", partial(wave, 10**7), PSPLINE),
    "pspline-groups": Job(
        "PSpline, a loop over 50 sizes from 20 to 2,000", partial(wave, 2000), {"jaxsmooth": Python(groups)}
    ),
    "spline-1e6": Job("SmoothingSpline, n = 10⁶", partial(wave, 10**6), SPLINE),
    "spline-1e5": Job("SmoothingSpline, n = 10⁵", partial(wave, 10**5), SPLINE | SCIPY),
    "spline-1e3": Job("SmoothingSpline, n = 1,000", partial(wave, 1000), SPLINE | SCIPY),
    "spline-batch": Job(
        "SmoothingSpline, 2,000 curves × 500 points",
        partial(wave, 500, 2000),
        SPLINE | {"smooth.spline": each_curve(ALL_KNOTS)},
    ),
    "spline-1e7": Job("SmoothingSpline, n = 10⁷", partial(wave, 10**7), {"jaxsmooth": SPLINE["jaxsmooth"]}),
}
