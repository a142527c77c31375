"""How often bands cover the truth, over simulated data sets."""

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


def sine(x):
    return jnp.sin(2 * np.pi * x)


class Row(NamedTuple):
    truth: Callable = sine
    n: int = 200
    noise: Callable | None = None  # the s.d. at x; by default 0.4 times the curve's s.d.
    deriv: int = 0

    def sd(self, x):
        return self.noise(x) if self.noise else 0.4 * np.std(self.truth(SHARES)) + 0 * x


ROWS = {
    "sine": Row(),
    "wave": Row(lambda x: jnp.sin(12 * (x + 0.2)) / (x + 0.2)),
    "bump": Row(lambda x: x + 2 * jnp.exp(-((16 * (x - 0.5)) ** 2))),
    "rising noise": Row(noise=lambda x: 0.4 * 0.5**0.5 * (1 + 9 * x) / 5.5),
    "slope of sine": Row(deriv=1),
    **{
        f"n = {n}, noise {sd}": Row(n=n, noise=lambda x, sd=sd: sd + 0 * x)
        for n in (10, 20)
        for sd in (0.05, 0.4)
    },
}

# A Monte Carlo band from the posterior of the coefficients, as mgcv's users build one.
MGCV = """
suppressMessages(library(mgcv)); set.seed(1)
out <- sapply(seq_len(ncol(y)), function(j) {{
  fit <- gam(y ~ s(x, k = min(32, nrow(y) - 1)), data = list(x = at[, j], y = y[, j]), method = "REML")
  rows <- function(shift) predict(fit, list(x = grid[, j] + shift), type = "lpmatrix")
  B <- if ({deriv}) (rows(1e-5) - rows(-1e-5)) / 2e-5 else rows(0)
  se <- sqrt(rowSums(B %*% fit$Vp * B)); new <- sqrt(se^2 + fit$sig2)
  worst <- apply(abs(B %*% t(rmvn(1000, 0 * coef(fit), fit$Vp))) / se, 2, max)
  half <- cbind(1.96 * se, quantile(worst, 0.95) * se, 1.96 * new)
  drop(B %*% coef(fit)) + half[, c(1, 1, 2, 2, 3, 3)] * rep(c(-1, 1), each = nrow(B))
}})
"""


@cache
def mapped_bands(name: str, deriv: int) -> Callable:
    kinds = ["pointwise", "simultaneous", "prediction"][: 2 if deriv else 3]

    def bands(data):
        x, y, grid = data
        fit = js.fit(x, y, SMOOTHERS[name])
        return jnp.array([fit.band(grid, deriv, kind=kind) for kind in kinds])

    return jax.jit(lambda *data: jax.lax.map(bands, data, batch_size=20))


def report(name: str, row: Row, bands: np.ndarray, truth: np.ndarray, new: np.ndarray) -> None:
    def covered(kind, values):
        return (bands[:, kind, 0] <= values) & (values <= bands[:, kind, 1])

    def by_thirds(hits):
        return (
            f"{hits.mean():.3f} ("
            + " ".join(f"{part.mean():.2f}" for part in np.split(hits, 3, axis=1))
            + ")"
        )

    widths = np.median(np.mean(bands[:, :, 1] - bands[:, :, 0], axis=2), axis=0)
    prediction = "" if row.deriv else by_thirds(covered(2, new))
    print(
        f"  {name:<17}{by_thirds(covered(0, truth))}{widths[0]:>8.3f}"
        f"{covered(1, truth).all(axis=1).mean():>14.3f}{widths[1]:>8.3f}  {prediction}",
        flush=True,
    )


def run(peers: bool) -> None:
    print(f"{SETS} data sets a row, level 0.95. A width is the median over sets of its mean over x.")
    with_mgcv = peers and installed(R("", "mgcv"))
    for title, row in ROWS.items():
        print(f"\n{title:<19}{'pointwise (by thirds)':<22}   width  simultaneous   width  prediction")
        rng = np.random.default_rng(0)
        x = rng.uniform(size=(SETS, row.n))
        y = np.asarray(row.truth(x) + row.sd(x) * rng.normal(size=x.shape))
        grid = x.min(axis=1, keepdims=True) + np.ptp(x, axis=1, keepdims=True) * SHARES
        truth = np.asarray(jnp.vectorize(jax.grad(row.truth))(grid) if row.deriv else row.truth(grid))
        new = truth + row.sd(grid) * rng.normal(size=grid.shape)
        for name in list(SMOOTHERS)[: 2 if row.n < 50 else 3]:
            report(name, row, np.asarray(mapped_bands(name, row.deriv)(x, y, grid)), truth, new)
        if with_mgcv:
            bands = run_r(MGCV.format(deriv=row.deriv), at=x, y=y, grid=grid)
            report("mgcv", row, bands.reshape(SETS, 3, 2, -1), truth, new)
