"""Results as pandas frames."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxsmooth.inputs.dates import NUMBERS, from_days, is_pandas
from jaxsmooth.inputs.frames import read_new_x
from jaxsmooth.results.fit import Fit
from jaxsmooth.status import Status
from jaxsmooth.support.optional import load

_RESULTS = ("estimate", "se", "lower", "upper")


def own_x(fit: Fit) -> np.ndarray:
    """The data's x as numbers, in the caller's row order. For a batch it is that of the first curve."""
    while fit.status.ndim:
        fit = fit[0]
    return np.asarray(fit.layout.restore(fit.problem.design.x, axis=0))


def fit_frame(fit: Fit, x_new: Any, options: tuple) -> Any:
    count = fit.status.size
    curves = fit.labels.y if len(fit.labels.y) == count else range(count)
    source = fit.in_days if x_new is None else fit
    frame = curves_frame(source, fit, x_new, options, "curve" if fit.status.ndim else None, curves)
    indexed = is_pandas(x_new, "Series", "DataFrame") and not fit.status.ndim
    return frame.set_axis(x_new.index) if indexed else frame


def curves_frame(source: Any, like: Fit, x_new: Any, options: tuple, key: str | None, curves: Any) -> Any:
    """A row for each of the source's curves and each point. `like` is a fit with the same variables."""
    pandas = load("pandas", extra="pandas")
    labels, matrix, deriv = like.labels, like._own_smoother.x_ndim == 2, options[0]
    x = own_x(like) if x_new is None else np.asarray(read_new_x(x_new, labels, matrix))
    points = x if x_new is None else x_new
    results = source.predict(points, deriv), source.se(points, deriv), *source.band(points, *options)
    found = {name: np.asarray(values).ravel() for name, values in zip(_RESULTS, results, strict=True)}
    x = x.reshape(-1, x.shape[-1] if matrix else 1)
    columns = {} if key is None else {key: pandas.Index(list(curves), tupleize_cols=False).repeat(len(x))}
    for j, name in enumerate(labels.x_names(x.shape[1])):
        variable, values = labels.variable(j), np.tile(x[:, j], len(curves))
        column: Any = values if variable.kind == NUMBERS else pandas.Index(from_days(values, variable.kind))
        if variable.zone is not None:
            column = column.tz_localize("UTC").tz_convert(variable.zone)
        columns[f"x_{name}" if name in (key, *_RESULTS) else name] = column
    return pandas.DataFrame(columns | found)


def groups_frame(fits: Any, name: str) -> Any:
    pandas = load("pandas", extra="pandas")
    columns = {"n": np.asarray(fits.n), "df": np.asarray(fits.df), "sigma": np.sqrt(fits.sigma2)}
    columns["at_bound"] = np.asarray(fits.at_bound)
    status = [Status(code).name for code in np.asarray(fits.status)]
    index = pandas.Index(fits.labels, name=name, tupleize_cols=False)
    return pandas.DataFrame(columns | {"status": status}, index)


def compare(fits: Iterable[Fit] | Mapping[Any, Fit]) -> Any:
    """A pandas frame of `df`, `cv`, `gcv` and `sigma` (σ̂), with a row for each fit.

    Args:
        fits: A list of fits, or a dictionary that names them. They may use different predictors.

    Raises:
        ValueError: Unless all have the same y and weights in the same rows. Their scores would not compare.
    """
    pandas = load("pandas", extra="pandas")
    if isinstance(fits, Fit):
        raise TypeError("`fits` is one fit. Give a list of fits, or a dictionary that names them.")
    listed = list(fits.values() if isinstance(fits, Mapping) else fits)
    if not listed:
        raise ValueError("`fits` is empty. Give a list of fits to the same data.")
    for i, fit in enumerate(listed):
        if not isinstance(fit, Fit) or fit.status.ndim:
            raise TypeError(f"Entry {i} of `fits` is not the Fit of one curve. From a batch, pick fit[i].")
        if not np.array_equal(_observations(fit), _observations(listed[0])):
            raise ValueError(
                f"Fits 0 and {i} (n = {listed[0].n} and {fit.n}) differ in y, weights or missing rows, so "
                "their scores do not compare. Drop incomplete rows first, and fit the rest alike."
            )
    described = (f"{type(fit.smoother).__name__}, {fit.method}" for fit in listed)
    names = fits if isinstance(fits, Mapping) else described
    rows = [[float(score) for score in (f.df, f.cv, f.gcv, np.sqrt(f.sigma2))] for f in listed]
    return pandas.DataFrame(rows, pandas.Index(list(names)), ["df", "cv", "gcv", "sigma"])


def _observations(fit: Fit) -> np.ndarray:
    """y and the weights of the rows that count, in an order of their own."""
    y, weights = np.asarray(fit.layout.restore(fit._given[0], unknown=0)), np.asarray(fit.weights)
    return np.sort((y + 1j * weights)[weights > 0])
