"""Jobs for families. `python -m benchmarks.families` checks their bands, beside mgcv's, and their test."""

import argparse
import warnings
from functools import partial

import numpy as np
from scipy.special import expit

import jaxsmooth as js
from benchmarks.harness import Job, Python, R, installed, run_r


def counts(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Uniform x, Poisson counts, and their mean exp(1 + sin 8x)."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=n)
    mean = np.exp(1 + np.sin(8 * x))
    return x, 1.0 * rng.poisson(mean), mean


def genes(count: int, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Negative binomial curves with levels from 0.5 to 50 and θ from 1 to 10. A quarter are flat."""
    rng = np.random.default_rng(0)
    x, (level, size, turns, phase, spread) = np.sort(rng.uniform(size=n)), rng.uniform(size=(5, count, 1))
    mean = 0.5 * 100**level * np.exp(2 * np.maximum(size - 0.25, 0) * np.sin((2 + 6 * turns) * x + 6 * phase))
    return x, 1.0 * rng.negative_binomial(10**spread, 10**spread / (10**spread + mean)), mean


def fitted(knots, family, x, y):
    return js.fit(x, y, js.PSpline(knots=knots) if knots else js.SmoothingSpline(), family=family).fitted


_BAM = R('fitted(bam(y ~ s(x, bs = "cr", k = 34), family = poisson, discrete = TRUE, nthreads = 2))', "mgcv")
_LOOP = 'apply(y, 2, function(y) fitted(gam(y ~ s(x, bs = "cr", k = 10), family = nb(), method = "REML")))'
JOBS = {
    "poisson-1e6": Job(
        "Poisson, 30 knots, n = 10⁶",
        partial(counts, 10**6),
        {"jaxsmooth": Python(partial(fitted, 30, "poisson")), "mgcv bam": _BAM},
    ),
    "poisson-spline": Job(
        "Poisson, the smoothing spline, n = 10⁵",
        partial(counts, 10**5),
        {"jaxsmooth": Python(partial(fitted, None, "poisson")), "mgcv bam": _BAM},
    ),
    "genes": Job(
        "2,000 negative binomial curves × 500, 6 knots",
        partial(genes, 2000, 500),
        {
            "jaxsmooth": Python(partial(fitted, 6, "negative_binomial")),
            "a loop of mgcv gam": R(_LOOP, "mgcv"),
        },
    ),
}


def wave(level, size=1.0):
    return lambda x: level + size * np.sin(2 * np.pi * x)


def peak(x):
    return np.log(0.05 + 4 * np.exp(-0.5 * ((x - 0.7) / 0.08) ** 2))


def poisson(rng, eta):
    return rng.poisson(np.exp(eta))


def binomial(trials):
    return lambda rng, eta: rng.binomial(trials, expit(eta)) / trials


def mixed(theta):
    return lambda rng, eta: rng.negative_binomial(theta(eta), theta(eta) / (theta(eta) + np.exp(eta)))


def gamma(shape):
    return lambda rng, eta: rng.gamma(shape, np.exp(eta) / shape)


def clustered(rng, eta):
    return rng.binomial(20, rng.beta(6 * expit(eta), 6 * expit(-eta))) / 20


# The family, the rows, the linear predictor, how y is drawn, and the trials.
STUDIES = {
    "Poisson": ("poisson", 200, wave(1.5), poisson, 1),
    "Poisson, a sparse peak": ("poisson", 200, peak, poisson, 1),
    "Poisson, 40 rows": ("poisson", 40, wave(2), poisson, 1),
    "Poisson, nearly straight": ("poisson", 200, lambda x: x + 0.5 * x**2, poisson, 1),
    "Yes or no": ("binomial", 400, wave(0, 1.5), binomial(1), 1),
    "Yes or no, rare": ("binomial", 1000, wave(-3), binomial(1), 1),
    "20 trials": ("binomial", 100, wave(-0.5, 1.5), binomial(20), 20),
    "Negative binomial, θ = 3": ("negative_binomial", 300, wave(2), mixed(lambda eta: 3), 1),
    "Negative binomial, θ = 0.5": ("negative_binomial", 300, wave(0.5), mixed(lambda eta: 0.5), 1),
    "Gamma, shape 4": ("gamma", 200, wave(1), gamma(4), 1),
    "Gamma, shape 1": ("gamma", 200, wave(1), gamma(1), 1),
    "θ = 3 as Poisson": ("poisson", 300, wave(2), mixed(lambda eta: 3), 1),
    "θ = 20 at 1,000 as Poisson": ("poisson", 200, wave(7), mixed(lambda eta: 20), 1),
    "θ = 0.5 as Poisson": ("poisson", 300, wave(0.5), mixed(lambda eta: 0.5), 1),
    "Twice the variance as Poisson": ("poisson", 200, wave(2), mixed(np.exp), 1),
    "Clustered trials as binomial": ("binomial", 100, wave(-0.5, 1.5), clustered, 20),
}
_IN_R = {"poisson": "poisson", "binomial": "binomial", "negative_binomial": "nb()", "gamma": "Gamma('log')"}
_BANDS = """
suppressMessages(library(mgcv)); w <- rep({trials}, length(x))
out <- apply(y, 2, function(y) {{
  fit <- gam(y ~ s(x, bs = "cr", k = 20), family = {family}, weights = w, method = "REML")
  found <- predict(fit, data.frame(x = at), se.fit = TRUE)
  fit$family$linkinv(c(found$fit - 1.96 * found$se.fit, found$fit + 1.96 * found$se.fit))
}})"""


def judge(lower, upper, truth):
    """The coverage, and the interval score at 95%."""
    misses = np.maximum(lower - truth, 0) + np.maximum(truth - upper, 0)
    return np.mean(misses == 0), np.mean(upper - lower + 40 * misses)


def check_bands(repeats: int, names: str) -> None:
    at, has_peer = np.linspace(0.02, 0.98, 49), installed(R("", "mgcv"))
    print("Coverage, and the interval score over mgcv's. Then mgcv's coverage.")
    for name, (family, n, curve, draw, trials) in STUDIES.items():
        if names not in name:
            continue
        rng = np.random.default_rng(0)
        x = np.sort(rng.uniform(size=n))
        y = 1.0 * draw(rng, np.tile(curve(x), (repeats, 1)))
        truth, peer = (expit if family == "binomial" else np.exp)(curve(at)), (np.nan, np.nan)
        if has_peer:
            limits = run_r(_BANDS.format(family=_IN_R[family], trials=trials), x=x, y=y, at=at)
            peer = judge(*limits.reshape(repeats, 2, -1).swapaxes(0, 1), truth)
        line = f"{name:<32}"
        for smoother in (js.SmoothingSpline(), js.PSpline(knots=16)):
            fit = js.fit(x, y, smoother, family=family, weights=np.full(n, trials))
            covered, score = judge(*map(np.asarray, fit.band(at)), truth)
            line += f"{type(smoother).__name__} {covered:.3f} {score / peer[1]:.2f}   "
        print(f"{line}mgcv {peer[0]:.3f}", flush=True)


def check_tests(repeats: int, names: str) -> None:
    print("The shares of flat curves with p under 0.05 and 0.01.")
    for name, (family, n, curve, draw, trials) in STUDIES.items():
        if names in name:
            rng = np.random.default_rng(0)
            x = np.sort(rng.uniform(size=n))
            y = 1.0 * draw(rng, np.full((repeats, n), np.mean(curve(x))))
            p = np.asarray(
                js.fit(x, y, js.PSpline(knots=6), family=family, weights=np.full(n, trials)).p_value
            )
            print(f"{name:<32}{np.mean(p < 0.05):.3f} {np.mean(p < 0.01):.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("study", choices=["bands", "tests"])
    parser.add_argument("--repeats", type=int, default=300)
    parser.add_argument("--name", default="", help="only the studies whose names hold this")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    (check_tests if arguments.study == "tests" else check_bands)(arguments.repeats, arguments.name)
