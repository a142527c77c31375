"""A penalised likelihood from dense matrices, SciPy's densities, and derivatives worked by hand."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import expit


def terms(family, y, eta, w):
    """The log-density, its slope, and the observed and the expected information."""
    name, mean = type(family).__name__, np.exp(eta)
    if name == "Poisson":
        return stats.poisson.logpmf(np.rint(w * y), w * mean), w * (y - mean), w * mean, w * mean
    if name == "Binomial":
        p = expit(eta)
        return stats.binom.logpmf(np.rint(w * y), w, p), w * (y - p), w * p * (1 - p), w * p * (1 - p)
    if name == "Gamma":
        a = w / float(family.scale)
        return stats.gamma.logpdf(y, a, scale=mean / a), a * (y / mean - 1), a * y / mean, a
    theta = float(family.theta)
    p = theta / (theta + mean)
    return (
        w * stats.nbinom.logpmf(y, theta, p),
        w * p * (y - mean),
        w * (y + theta) * p * (1 - p),
        w * mean * p,
    )


def draw(rng, name, eta, w):
    mean = np.exp(eta)
    if name == "binomial":
        return rng.binomial(w.astype(int), expit(eta)) / w
    if name == "gamma":
        return rng.gamma(3 * w, mean / (3 * w))
    return rng.poisson(w * mean) / w if name == "poisson" else 1.0 * rng.negative_binomial(3, 3 / (3 + mean))


class Dense(NamedTuple):
    eta: np.ndarray
    variances: np.ndarray  # of η, by the expected information
    leverage: np.ndarray
    log_likelihood: float
    score: float  # −2 log of Laplace's approximation, up to a constant


def dense_fit(family, basis, diagonal, y, w, offset=0.0):
    """For the penalty diag(diagonal)."""

    def loss(coef):
        with np.errstate(all="ignore"):
            return diagonal @ coef**2 - 2 * terms(family, y, basis @ coef + offset, w)[0].sum()

    def matrix(weights):
        return basis.T @ (weights[:, None] * basis) + np.diag(diagonal)

    coef = np.zeros(len(diagonal))
    for _ in range(200):
        density, slope, observed, expected = terms(family, y, basis @ coef + offset, w)
        step = np.linalg.solve(matrix(observed), basis.T @ slope - diagonal * coef)
        if np.abs(basis @ step).max() < 1e-10:
            break
        while not loss(coef + step) <= loss(coef) + 1e-7:
            step /= 2
        coef = coef + step
    variances = np.sum(basis * np.linalg.solve(matrix(expected), basis.T).T, axis=1)
    log_det = np.linalg.slogdet(matrix(observed))[1] - np.log(diagonal[diagonal > 0]).sum()
    return Dense(basis @ coef + offset, variances, expected * variances, density.sum(), loss(coef) + log_det)


def separated(basis, penalty, nullity):
    """The same model with a diagonal penalty."""
    values, vectors = np.linalg.eigh(np.asarray(penalty))
    return np.asarray(basis) @ vectors, np.where(np.arange(len(values)) < nullity, 0, values)
