"""Jobs for smoothers with several penalties. `python -m benchmarks.several` runs their simulations."""

import argparse
from functools import partial

import numpy as np
from scipy.linalg import null_space

import jaxsmooth as js
from benchmarks.harness import Job, Python, R, installed, run_r


def waves(n: int, terms: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Uniform columns, Σⱼ sin(2π(1 + j mod 3)xⱼ) with N(0, 1) noise, and that sum itself."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(n, terms))
    truth = np.sin(2 * np.pi * (1 + np.arange(terms) % 3) * x).sum(axis=1)
    return x, truth + rng.normal(size=n), truth


def additive(x, y):
    return js.fit(x, y, js.Additive([js.PSpline(knots=16)] * x.shape[1])).fitted


def additive_job(n: int, terms: int, title: str) -> Job:
    formula = " + ".join(f's(X{j + 1}, bs = "cr", k = 20)' for j in range(terms))
    bam = R(f"fitted(bam(y ~ {formula}, data = data.frame(x, y), discrete = TRUE, nthreads = 2))", "mgcv")
    return Job(title, partial(waves, n, terms), {"jaxsmooth": Python(additive), "mgcv bam": bam})


JOBS = {
    "additive-1e6": additive_job(10**6, 5, "Additive, n = 10⁶, 5 terms"),
    "additive-1e5": additive_job(10**5, 20, "Additive, n = 10⁵, 20 terms"),
}

_MGCV_LAMBDAS = """
library(mgcv)
size <- nrow(penalties)
out <- sapply(seq_len(ncol(y)), function(i) {
  count <- dim(bases)[3]
  names <- paste0("B", seq_len(count))
  data <- c(list(y = y[, i]), setNames(lapply(seq_len(count), function(j) t(bases[, , j, i])), names))
  given <- setNames(lapply(seq_len(count), function(j) list(penalties[, , j, i], rank = size - 1)), names)
  gam(reformulate(names, "y"), data = data, paraPen = given, method = "REML")$sp
})
"""


def mixed_problem(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Five correlated columns: a straight line, pure noise, and three terms of random shape and size."""
    rng = np.random.default_rng(seed)
    share = rng.uniform(0, 0.5)
    x = (1 - share) * rng.uniform(size=(200, 5)) + share * rng.uniform(size=(200, 1))
    shapes = [np.zeros_like, np.copy, np.square, lambda x: np.sin(6 * x), lambda x: np.sin(18 * x)]
    shapes += [lambda x: np.exp(-200 * (x - 0.4) ** 2)]
    kinds = [0, 1, *rng.integers(len(shapes), size=3)]
    y = sum(rng.uniform(0.3, 2) * shapes[kind](column) for kind, column in zip(kinds, x.T, strict=True))
    return x, y + np.exp(rng.uniform(-2.5, 0.7)) * rng.normal(size=len(x))


def compare_with_mgcv(seeds: range) -> None:
    """REML at our λ and at mgcv's, which is given the same basis and penalties."""
    smoother = js.Additive([js.PSpline(knots=16)] * 5)
    data = [mixed_problem(seed) for seed in seeds]
    fits = [js.fit(x, y, smoother) for x, y in data]
    bases, penalties = [], []
    for (x, _), fit in zip(data, fits, strict=True):
        for column, term in zip(x.T, fit.smoother.terms, strict=True):
            basis = np.asarray(js.basis.bspline(column, term.knots, term.bounds))
            centred = null_space(basis.sum(axis=0)[None])
            bases.append(basis @ centred)
            penalties.append(centred.T @ js.penalty.derivative(term.knots, term.bounds) @ centred)
    bases, penalties = (np.reshape(a, (len(fits), 5, -1, 19)) for a in (bases, penalties))
    lams = run_r(_MGCV_LAMBDAS, y=np.array([y for _, y in data]), bases=bases, penalties=penalties)
    excess = np.array(
        [fit.reml - js.reml(fit.problem, lam) for fit, lam in zip(fits, lams.reshape(-1, 5), strict=True)]
    )
    print(
        f"Additive, {len(fits)} problems: {sum(bool(fit.converged) for fit in fits)} converged; "
        f"REML is within 0.01 of mgcv's or better in {np.sum(excess < 0.01)}, "
        f"and better by more in {np.sum(excess < -0.01)}; the worst excess is {excess.max():.2g}"
    )


def compare_adaptive(repeats: int, peer: bool) -> None:
    """Mean squared error over σ², at n = 1,000 and noise s.d. 0.4 times the curve's."""
    x = (np.arange(1000) + 0.5) / 1000
    curves = {
        "Doppler": np.sqrt(x * (1 - x)) * np.sin(2.25 * np.pi / (x + 0.125)),
        "sine": np.sin(2 * np.pi * x),
    }
    for name, truth in curves.items():
        sigma = 0.4 * truth.std()
        y = truth + sigma * np.random.default_rng(0).normal(size=(repeats, len(x)))
        fitted = {
            "AdaptiveSpline": [js.fit(x, row, js.AdaptiveSpline()).fitted for row in y],
            "default": js.fit(x, y).fitted,
        }
        if peer:
            code = 'fitted(gam(y ~ s(x, bs = "ad", k = 120, m = 6), method = "REML"))'
            out = run_r(f"library(mgcv)\nout <- apply(y, 2, function(y) {code})", x=x, y=y)
            fitted["mgcv ad"] = out.reshape(y.shape)
        errors = (
            f"{tool} {np.mean((np.array(f) - truth) ** 2) / sigma**2:.4f}" for tool, f in fitted.items()
        )
        print(f"{name}, {repeats} repeats: {', '.join(errors)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.several", description=__doc__)
    parser.add_argument("study", choices=["additive", "adaptive"])
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--no-peers", action="store_true", help="leave mgcv out of the adaptive study")
    arguments, has_mgcv = parser.parse_args(), installed(R("", "mgcv"))
    if arguments.study == "adaptive":
        compare_adaptive(arguments.repeats, has_mgcv and not arguments.no_peers)
    elif has_mgcv:
        compare_with_mgcv(range(arguments.repeats))
    else:
        parser.error("this study needs mgcv in R")
