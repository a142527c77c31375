"""How often bands cover the truth, and at what width, over simulated data sets."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsmooth as js
from benchmarks.harness import R, installed, run_r

SETS = 400
SMOOTHERS = {
    "SmoothingSpline": js.SmoothingSpline(),
    "PSpline": js.PSpline(),
    "LocalPolynomial": js.LocalPolynomial(),
}
SHARES = np.linspace(0, 1, 99)  # of the range of each set's x, where the bands are read
KINDS = ("pointwise", "simultaneous", "prediction")


def sine(x):
    return jnp.sin(2 * np.pi * x)


def bump(x):
    return x + 2 * jnp.exp(-((16 * (x - 0.5)) ** 2))


def uniform(*shape):
    """A design gives x and the points at which bands are read."""

    def design(rng):
        x = rng.uniform(size=shape)
        shares = SHARES if x.ndim == 1 else rng.uniform(size=(len(SHARES), shape[1]))
        return x, x.min(axis=0) + np.ptp(x, axis=0) * shares

    return design


def log_normal(rng):
    x = rng.lognormal(size=200)
    return x, np.quantile(x, 0.01 + 0.98 * SHARES)


def with_gap(rng):
    x = rng.uniform(0, 0.8, size=200)
    return x + 0.2 * (x > 0.4), 0.01 + 0.98 * SHARES


def eleven_curves(rng):
    x, points = np.linspace(0, 1, 12), np.linspace(0, 1, 9)
    return tuple(np.column_stack([np.tile(at, 11), np.repeat(np.arange(11), len(at))]) for at in (x, points))


def whole(smoother):
    return lambda x, y, grid, *options: js.fit(x, y, smoother).band(grid, *options)


def last_term(x, y, grid, *options):
    return js.fit(x, y, ADDITIVE).terms[2].band(grid[:, 2], *options)


def shared(x, y, grid, *options):
    fit = js.fit(x[:12, 0], y.reshape(11, 12), shared=True)
    return jnp.array(fit.band(grid[:9, 0], *options)).reshape(2, -1)


def three_terms(strength):
    return lambda x: sine(x[..., 0]) + bump(x[..., 1]) + strength * jnp.cos(3 * np.pi * x[..., 2])


ADDITIVE = js.Additive([js.PSpline()] * 3)
THREE = "y ~ s(X1, k = 20) + s(X2, k = 20) + s(X3, k = 20)"
CURVES = {name: whole(smoother) for name, smoother in SMOOTHERS.items()}
SPLINES = dict(list(CURVES.items())[:2])


class Row(NamedTuple):
    truth: Callable = sine
    design: Callable = uniform(200)
    noise: Callable | float | None = None  # the s.d. at x; by default 0.4 times the curve's s.d.
    deriv: int = 0
    ours: dict = CURVES
    formula: str = "y ~ s(X1, k = min(32, nrow(data) - 1))"
    term: bool = False  # whether the band is for the third term alone
    curves: int = 1  # that the points lie on
    sets: int = SETS


ROWS = {
    "sine": Row(),
    "wave": Row(lambda x: jnp.sin(12 * (x + 0.2)) / (x + 0.2)),
    "bump": Row(bump),
    "rising noise": Row(noise=lambda x: 0.4 * 0.5**0.5 * (1 + 9 * x) / 5.5),
    "slope of sine": Row(deriv=1),
    **{
        f"n = {n}, noise {sd}": Row(design=uniform(n), noise=sd, ours=SPLINES)
        for n in (10, 20)
        for sd in (0.05, 0.4)
    },
    "n = 5,000": Row(bump, uniform(5000), ours=SPLINES, sets=200),
    "log-normal x": Row(lambda x: jnp.sin(2 * jnp.log(x)), log_normal, 0.3),
    "a gap": Row(design=with_gap),
    "periodic": Row(
        lambda x: jnp.exp(sine(x)),
        ours={"PSpline": whole(js.PSpline(period=1))},
        formula='y ~ s(X1, bs = "cc", k = 32), knots = list(X1 = 0:1)',
    ),
    "adaptive": Row(
        bump,
        ours={"AdaptiveSpline": whole(js.AdaptiveSpline())},
        formula='y ~ s(X1, bs = "ad")',
        sets=200,
    ),
    "shared": Row(
        lambda x: sine(x[..., 0] + x[..., 1] / 11),
        eleven_curves,
        0.3,
        ours={"SmoothingSpline": shared},
        formula="y ~ factor(X2) + s(X1, by = factor(X2), id = 1, k = 10)",
        curves=11,
        sets=200,
    ),
    "surface": Row(
        lambda x: sine(x[..., 0]) * jnp.cos(3 * x[..., 1]),
        uniform(400, 2),
        0.3,
        ours={"Tensor": whole(js.Tensor([js.PSpline(knots=6)] * 2))},
        formula="y ~ te(X1, X2, k = 8)",
        sets=200,
    ),
    "additive": Row(
        three_terms(1), uniform(400, 3), 0.5, ours={"Additive": whole(ADDITIVE)}, formula=THREE, sets=200
    ),
    **{
        f"a {name} term": Row(
            three_terms(strength), uniform(400, 3), 0.5, 0, {"Additive": last_term}, THREE, True, sets=200
        )
        for name, strength in (("strong", 1), ("weak", 0.1))
    },
}

# The simultaneous band is drawn from the posterior of the coefficients, as mgcv's users build one.
MGCV = """
suppressMessages(library(mgcv)); set.seed(1)
out <- sapply(seq_len(ncol(y)), function(j) {{
  data <- data.frame(matrix(at[, j], nrow(y)), X0 = 0, y = y[, j]); p <- ncol(data) - 2
  new <- data.frame(matrix(grid[, j], ncol = p)); names(data)[1:p] <- names(new) <- paste0("X", 1:p)
  fit <- gam({row.formula}, data = data, method = "REML")
  rows <- function(shift) predict(fit, transform(new, X1 = X1 + shift), type = "lpmatrix")
  B <- if ({row.deriv}) (rows(1e-5) - rows(-1e-5)) / 2e-5 else rows(0)
  if ({row.term:d}) B[, !grepl("X3", colnames(B))] <- 0
  se <- sqrt(rowSums(B %*% fit$Vp * B)); new <- sqrt(se^2 + fit$sig2)
  errors <- abs(B %*% t(rmvn(1000, 0 * coef(fit), fit$Vp))) / se
  worst <- apply(matrix(errors, nrow(B) / {row.curves}), 2, max)
  half <- cbind(1.96 * se, quantile(worst, 0.95) * se, 1.96 * new)
  drop(B %*% coef(fit)) + half[, c(1, 1, 2, 2, 3, 3)] * rep(c(-1, 1), each = nrow(B))
}})
"""


@cache
def mapped_bands(band: Callable, deriv: int, count: int) -> Callable:
    def bands(data):
        return jnp.array([band(*data, deriv, 0.95, kind) for kind in KINDS[:count]])

    return jax.jit(lambda *data: jax.lax.map(bands, data, batch_size=20))


def report(name: str, row: Row, bands: np.ndarray, truth: np.ndarray, new: np.ndarray) -> None:
    def covered(kind, values):
        return (bands[:, kind, 0] <= values) & (values <= bands[:, kind, 1])

    def with_worst_third(hits):
        return f"{hits.mean():.3f} ({min(part.mean() for part in np.split(hits, 3, axis=1)):.2f})"

    lower, upper = bands[:, 0, 0], bands[:, 0, 1]
    score = np.mean(upper - lower + 40 * (np.maximum(lower - truth, 0) + np.maximum(truth - upper, 0)))
    everywhere = covered(1, truth).reshape(row.sets * row.curves, -1).all(axis=1).mean()
    prediction = "" if row.deriv or row.term else with_worst_third(covered(2, new))
    pointwise = with_worst_third(covered(0, truth))
    print(f"  {name:<17}{pointwise}{score:>8.3f}{everywhere:>14.3f}  {prediction}", flush=True)


def simulate(row: Row, with_mgcv: bool) -> None:
    rng = np.random.default_rng(0)
    x, grid = map(np.array, zip(*(row.design(rng) for _ in range(row.sets)), strict=True))

    def observed(at):
        mean, sd = np.asarray(row.truth(at)), row.noise or 0.4 * np.std(row.truth(SHARES))
        return mean + (sd(at) if callable(sd) else sd) * rng.normal(size=mean.shape)

    y, new = observed(x), observed(grid)
    truth = np.asarray(jnp.vectorize(jax.grad(row.truth))(grid) if row.deriv else row.truth(grid))
    if row.term:  # it sums to 0 over the data
        truth = np.asarray(row.truth(grid * [0, 0, 1]) - row.truth(x * [0, 0, 1]).mean(axis=1, keepdims=True))
    for name, band in row.ours.items():
        bands = mapped_bands(band, row.deriv, 2 if row.deriv or row.term else 3)(x, y, grid)
        report(name, row, np.asarray(bands), truth, new)
    if with_mgcv:
        at, points = (np.moveaxis(a, 1, -1).reshape(row.sets, -1) for a in (x, grid))
        bands = run_r(MGCV.format(row=row), at=at, y=y, grid=points)
        report("mgcv", row, bands.reshape(row.sets, 3, 2, -1), truth, new)


def run(peers: bool) -> None:
    print("Level 0.95. In brackets is the coverage in the worst third of the points.")
    with_mgcv = peers and installed(R("", "mgcv"))
    for title, row in ROWS.items():
        print(f"\n{title:<19}{'pointwise':<12}   score  simultaneous  prediction")
        simulate(row, with_mgcv)
