"""Simulations and timings for known, correlated and outlying errors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.signal import lfilter

import jaxsmooth as js
from benchmarks.coverage import SETS, SMOOTHERS, sine
from benchmarks.harness import Job, Python, R

SD = 0.4 * 0.5**0.5
SPLINES = list(SMOOTHERS)[:2]


def ar1_noise(rng, rho, shape):
    normals = rng.normal(size=shape)
    normals[..., 0] /= np.sqrt(1 - rho**2)
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], normals)


def each_set(function):
    return jax.jit(lambda *data: jax.lax.map(lambda one: function(*one), data, batch_size=20))


def correlated() -> None:
    print(f"\n{'AR(1) noise, even x':<38}pointwise   width  median df  median ρ")
    x = np.linspace(0, 1, 200)

    def outcome(name, y):
        fit = js.fit(x, y, SMOOTHERS[name], errors=js.AR1())
        lower, upper = fit.band(x)
        covered = (lower <= sine(x)) & (sine(x) <= upper)
        return covered.mean(), jnp.mean(upper - lower), fit.df, jnp.exp(-x[1] / fit.errors.length)

    for name in SPLINES:
        simulate = each_set(partial(outcome, name))
        for missing, rho in [(missing, rho) for missing in (0, 1 / 3) for rho in (0, 0.6, 0.8)]:
            rng = np.random.default_rng(0)
            y = np.asarray(sine(x)) + SD * ar1_noise(rng, rho, (SETS, len(x)))
            covered, *rest = simulate(np.where(rng.uniform(size=y.shape) < missing, np.nan, y))
            medians = "{:>8.3f}{:>11.1f}{:>10.2f}".format(*np.median(rest, axis=1))
            print(
                f"  {name:<17}ρ {rho:<4}{missing:>4.0%} missing{covered.mean():>10.3f}{medians}", flush=True
            )


def known() -> None:
    print(f"\n{'8 standards, known s.d.':<24}pointwise  most df")
    x, grid = np.linspace(0.5, 9.5, 8), np.linspace(0.5, 9.5, 99)
    signal, truth = (2 * points / (3 + points) for points in (x, grid))
    sd = 0.01 + 0.02 * signal
    for name in SPLINES:
        fit = js.fit(
            x, signal + sd * np.random.default_rng(0).normal(size=(SETS, 8)), SMOOTHERS[name], sigma=sd
        )
        lower, upper = np.array(fit.band(grid))
        print(
            f"  {name:<22}{np.mean((lower <= truth) & (truth <= upper)):>9.3f}{fit.df.max():>9.1f}",
            flush=True,
        )


def outlying() -> None:
    print(f"\n{'Robust(): RMS error over that of the plain fit to clean data'}")
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(SETS, 200))
    clean = np.asarray(sine(x)) + SD * rng.normal(size=x.shape)
    rows = {
        "clean": clean,
        "5% up by 20 s.d.": clean + 20 * SD * (np.arange(200) < 10),
        "one at −999": np.where(np.arange(200) == 0, -999, clean),
    }

    def error(name, errors, x, y):
        return jnp.mean((js.fit(x, y, SMOOTHERS[name], errors=errors).fitted - sine(x)) ** 2)

    for name in SPLINES:
        plain, robust = (each_set(partial(error, name, errors)) for errors in (None, js.Robust()))
        ratios = [
            f"{title} {np.sqrt(robust(x, y).mean() / plain(x, clean).mean()):.3f}"
            for title, y in rows.items()
        ]
        print(f"  {name:<17}{', '.join(ratios)}", flush=True)


SIMULATIONS = {"ar1": correlated, "known": known, "robust": outlying}


def even_series(n):
    x = np.linspace(0, 1, n)
    truth = np.sin(2 * np.pi * x)
    return x, truth + SD * ar1_noise(np.random.default_rng(0), 0.6, n), truth


def fitted(x, y):
    return js.fit(x, y, js.PSpline(), errors=js.AR1()).fitted


BAM = """
fits <- lapply(0:9 / 10, function(rho) bam(y ~ s(x, bs = "cr", k = 34), rho = rho, discrete = {}))
fitted(fits[[which.min(sapply(fits, function(fit) fit$gcv.ubre))]])
"""
JOBS = {
    "ar1-1e5": Job(
        "PSpline with AR1(), n = 10⁵",
        partial(even_series, 10**5),
        {
            "jaxsmooth": Python(fitted),
            "bam × 10, discrete": R(BAM.format("TRUE"), "mgcv"),
            "bam × 10": R(BAM.format("FALSE"), "mgcv"),
        },
    )
}
