"""Whole scripts in fresh processes, imports and compilation included, beside the same work in R's mgcv."""

import os
import subprocess
import sys
import time

from benchmarks.harness import R, installed

PYTHON = """
import numpy as np, jaxsmooth as js
rng = np.random.default_rng(0)
def data(n, *columns):
    x = rng.uniform(size=(n, *columns))
    return x, np.sin(8 * x).reshape(n, -1).sum(1) + rng.normal(size=n)
def show(fit):
    assert fit.converged
    print(fit), fit.plot()
"""
MGCV = """
suppressMessages(library(mgcv)); pdf(NULL); set.seed(0)
data <- function(n, p = 1) {
  x <- matrix(runif(n * p), n); data.frame(x = x, y = rowSums(sin(8 * x)) + rnorm(n))
}
show <- function(fit) { print(summary(fit)); plot(fit, residuals = TRUE) }
"""
SCRIPTS = {
    "The motorcycle data, with a plot": (
        "show(js.fit(*js.datasets.mcycle()))",
        "show(gam(accel ~ s(times, k = 34), data = MASS::mcycle, method = 'REML'))",
    ),
    "Five sizes, 40 to 7,000, with plots": (
        "for n in (40, 300, 900, 2500, 7000): show(js.fit(*data(n)))",
        "for (n in c(40, 300, 900, 2500, 7000)) "
        "show(gam(y ~ s(x, bs = 'cr', k = 34), data = data(n), method = 'REML'))",
    ),
    "Local linear by CV, n = 2,000, with a plot": (
        "show(js.fit(*data(2000), js.LocalPolynomial(), criterion='cv'))",
        None,
    ),
    "Additive, three terms, with a plot": (
        "show(js.fit(*data(1000, 3), js.Additive([js.PSpline(knots=16)] * 3)))",
        "show(gam(y ~ s(x.1, k = 20) + s(x.2, k = 20) + s(x.3, k = 20), data = data(1000, 3), "
        "method = 'REML'))",
    ),
    "A formula, with its summary and plot": (
        "fit = js.gam('weight ~ s(day, by=diet) + diet + re(chick)', js.datasets.chicks())\n"
        "repr(fit.summary()); fit.plot()[0].figure.canvas.draw()",
        "show(gam(weight ~ s(Time, by = Diet) + Diet + s(Chick, bs = 're'), method = 'REML', "
        "data = transform(ChickWeight, Chick = factor(Chick, ordered = FALSE))))",
    ),
    "Poisson counts, with a plot": (
        "x, y = data(1000); show(js.fit(x, rng.poisson(np.exp(np.sin(8 * x))), family='poisson'))",
        "d <- data(1000); d$y <- rpois(1000, exp(sin(8 * d$x)))\n"
        "show(gam(y ~ s(x, k = 34), data = d, family = poisson, method = 'REML'))",
    ),
    "A Poisson formula, with its summary and plot": (
        "fit = js.gam('weight ~ s(day, knots=4) + diet + re(chick)', js.datasets.chicks(), "
        "family='poisson')\n"
        "repr(fit.summary()); fit.plot()[0].figure.canvas.draw()",
        "show(gam(weight ~ s(Time, k = 8) + Diet + s(Chick, bs = 're'), family = poisson, method = 'REML', "
        "data = transform(ChickWeight, Chick = factor(Chick, ordered = FALSE))))",
    ),
    "1,000 curves of 500, with gaps": (
        "x, y = data(500); y = y + rng.normal(size=(1000, 500))\n"
        "y[rng.uniform(size=y.shape) < 0.1] = np.nan\n"
        "assert np.isfinite(js.fit(x, y, js.PSpline(knots=30)).fitted).all()",
        "d <- data(500); for (i in 1:1000) gam(y ~ s(x, bs = 'cr', k = 34), method = 'REML', "
        "data = transform(d, y = y + rnorm(500))[runif(500) > 0.1, ])",
    ),
    "PSpline, n = 10⁶": (
        "assert np.isfinite(js.fit(*data(10**6), js.PSpline(knots=30)).fitted).all()",
        "fitted(bam(y ~ s(x, bs = 'cr', k = 34), data = data(1e6), discrete = TRUE))",
    ),
}


def seconds(*command: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    start = time.perf_counter()
    subprocess.run(command, env=environment | {"MPLBACKEND": "Agg"}, check=True, capture_output=True)
    return f"{time.perf_counter() - start:>9.1f} s"


def run(peers: bool) -> None:
    print(f"\n{'A whole script':<46}{'jaxsmooth':>11}{'mgcv':>11}")
    peers = peers and installed(R("", "mgcv"))
    for title, (ours, theirs) in SCRIPTS.items():
        peer = seconds("Rscript", "-e", MGCV + theirs) if peers and theirs else ""
        print(f"  {title:<44}{seconds(sys.executable, '-c', PYTHON + ours)}{peer}", flush=True)
