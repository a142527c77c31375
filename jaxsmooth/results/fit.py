"""The result of a fit. Everything but the chosen value is computed when it is read."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.core.read import at_rows, read, read_fitted
from jaxsmooth.errors import averages
from jaxsmooth.errors.model import Findings
from jaxsmooth.inference import bands
from jaxsmooth.inputs.arrays import is_traced, namespace
from jaxsmooth.inputs.labels import UNLABELLED, Labels
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.points import check_deriv
from jaxsmooth.results.predictions import Predictions
from jaxsmooth.results.text import summary
from jaxsmooth.results.views import Views
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.seam.either import on_own_side
from jaxsmooth.search import Choice, Method, Path, criteria
from jaxsmooth.status import Status
from jaxsmooth.support import checks
from jaxsmooth.support.hardware import beside
from jaxsmooth.support.text import value_range
from jaxsmooth.trees import pytree, static

T = TypeVar("T")


def lazy(compute: Callable[[Any], T]) -> T:
    """A `cached_property` that does not keep a traced result, which would outlive its trace."""

    @wraps(compute)
    def get(self: Any) -> T:
        result = self.__dict__[compute.__name__] if compute.__name__ in self.__dict__ else compute(self)
        if not is_traced(result):
            self.__dict__[compute.__name__] = result
        return result

    return property(get)  # type: ignore[return-value]


def lacking(why: str, name: str, remedy: str) -> Any:
    """In place of a result that has no meaning for a kind of fit."""

    def refuse(self: Any) -> NoReturn:
        raise AttributeError(f"{why}, so it has no `{name}`. {remedy}")

    return property(refuse)


def _score(score: criteria.Score) -> Array:
    return lazy(wraps(score)(lambda fit: fit._read(score)))


@pytree
class Fit(Predictions, Views):
    """A fitted curve, or a batch of them with the batch axes leading. It is an immutable pytree."""

    problem: Problem
    choice: Choice
    layout: Layout
    method: Method = static()
    findings: Findings = Findings()
    labels: Labels = static(default=UNLABELLED)
    known_fitted: Array | None = None  # at the core's rows

    @property
    def in_days(self) -> "Fit":
        """The same fit, taking days since 1970 for dates and codes for labels, as `grad` in x needs."""
        return self if self.labels == self.labels.in_days else replace(self, labels=self.labels.in_days)

    def _knowing(self, fitted: Array) -> "Fit":
        """As if `fitted` had been read. Unlike `known_fitted`, it leaves the pytree's structure alone."""
        self.__dict__["fitted"] = fitted
        return self

    def _read(self, function: Callable[..., Any], *arrays: Array, **more: Any) -> Any:
        checks.require_x64()
        return read(function, self.problem, self.choice.value, *arrays, **more)

    @property
    def _linear(self) -> "Fit":
        """The fit that is linear in its y. Under a family, it is that of the working response."""
        return self

    @property
    def _linear_problem(self) -> Problem:
        """A problem with the same model."""
        return self.problem

    @property
    def _shown(self) -> tuple[np.ndarray, str]:
        """The data to draw beside the curve, at the core's rows, and what to call them."""
        return np.asarray(self._given[0]), self.labels.y_name

    def _scale_lines(self) -> list[str]:
        """What its text says of the noise."""
        if self.problem.noise.known:
            return [f"χ²/(n−df) {value_range(self.rss / (self.n - self.df))}"]
        return [f"σ̂         {value_range(np.sqrt(self.sigma2))}"]

    @property
    def _given(self) -> tuple[Array, Array]:
        """y and the weights at the core's rows, where the problem may hold their means instead."""
        rows = self.findings.averages
        return (self.problem.y, self.problem.design.weights) if rows is None else (rows.y, rows.weights)

    def _read_columns(
        self, function: Callable[..., Any], *arrays: Array, options: tuple, **more: Any
    ) -> Array:
        """Read entries of L, whose last axis runs over the data, for the rows as they were given."""
        own = (self.findings.averages,)
        return self.layout.restore(
            self._read(_columns, *arrays, options=(function, options), own=own, **more), unknown=0
        )

    def _broadcast(self, leaf: Any) -> Array:
        """A leaf that the curves may share, with the batch's full shape."""
        shape = self.status.shape
        return beside(namespace(leaf).broadcast_to(leaf, shape + leaf.shape[len(shape) :]), self.status)

    @property
    def smoother(self) -> Any:
        """The smoother with its choices filled in. Pass it to `fit` to use them again."""
        return jax.tree.map(self._broadcast, self.problem.smoother).with_value(self.choice.value)

    @property
    def status(self) -> Array:
        """A `Status` code."""
        return self.choice.status

    @property
    def converged(self) -> Array:
        """Whether there is a fit, at the value that the search was looking for."""
        return (self.status < Status.NOT_CONVERGED) | (self.status == Status.MANY_SET_ASIDE)

    @property
    def at_bound(self) -> Array:
        """Whether the search ended at either end of its range."""
        return self.choice.at_bound

    @property
    def path(self) -> Path:
        """The values that the search scanned or stepped through, and their scores."""
        return self.choice.path

    @property
    def n(self) -> Array:
        """The number of observations with positive weight."""
        if (rows := self.findings.averages) is None:
            return self._broadcast(self.problem.n)
        return self._broadcast(namespace(rows).asarray(rows.weights).astype(bool).sum(axis=-1))

    @property
    def errors(self) -> Any:
        """The model of the errors, with its estimates filled in. None if they were assumed independent."""
        return jax.tree.map(self._broadcast, self.findings.errors)

    @property
    def family(self) -> Any:
        """None, for Gaussian errors."""
        return None

    @property
    def weights(self) -> Array:
        """Each row's weight in the fit: 0 if it is missing, and less than was given if `Robust` doubts it."""
        return self._broadcast(self.layout.restore(self._given[1], unknown=0))

    @property
    def set_aside(self) -> Array:
        """Whether `Robust` took over half of each row's weight."""
        kept = self.findings.kept
        return jnp.zeros_like(self.weights, bool) if kept is None else self.layout.restore(kept, -1, 1) < 0.5

    @lazy
    def _spread(self) -> bands.Spread:
        return self._read(bands.spread_of)

    @property
    def df(self) -> Array:
        """tr L. Each term of an additive model has its share, and the intercept takes the remaining 1."""
        return self._spread.curve_df

    @property
    def rss(self) -> Array:
        """Σ wᵢ(yᵢ − ŷᵢ)²."""
        return self._spread.rss

    @property
    def sigma2(self) -> Array:
        """RSS / (n − df), the noise variance at weight 1."""
        return self._spread.sigma2

    deviance = rss

    @property
    def aic(self) -> Array:
        """−2 × the Gaussian log-likelihood of the residuals + 2(df + 1). Under `sigma`, the 1 is left out.

        It is conditional on any random effects, which count by their df. It is NaN if rows were averaged.
        """
        spread, n, logs = self._spread, self.problem.n, self.problem.design.log_weights
        xp = namespace((spread, n))
        rss, df, n, logs = map(xp.asarray, (spread.rss, spread.df, n, logs))
        with np.errstate(divide="ignore"):
            misfit = rss if self.problem.noise.known else n * (1 + xp.log(rss / n)) + 2
        aic = misfit + n * np.log(2 * np.pi) - logs + 2 * df
        return beside(xp.where(n == xp.asarray(self.n), aic, np.nan), self.status)

    @lazy
    def _term_dfs(self) -> Array:
        return self._read(type(self.problem).term_dfs)  # type: ignore[attr-defined]

    gcv = _score(criteria.gcv)
    """RSS / (1 − df/n)²."""
    aicc = _score(criteria.aicc)
    """log(RSS/n) + 1 + 2(df + 1)/(n − df − 2)."""
    reml = _score(criteria.reml)
    """−2 × the restricted log-likelihood of a penalised smoother."""

    @lazy
    def cv(self) -> Array:
        """The sum of squared leave-one-out residuals. Rows that share their error are left out together."""
        rows = self.findings.averages
        return self._read(criteria.cv) if rows is None else self._read(averages.cv, own=(rows,))

    @lazy
    def fitted(self) -> Array:
        """ŷ in the caller's row order. A missing row gets the prediction at its x."""
        checks.require_x64()
        known = self.known_fitted
        return self.layout.restore(read_fitted(self.problem, self.choice.value) if known is None else known)

    @lazy
    def residuals(self) -> Array:
        """y − ŷ."""
        observed = self.layout.observed
        y = self.layout.restore(self._given[0]) if observed is None else observed
        xp = namespace((y, self.fitted))
        return jax.device_put(xp.subtract(xp.broadcast_to(y, self.fitted.shape), self.fitted))

    @lazy
    def leverage(self) -> Array:
        """The diagonal of L, which is 0 for a missing row."""
        return self._read_columns(at_rows, options=("leverage",))

    @lazy
    def coef(self) -> Array:
        """The coefficients of the basis functions, for a smoother that has them."""
        return self._read(_coef)

    @lazy
    def cov(self) -> Array:
        """The Bayesian covariance of `coef`, σ̂²(BᵀWB + P)⁻¹, for a smoother with a basis and a penalty."""
        if not hasattr(self._linear_problem, "covariance"):
            raise AttributeError(
                f"{type(self._own_smoother).__name__} has no `cov`. Use PSpline(), or fit.se."
            )
        count, remedy = self.coef.shape[-1], "Take each other term's, as fit.terms[0].cov, or use fit.se."
        checks.require_matrix_size(self.status.size * count, count, remedy)
        return self._read(_cov, own=(self._required_spread(),))

    @property
    def _own_smoother(self) -> Smoother:
        """The one whose variables the curve takes."""
        return self.problem.smoother

    def _require_single(self, method: str) -> None:
        if self.status.ndim:
            raise ValueError(f"`{method}` takes one curve here. Pick it from the batch with fit[i].")

    def _required_spread(self) -> bands.Spread:
        spread = self._spread
        if not is_traced(spread) and np.all(np.isnan(spread.sigma2)):
            raise ValueError(
                "This fit leaves no residual degrees of freedom, so σ² cannot be estimated. "
                "Smooth more, add data, or pass the known errors as `sigma`."
            )
        return spread

    def matrix(self, x_new: ArrayLike | None = None, deriv: int = 0) -> Array:
        """L, or the rows l(x) at new points, so that the estimate is `matrix @ y`."""
        size = self.layout.size
        if x_new is None:
            check_deriv(deriv, self._own_smoother)
            checks.require_matrix_size(self.status.size * size, size)
            return self.layout.restore(
                self._read_columns(_own_rows, options=(size, deriv), passes=size), axis=-2
            )
        points, layout, shape = self._points(x_new, deriv)
        checks.require_matrix_size(self.status.size * layout.size, size)
        rows = self._read_columns(
            type(self.problem).rows, points[: layout.size], options=(deriv,), passes=layout.size
        )
        return layout.restore(rows, axis=-2).reshape(*self.status.shape, *shape, size)

    def to_scipy(self) -> Any:
        """A spline as a `scipy.interpolate.PPoly` with the same values, for integrals and roots."""
        self._require_single("to_scipy")
        return on_own_side(lambda problem: problem.curve(self.choice.value).to_scipy(), self.problem)

    def __getitem__(self, index: Any) -> "Fit":
        """A curve of a batch, by its place or its column's name. A slice, places or a mask gives a batch.

        `fit[:, j]` picks along a later axis.
        """
        if not self.status.ndim:
            raise TypeError("This fit is one curve, not a batch, so it cannot be indexed.")
        axis = self.status.ndim - 1 if isinstance(index, str) else 0
        if isinstance(index, tuple) and 0 < len(index) <= self.status.ndim:
            if any(not isinstance(own, slice) or own != slice(None) for own in index[:-1]):
                raise IndexError("Index one axis at a time, as in fit[i][j] or fit[:, j].")
            axis, index = len(index) - 1, index[-1]
        count = self.status.shape[axis]
        index = self.labels.find(index) if isinstance(index, str) else np.arange(count)[index]
        if np.ndim(index) > 1 or not np.size(index):
            raise IndexError(
                "That picks no row of curves. Give a place, a slice, a list of places or a mask."
            )

        def pick(leaf: Array) -> Array:
            own = index if leaf.shape[axis] == count else slice(None) if np.ndim(index) else 0
            return leaf[(slice(None),) * axis + (own,)]

        labels = self.labels.of_curves(index) if axis == self.status.ndim - 1 else self.labels
        return replace(jax.tree.map(pick, self), labels=labels)

    def __repr__(self) -> str:
        return summary(self)


def _columns(problem: Problem, value: Array, rows: averages.Averages | None, *rest: Any) -> Array:
    *arrays, function, options = rest
    columns = function(problem, value, *arrays, *options)
    return columns if rows is None else rows.spread(columns)


def _coef(problem: Problem, value: Array) -> Array:
    return problem.curve(value).coef


def _cov(problem: Any, value: Array, spread: bands.Spread) -> Array:
    return spread.sigma2 * problem.covariance(value)


def _own_rows(problem: Problem, value: Array, size: int, deriv: int) -> Array:
    return problem.rows(value, problem.design.x[:size], deriv)
