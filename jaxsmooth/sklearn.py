"""The smoothers as a scikit-learn regressor."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxsmooth.errors.ar1 import AR1
from jaxsmooth.errors.options import require_one_level
from jaxsmooth.inputs.frames import factor_columns, has_times, read_labelled, read_new_x
from jaxsmooth.inputs.labels import Labels, Variable
from jaxsmooth.inputs.settings import in_days, with_levels
from jaxsmooth.seam import Smoother
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.terms.additive import Additive
from jaxsmooth.smoothers.terms.factor import Factor
from jaxsmooth.smoothers.terms.linear import Linear
from jaxsmooth.smoothers.terms.random import Random
from jaxsmooth.support.optional import load
from jaxsmooth.verbs.fit import DEFAULT, fit

if TYPE_CHECKING:
    from sklearn import base
    from sklearn.utils import validation
else:
    base, validation = (load(f"sklearn.{name}", extra="sklearn") for name in ("base", "utils.validation"))

_FEWEST_TO_BEND = 4  # distinct values in a column
_MOST_FIXED_LEVELS = 200


class SmoothingRegressor(base.RegressorMixin, base.BaseEstimator):
    """`jaxsmooth.fit` for pipelines and searches.

    By default one feature gets a smoothing spline, and several an additive model. In that model a
    feature with under four distinct values is linear. One that is constant, or a linear function of
    earlier ones, like the last column of a one-hot code, is left out. A frame's column of text, categories
    or booleans is a `Factor`. If it has over 200 levels, or earlier features determine some of their
    effects, it is `Random`.

    Args:
        smoother: Any smoother. A search can set its fields, as in `smoother__lam`.
        errors: As for `jaxsmooth.fit`. A `column` counts among all the features.
        family: As for `jaxsmooth.fit`.
        criterion: As for `jaxsmooth.fit`.
        search: As for `jaxsmooth.fit`.
        df: As for `jaxsmooth.fit`.

    Attributes:
        fit_ (Fit): The result, with its bands and plots.
        columns_ (numpy.ndarray): The features that it uses.
    """

    def __init__(
        self,
        smoother: Smoother | None = None,
        *,
        errors: Any = None,
        family: Any = None,
        criterion: Any = None,
        search: Any = None,
        df: Any = None,
    ) -> None:
        self.smoother, self.errors, self.family = smoother, errors, family
        self.criterion, self.search, self.df = criterion, search, df

    def set_params(self, **params: Any) -> Self:
        """Smoothers and error models are immutable, so setting `smoother__lam` makes a changed copy."""
        nested = {key: params.pop(key) for key in list(params) if key.startswith(("smoother__", "errors__"))}
        super().set_params(**params)
        for owner, default in {"smoother": DEFAULT, "errors": AR1()}.items():
            if fields := {k.removeprefix(f"{owner}__"): v for k, v in nested.items() if k.startswith(owner)}:
                setattr(self, owner, replace(getattr(self, owner) or default, **fields))  # type: ignore[type-var]
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None, sigma: Any = None, offset: Any = None) -> Self:
        """Fit to X of shape (n, features). `sample_weight` holds inverse variances, not frequencies.

        In its place, `sigma` gives the known s.d. of each error. `offset` suits a `family`.
        """
        require_one_level(self.family)
        labels, factors = Labels(), factor_columns(X)
        if factors or has_times(X):
            kinds = Additive([Factor() if j in factors else Linear() for j in range(X.shape[1])])
            labels, numbers, _, _ = read_labelled(X, None, kinds if self.smoother is None else self.smoother)
            validation.validate_data(self, X, y, skip_check_array=True)
            X, y = validation.check_X_y(
                numbers.reshape(len(X), -1), y, dtype=float, y_numeric=True, ensure_min_samples=2
            )
        else:
            X, y = validation.validate_data(self, X, y, dtype=float, y_numeric=True, ensure_min_samples=2)
        weights = None if sample_weight is None else np.asarray(sample_weight, float)
        if weights is not None and weights.shape != y.shape:
            raise ValueError(
                f"`sample_weight` has shape {weights.shape}. Give one for each of {len(y)} rows."
            )
        if weights is not None and not weights.any():
            raise ValueError("Every `sample_weight` is zero. Give some rows a positive weight.")
        smoother, errors, self.columns_ = self.smoother, self.errors, np.arange(X.shape[1])
        if smoother is None:
            smoother, self.columns_ = _default_model(X if weights is None else X[weights != 0], labels)
            errors = _renumbered(errors, self.columns_.tolist())
        smoother, errors = with_levels(labels.of_columns(self.columns_), smoother, errors)
        smoother, search, errors = in_days(labels.of_columns(self.columns_), smoother, self.search, errors)
        options = {"errors": errors, "criterion": self.criterion, "search": search, "df": self.df}
        found = fit(
            X[:, self.columns_],
            y,
            smoother,
            weights=weights,
            sigma=sigma,
            family=self.family,
            offset=offset,
            **options,
        )
        if not labels.x and hasattr(self, "feature_names_in_"):
            labels = Labels(tuple(Variable(name) for name in self.feature_names_in_))
        self._labels, self.fit_ = labels, replace(found, labels=labels.of_columns(self.columns_))
        return self

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The fitted function at each row of X. Under a family it is the mean, at this offset or at 0."""
        validation.check_is_fitted(self)
        if factor_columns(X) or has_times(X) or self._labels != self._labels.in_days:
            validation.validate_data(self, X, reset=False, skip_check_array=True)
            X = validation.check_array(read_new_x(X, self._labels, True, "X"))
        else:
            X = validation.validate_data(self, X, dtype=float, reset=False)
        return np.array(self.fit_.in_days.predict(X[:, self.columns_], offset=offset)).ravel()


def _renumbered(errors: Any, columns: list[int]) -> Any:
    """The error model, with any `column` counted among the features that are used."""
    if isinstance(errors, list | tuple):
        return [_renumbered(model, columns) for model in errors]
    if (column := getattr(errors, "column", None)) is None:
        return errors
    if column not in columns:
        raise ValueError(f"`column` is {column}. Give one of the features that are used: {columns}.")
    return replace(errors, column=columns.index(column) if len(columns) > 1 else None)


def _default_model(X: np.ndarray, labels: Labels) -> tuple[Smoother, np.ndarray]:
    """A smoother that these rows determine, and its columns."""
    rows = np.unique(X, axis=0)
    basis = np.full((len(rows), 1), len(rows) ** -0.5)
    terms: dict[int, Any] = {}
    for j, column in enumerate(rows.T):
        count = len(labels.variable(j).levels or ())
        own = (
            1.0 * (column[:, None] == np.arange(1, count))
            if 0 < count <= _MOST_FIXED_LEVELS
            else column[:, None]
        )
        if (
            count <= _MOST_FIXED_LEVELS
            and (wider := _extended(basis, own - own[:1])) is not None
            and count != 1
        ):
            basis, terms[j] = wider, Factor(count) if count else Linear()
        elif count > 1:
            terms[j] = Random(count)
    numbers = [j for j, term in terms.items() if isinstance(term, Linear)]
    if len(numbers) == len(terms) <= 1:
        return DEFAULT, np.array(numbers or [0])
    bends = [
        j for j in numbers if len(np.unique(rows[:, j])) >= _FEWEST_TO_BEND and len(rows) > basis.shape[1]
    ]
    spline = PSpline() if len(rows) >= 100 * len(bends) else PSpline(knots=10)
    return Additive([spline if j in bends else term for j, term in terms.items()]), np.array(list(terms))


def _extended(basis: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
    """An orthonormal basis with those columns too, unless one is a linear function of the others."""
    for column in columns.T:
        rest = column - basis @ (basis.T @ column)
        rest -= basis @ (basis.T @ rest)  # once more, to remove what rounding left
        if not np.linalg.norm(rest) > 1e-5 * np.linalg.norm(column):
            return None
        basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
    return basis
