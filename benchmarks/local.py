"""Jobs for local linear fits."""

from functools import partial

import numpy as np

import jaxsmooth as js
from benchmarks.data import wave
from benchmarks.harness import Job, Python, R
from benchmarks.splines import fitted

NP = R(
    'options(np.messages = FALSE); fitted(npreg(npregbw(y ~ x, regtype = "ll", bwmethod = "cv.ls")))', "np"
)
KERNSMOOTH = R("curve <- locpoly(x, y, bandwidth = dpill(x, y)); approx(curve$x, curve$y, x)$y", "KernSmooth")


def kernel_reg(x, y):
    from statsmodels.nonparametric.kernel_regression import KernelReg

    return KernelReg(y, x, "c", reg_type="ll", bw="cv_ls").fit()[0]


def with_far_x(n):
    x, y, truth = wave(n)
    x[0], y[0] = 1e6, truth[0]
    return x, y, truth


def with_gap(n):
    x, y, truth = wave(n)
    return np.where(x > 0.5, x + 1e3, x), y, truth


def local_linear(criterion, **options):
    return {"jaxsmooth": Python(partial(fitted, smoother=js.LocalPolynomial(**options), criterion=criterion))}


GAUSSIAN = local_linear("cv")
EPANECHNIKOV = local_linear("gcv", kernel="epanechnikov")

JOBS = {
    "local-2e3": Job(
        "Local linear, Gaussian, CV, n = 2,000",
        partial(wave, 2000),
        {**GAUSSIAN, "np npregbw": NP, "statsmodels KernelReg": Python(kernel_reg, "statsmodels")},
    ),
    "local-1e6": Job(
        "Local linear, Gaussian, CV, n = 10⁶",
        partial(wave, 10**6),
        {**GAUSSIAN, "dpill + locpoly": KERNSMOOTH},
    ),
    "local-far": Job(
        "Local linear, Gaussian, GCV, n = 10⁶, one x far away",
        partial(with_far_x, 10**6),
        local_linear("gcv"),
    ),
    "local-gap": Job("Local linear, Gaussian, CV, n = 10⁶, a long gap", partial(with_gap, 10**6), GAUSSIAN),
    "epanechnikov-1e4": Job("Local linear, Epanechnikov, GCV, n = 10⁴", partial(wave, 10**4), EPANECHNIKOV),
    "epanechnikov-1e5": Job(
        "Local linear, Epanechnikov, GCV, n = 10⁵",
        partial(wave, 10**5),
        {**EPANECHNIKOV, "dpill + locpoly": KERNSMOOTH},
    ),
    "epanechnikov-far": Job(
        "Local linear, Epanechnikov, GCV, n = 10⁵, one x far away", partial(with_far_x, 10**5), EPANECHNIKOV
    ),
}
