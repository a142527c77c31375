"""Tests that a term is absent (Wood, Biometrika 100, 2013: pages 221–228 and 1005–1010), in NumPy.

Everything is in the engine's unknowns, in which the penalty is diagonal. The first K are dense. Any
others are q effects for each level of one factor, term after term.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads each of its modules when that is first used

_MOST_EIGENVALUES = 1024  # more eliminated effects than this are tested by two moments


class Test(NamedTuple):
    statistic: float  # about 1 if the term is absent
    p: float


class Estimates(NamedTuple):
    theta: Any
    whitener: Any  # a root of (BᵀWB + P)⁻¹: K columns, then q that hold every level's own
    sums: Any  # BᵀWB: its dense `matrix`, its `product` with a matrix, and any `border`
    penalties: Any  # (J, unknowns): the diagonal of each, with its λ
    anchors: Any  # what each function gives to the intercept
    dfs: Any  # each unknown's share
    traces: Any  # tr VPᵢ and tr VPᵢVPⱼ, where V is that inverse and each penalty has its λ
    sigma2: Any
    freedom: Any  # of σ̂²


class Tests:
    def __init__(self, estimates: Estimates, random: np.ndarray, estimated: np.ndarray) -> None:
        """The masks say which penalties are those of random effects, and which of those were tuned."""
        self.theta, whitener, self.sums, penalties, self.anchors, self.dfs, traces, self.sigma2, freedom = (
            estimates
        )
        self.freedom, self.size = float(freedom), len(self.sums.matrix)
        self.shared, self.local = whitener[:, : self.size], whitener[self.size :, self.size :]
        self.penalty, self.random = penalties.sum(axis=0), penalties[random].sum(axis=0)
        self.components = penalties[estimated]
        self.information = self._information(traces, penalties, estimated)
        # The df of the fit that is smoothed twice, the diagonal of 2F − F², allows for bias.
        dense, pull = self.shared[: self.size], self.shared.T @ (self.penalty[:, None] * self.shared)
        self.ranks = 1 - self.penalty[: self.size] * np.sum(dense @ pull * dense, axis=1)

    def _information(self, traces: Any, penalties: Any, estimated: np.ndarray) -> np.ndarray:
        """Twice REML's expected information, in the logs of the estimated variances and then of σ²."""
        first, second = traces
        noise = min(self.freedom, 1e12) + np.sum(self.dfs) - len(self.dfs) + np.sum(second)
        # The ridge takes a variance that is estimated as 0 to be known.
        own = np.diag(np.count_nonzero(penalties, axis=1) - 2 * first + 1e-6) + second
        crossed = (first - np.sum(second, axis=1))[estimated]
        return np.block([[own[np.ix_(estimated, estimated)], crossed[:, None]], [crossed, noise]])

    def wald(self, combinations: np.ndarray) -> tuple[np.ndarray, np.ndarray, Test, float]:
        """Some combinations of the dense unknowns: estimates, covariance, the test of all, and its df.

        A share of their variance may come from a few random effects, and the df is then Satterthwaite's.
        """
        estimate, root = combinations @ self.theta[: self.size], combinations @ self.shared[: self.size]
        sizes, count = np.linalg.norm(root, axis=1), len(root)
        axes, triangle = np.linalg.qr((root / sizes[:, None]).T)
        statistic = np.sum(np.linalg.solve(triangle.T, estimate / sizes) ** 2) / count / self.sigma2
        shares = self.components @ np.sum((self.shared @ axes) ** 2, axis=1) / count
        slope, freedom = np.append(shares, 1 - np.sum(shares)), self.freedom
        if len(shares):
            freedom = np.clip(1 / (slope @ np.linalg.solve(self.information, slope)), 1, freedom)
        p = scipy.special.fdtrc(count, min(freedom, 1e12), statistic)
        return estimate, self.sigma2 * root @ root.T, Test(statistic, p), freedom

    def smooth(self, own: slice) -> Test:
        """Wald's test of its values at the data, with their covariance cut to a fractional rank."""
        centring = np.vstack([-self.anchors[own], np.eye(own.stop - own.start)])
        kept = np.r_[0, own]
        gram = centring.T @ self.sums.matrix[np.ix_(kept, kept)] @ centring
        root = np.linalg.qr(self.shared[own].T).R.T
        values, vectors = (part[..., ::-1] for part in np.linalg.eigh(root.T @ gram @ root))
        usable = np.sum(values > 1e-14 * values[0])
        scores = np.append((self.theta[own] @ gram @ root @ vectors)[:usable] / values[:usable], 0)
        rank = np.clip(np.sum(self.ranks[own]), 1, usable)
        whole, part = int(rank), rank % 1
        scores /= np.sqrt(self.sigma2)
        statistic = np.sum(scores[:whole] ** 2) + part * scores[whole] ** 2
        # The last two scores mix, with a sign that is arbitrary.
        mixed = np.sqrt(2 * part * (1 - part)) * scores[whole - 1] * scores[whole]
        weights = np.append(np.ones(whole - 1), (1 + part + np.sqrt(1 - part**2) * np.array([1, -1])) / 2)
        tails = [tail(statistic + sign * mixed, weights, 1, self.freedom) for sign in (1, -1)]
        return Test(statistic / rank, sum(tails) / 2)

    def variance(self, own: slice, as_mgcv: bool = True) -> Test:
        """The test that a term whose every function is penalised has no variance.

        The statistic weighs the estimates by their precision, or else by mgcv's matrix. They differ only
        beside other random terms, and there mgcv's can miss a large effect that is nested in another.
        """
        others, theta = self.random.copy(), self.theta[own]
        others[own] = 0
        precision, diagonal, left, right = self._null_covariance(own, others)
        if own.start >= self.size and len(theta) > _MOST_EIGENVALUES:
            diagonal, left = precision * diagonal, precision[:, None] * left
            low_rank, inner = np.sum(left * right, axis=1), right.T @ left
            mean = np.sum(diagonal + low_rank)
            square = diagonal @ (diagonal + 2 * low_rank) + np.sum(inner * inner.T)
            statistic, weights, counts = precision @ theta**2, np.array([square / mean]), mean**2 / square
        else:
            rows = self.shared[own]
            metric = (
                self._metric(own, others)
                if as_mgcv
                else np.linalg.inv(np.diag(1 / precision) + rows @ rows.T)
            )
            values, vectors = np.linalg.eigh(np.diag(diagonal) + left @ right.T)
            root = vectors * np.sqrt(np.maximum(values, 0))
            statistic, weights, counts = theta @ metric @ theta, np.linalg.eigvalsh(root.T @ metric @ root), 1
        statistic, weights = statistic / self.sigma2, np.maximum(weights, 0)
        return Test(statistic / np.sum(weights * counts), tail(statistic, weights, counts, self.freedom))

    def _null_covariance(self, own: slice, others: np.ndarray) -> tuple[np.ndarray, ...]:
        """The effects' precision given the dense unknowns, and the d, A and B of diag(d) + ABᵀ.

        That is the covariance of the estimates if the term is absent and the `others` are random.
        """
        pulled, rows = self.sums.product(self.shared) + others[:, None] * self.shared, self.shared[own]
        spread = rows @ (self.shared.T @ pulled)
        if own.start < self.size:
            return np.full(len(rows), np.inf), np.zeros(len(rows)), rows, spread
        count, term = self.local.shape[1], (own.start - self.size) // len(rows)
        local, pulled, others = (
            part.reshape(count, len(rows), -1)
            for part in (self.local, pulled[self.size :], others[self.size :])
        )
        inverse = np.einsum("lk,jlk->jl", local[term], local)
        crossed = np.einsum("jl,jlk->lk", inverse, pulled)
        diagonal = np.einsum("il,ilj,jl->l", inverse, self.sums.border[..., self.size :], inverse)
        diagonal += np.sum(others[..., 0] * inverse**2, axis=0)
        return 1 / inverse[term], diagonal, np.hstack([rows, crossed]), np.hstack([spread + crossed, rows])

    def _metric(self, own: slice, others: np.ndarray) -> np.ndarray:
        index = np.arange(len(others))
        rest = np.setdiff1d(np.flatnonzero(others[: self.size] == 0), index[own])
        kept, count = np.append(rest, index[own]), len(rest)
        columns = self.sums.product(1.0 * (index[:, None] == kept[None]))
        random = columns[others > 0] / np.sqrt(others[others > 0, None])
        matrix = columns[kept] + random.T @ random + np.diag(self.penalty[kept])
        return matrix[count:, count:] - matrix[count:, :count] @ np.linalg.solve(
            matrix[:count, :count], matrix[:count, count:]
        )


def tail(statistic: float, weights: np.ndarray, counts: Any, freedom: float) -> float:
    """The chance that Σ weights × χ²(counts), over an independent χ²(freedom)/freedom, passes the statistic.

    The moment generating function is inverted along a ray from the saddle point, which keeps the relative
    accuracy of a tiny chance.
    """
    if not (np.isfinite(statistic) and np.max(weights) > 0):
        return 0.0 if statistic == np.inf else np.nan
    if statistic < 1e-20 * np.max(weights):
        return 1.0
    statistic, weights, freedom = statistic / np.max(weights), weights / np.max(weights), min(freedom, 1e12)

    def log_integrand(s: Any) -> Any:
        own = np.sum(counts * np.log(1 - 2 * np.multiply.outer(s, weights)), axis=-1)
        return -(own + freedom * scipy.special.log1p(2 * s * statistic / freedom)) / 2 - np.log(s)

    saddle = scipy.optimize.minimize_scalar(log_integrand, bounds=(0, 0.5), options={"xatol": 1e-12}).x
    # A ray that leans right damps the oscillation, but with many terms it must not pass near their poles.
    direction = np.exp(1j * np.arccos(min(0.5, 2 / np.sqrt(np.sum(counts * (weights > 0))))))
    width = min(0.1, 0.3 * np.sqrt(freedom / np.sum(counts * weights)))
    steps = direction * min(saddle, 0.5 - saddle) * np.exp(np.arange(-30, 50, width))
    integral = width * np.sum(np.exp(log_integrand(saddle + steps)) * steps).imag / np.pi
    return float(np.clip(integral, 0, 1))
