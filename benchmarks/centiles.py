"""Jobs for quantiles, shapes and loess. `python -m benchmarks.centiles` checks their bands."""

import argparse
import contextlib
import subprocess
import warnings
from functools import partial

import numpy as np
from scipy import stats

import jaxsmooth as js
from benchmarks.data import wave
from benchmarks.harness import Job, Python, R, installed, run_r

LEVELS = np.array([0.1, 0.5, 0.9])


def bend(x):
    return np.sin(2 * np.pi * x)


# The rows, and the distribution of y at x.
STUDIES = {
    "Gamma noise that grows": (500, lambda x: stats.gamma(2, bend(x), 0.1 + 0.4 * x)),
    "Exponential noise that grows": (500, lambda x: stats.expon(bend(x), 0.1 + 0.9 * x)),
    "Log-normal noise whose skew grows": (500, lambda x: stats.lognorm(0.2 + x, bend(x))),
    "Log-normal about exp(5x)": (500, lambda x: stats.lognorm(0.5, 0, np.exp(5 * x))),
    "Gaussian": (500, lambda x: stats.norm(bend(x), 0.4)),
    "Gaussian, 60 rows": (60, lambda x: stats.norm(bend(x), 0.4)),
    "Gaussian about a line": (500, lambda x: stats.norm(x, 0.4)),
    "Cauchy": (500, lambda x: stats.cauchy(bend(x), 0.2)),
}


def skewed(n):
    """The first study, with its 0.9 quantile."""
    x = np.random.default_rng(0).uniform(size=n)
    law = STUDIES["Gamma noise that grows"][1](x)
    return x, law.rvs(random_state=1), law.ppf(0.9)


def rising(n):
    """A logistic step between two flat stretches, and N(0, 0.3²)."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=n)
    truth = 1 / (1 + np.exp(-20 * (x - 0.5)))
    return x, truth + 0.3 * rng.normal(size=n), truth


def fitted(smoother, level, x, y):
    return js.fit(x, y, smoother(), family=level and js.Quantile(level)).fitted


_QGAM = 'qgam(y ~ s(x, bs = "cr", k = 20), data = data.frame(x, y), qu = {})'
_LOESS = 'fitted(loess(y ~ x, span = 0.3, surface = "direct"))'
JOBS = {
    "quantile": Job(
        "The 0.9 quantile, 16 knots, n = 10⁴",
        partial(skewed, 10**4),
        {
            "jaxsmooth": Python(partial(fitted, partial(js.PSpline, knots=16), 0.9)),
            "qgam": R(f"fitted({_QGAM.format(0.9)})", "qgam"),
        },
    ),
    "increasing": Job(
        "Increasing, 16 knots, n = 10⁵",
        partial(rising, 10**5),
        {
            "jaxsmooth": Python(partial(fitted, partial(js.PSpline, knots=16, shape="increasing"), None)),
            "scam": R('fitted(scam(y ~ s(x, bs = "mpi", k = 20)))', "scam"),
        },
    ),
    "loess-2e4": Job(
        "Loess, span 0.3, n = 20,000",
        partial(wave, 20_000),
        {"jaxsmooth": Python(partial(fitted, partial(js.Loess, span=0.3), None)), "loess, direct": R(_LOESS)},
    ),
    "loess-tuned": Job(
        "Loess, the span by AICc, n = 20,000",
        partial(wave, 20_000),
        {"jaxsmooth": Python(partial(fitted, js.Loess, None))},
    ),
    "loess-1e6": Job(
        "Loess, span 0.3, n = 10⁶",
        partial(wave, 10**6),
        {"jaxsmooth": Python(partial(fitted, partial(js.Loess, span=0.3), None))},
    ),
}
_PEER = f"""suppressMessages(library(qgam)); new <- data.frame(x = at)
out <- apply(y, 2, function(y) sapply(levels, function(qu) predict({_QGAM.format("qu")}, new)))"""


def check_quantiles(repeats: int, peers: int) -> None:
    at = np.linspace(0.01, 0.99, 99)
    print(f"At {LEVELS}: the share of new y below, the band's coverage, and the RMS error over qgam's.")
    for name, (n, law) in STUDIES.items():
        x = np.sort(np.random.default_rng(0).uniform(size=n))
        y, truth = law(x).rvs((repeats, n), random_state=1), law(at).ppf(LEVELS[:, None])[:, None]
        theirs = np.nan
        if name != "Cauchy" and installed(R("", "qgam")):  # there it runs for minutes
            with contextlib.suppress(subprocess.CalledProcessError):
                found = run_r(_PEER, x=x, y=y[:peers], at=at, levels=LEVELS).reshape(peers, len(LEVELS), -1)
                theirs = np.sqrt(np.mean((found.swapaxes(0, 1) - truth) ** 2, axis=(1, 2)))
        for smoother in (js.SmoothingSpline(), js.PSpline(knots=16)):
            fit = js.fit(x, y, smoother, family=js.Quantile(LEVELS))
            curves, (lower, upper) = np.asarray(fit.predict(at)), fit.band(at)
            errors = np.sqrt(np.mean((curves - truth)[:, :peers] ** 2, axis=(1, 2)))
            shares, covered = law(at).cdf(curves), np.asarray((lower <= truth) & (truth <= upper))
            results = shares.mean((1, 2)), covered.mean((1, 2)), errors / theirs
            print(f"{name:<35}{type(smoother).__name__:<17}", *np.round(results, 3), flush=True)


def check_inverse(repeats: int, _: int) -> None:
    print("For three readings at each of eight standards: the coverage of a 95% band, and of `inverse`.")
    rng, x, at = np.random.default_rng(0), np.repeat(np.linspace(0, 1, 8), 3), np.linspace(0.05, 0.95, 19)
    for name, curve in {
        "saturating": lambda x: x / (0.3 + x),
        "logistic": stats.logistic(0.5, 0.1).cdf,
    }.items():
        fit = js.fit(x, curve(x) + 0.03 * rng.normal(size=(repeats, len(x))), js.PSpline(shape="increasing"))
        (lower, upper), truth = fit.band(at), curve(at)
        found = [fit[i].inverse(truth + 0.03 * rng.normal(size=len(at))) for i in range(repeats)]
        held = [(own.lower <= at) & (at <= own.upper) for own in found]
        print(f"{name:<12}{np.mean((lower <= truth[None]) & (truth[None] <= upper)):.3f} {np.mean(held):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.centiles", description=__doc__)
    parser.add_argument("study", choices=["quantiles", "inverse"])
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--peers", type=int, default=20, help="how many of the data sets qgam fits too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    (check_inverse if arguments.study == "inverse" else check_quantiles)(arguments.repeats, arguments.peers)
