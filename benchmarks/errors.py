"""Simulations and timings for known, correlated and outlying errors."""

import warnings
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


def peak(x):
    return np.exp(-200 * (x - 0.5) ** 2)


def default() -> None:
    print(f"\n{'The default, beside Independent()':<36}squared error      coverage   median df  switched")
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 200)
    wave, white = np.asarray(sine(x)), rng.normal(size=(SETS, 200))
    copied, triples = np.repeat(np.arange(0, 200, 4), rng.integers(1, 7, 50)), np.arange(150) // 3 * 4
    shared = 0.9**0.5 * white[:, triples] + 0.1**0.5 * rng.normal(size=(SETS, 150))
    rough = 3 * ar1_noise(rng, 0.9, white.shape) * SD + wave
    cases = {
        "AR(0.8)": (x, wave, SD * ar1_noise(rng, 0.8, white.shape)),
        "AR(0.8), n = 100": (x[::2], wave[::2], SD * ar1_noise(rng, 0.8, (SETS, 100))),
        "AR(0.5)": (x, wave, SD * ar1_noise(rng, 0.5, white.shape)),
        "50 rows, copied 1 to 6 times": (x[copied], wave[copied], SD * white[:, copied]),
        "triplicates that share 90%": (x[triples], wave[triples], SD * shared),
        "independent, rough random signal": (x, rough, SD * white),
    }
    signals = {
        "sine": (wave, 0.4),
        "peak": (peak(x), 0.4),
        "step": (1.0 * (x > 0.4), 0.4),
        "20 cycles": (np.sin(40 * np.pi * x), 0.4),
        "Doppler": (np.sqrt(x * (1 - x)) * np.sin(2.1 * np.pi / (x + 0.05)), 0.4),
        "chirp in heavy noise": (np.sin(20 * np.pi * x**2), 1.0),
    }
    cases |= {f"independent, {name}": (x, f, sd * f.std() * white) for name, (f, sd) in signals.items()}
    for name, (x, truth, noise) in cases.items():
        fits = js.fit(x, truth + noise, errors=js.Independent()), js.fit(x, truth + noise)
        plain, own = (np.mean((fit.fitted - truth) ** 2) for fit in fits)
        covered = [np.mean((low <= truth) & (truth <= high)) for low, high in (f.band(x) for f in fits)]
        changes = "{:>7.2f} → {:.2f}{:>7.0f} → {:<3.0f}".format(*covered, *(np.median(f.df) for f in fits))
        switched = np.mean(fits[1].errors.rho + fits[1].errors.tied > 0)
        print(f"  {name:<34}{own / plain:>13.2f}{changes}{switched:>9.0%}", flush=True)


def outlying() -> None:
    print(f"\n{'Robust(): RMS error over that of the plain fit to clean data':<62}mean  median  set aside")
    rng, x, rows = np.random.default_rng(0), np.linspace(0, 1, 200), np.arange(200)
    wave, white, shape = np.asarray(sine(x)), rng.normal(size=(SETS, 200)), (SETS, 200)
    clean, ranks, epidemic = wave + SD * white, rng.uniform(size=shape).argsort(), 50 + 2000 * peak(x)
    spoiled = {
        "Gaussian noise": clean,
        "5% up by 20 s.d.": clean + 20 * SD * (ranks < 10),
        "25% up by 20 s.d.": clean + 20 * SD * (ranks < 50),
        "25% up by 7 s.d.": clean + 7 * SD * (ranks < 50),
        "the last at −999": np.where(rows == 199, -999, clean),
        "a run of 20 at −999": np.where(rows // 20 == 3, -999, clean),
    }
    real = {
        "a peak to three decimals": (peak(x), (peak(x) + 1e-4 * white).round(3)),
        "a fast decay": (np.exp(-60 * x), np.exp(-60 * x) + 0.01 * white),
        "a wave whose noise grows with it": (epidemic, epidemic * rng.gamma(11, 1 / 11, shape)),
        "rain on 30% of days": (1.5, rng.exponential(5, shape) * (ranks < 60)),
    }
    cases = {title: (wave, clean, y) for title, y in spoiled.items()}
    cases |= {title: (truth, y, y) for title, (truth, y) in real.items()}
    for name in SPLINES:
        for title, (truth, clean, y) in cases.items():
            with warnings.catch_warnings(action="ignore"):
                plain = js.fit(x, clean, SMOOTHERS[name], errors=js.Independent())
                robust = js.fit(x, y, SMOOTHERS[name], errors=js.Robust())
            own, least = (np.sqrt(np.mean((fit.fitted - truth) ** 2, axis=1)) for fit in (robust, plain))
            ratios = f"{own.mean() / least.mean():>6.2f}{np.median(own / least):>8.2f}"
            print(f"  {name:<17}{title:<41}{ratios}{np.mean(robust.set_aside):>11.1%}", flush=True)


SIMULATIONS = {"default": default, "ar1": correlated, "known": known, "robust": outlying}


def even_series(n, rho=0.6, curves=()):
    x = np.linspace(0, 1, n)
    truth = np.sin(2 * np.pi * x)
    return x, truth + SD * ar1_noise(np.random.default_rng(0), rho, (*curves, n)), truth


def spline(errors, x, y):
    return js.fit(x, y, errors=errors).fitted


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
JOBS |= {
    f"default-{name}": Job(
        f"The default, {title}",
        partial(even_series, *settings),
        {
            "jaxsmooth": Python(partial(spline, None)),
            "Independent()": Python(partial(spline, js.Independent())),
        },
    )
    for name, title, settings in [
        ("200", "independent noise, n = 200", (200, 0)),
        ("200-ar", "ρ = 0.6, n = 200", (200, 0.6)),
        ("1e4", "independent noise, n = 10⁴", (10**4, 0)),
        ("1e6", "independent noise, n = 10⁶", (10**6, 0)),
        ("1e6-ar", "ρ = 0.6, n = 10⁶", (10**6, 0.6)),
        ("batch", "independent noise, 1,000 curves of 500", (500, 0, (1000,))),
    ]
}
