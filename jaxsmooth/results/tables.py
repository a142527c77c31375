"""Results as pandas frames."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxsmooth.families.quantile import Quantile
from jaxsmooth.families.standard import Gamma
from jaxsmooth.inputs.dates import NUMBERS, from_days, is_pandas
from jaxsmooth.inputs.frames import read_new_x
from jaxsmooth.inputs.labels import Labels
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.terms import gap_of
from jaxsmooth.status import Status
from jaxsmooth.support.checks import require_name
from jaxsmooth.support.derivatives import slopes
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
    rows = fit.labels.encoder.data if x_new is None and fit.labels.encoder else x_new
    return frame if fit.status.ndim else _indexed(frame, rows)


def _indexed(frame: Any, like: Any) -> Any:
    is_alike = is_pandas(like, "Series", "DataFrame") and len(like) == len(frame)
    return frame.set_axis(like.index) if is_alike else frame


def difference_frame(fit: Fit, x_a: Any, x_b: Any, level: float, kind: str, exclude: Any, scale: str) -> Any:
    fit._require_single("difference")
    require_name(kind, "kind", ("pointwise", "simultaneous"))
    require_name(scale, "scale", ("response", "link"))
    part = fit._linear._without(exclude)
    gap, pair = gap_of(part), {"x_a": x_a, "x_b": x_b}
    estimate, *band = gap._with_band(pair, 0, level, kind)
    results = [np.ravel(own) for own in (estimate, gap.se(pair), *band)]  # type: ignore[arg-type]
    if fit.family is not None and scale == "response":
        results = _between_means(fit.family, gap.part, pair, results, level, kind)
    return _indexed(load("pandas", extra="pandas").DataFrame(dict(zip(_RESULTS, results, strict=True))), x_a)


def _between_means(family: Any, part: Fit, pair: dict, link: list, level: float, kind: str) -> list:
    """By the delta method. The errors of two predictors and of their difference give their covariance."""
    ends = [(*part.band(x, level=level, kind=kind), part.se(x)) for x in pair.values()]
    (low_a, high_a, se_a), (low_b, high_b, se_b) = ([np.ravel(own) for own in end] for end in ends)
    (mean_a, a), (mean_b, b) = (
        map(np.asarray, slopes(family.mean, middle, 1))
        for middle in ((low_a + high_a) / 2, (low_b + high_b) / 2)
    )

    def combined(first: Any, second: Any, apart: Any) -> np.ndarray:
        return np.sqrt(np.maximum((a - b) * (a * first**2 - b * second**2) + a * b * apart**2, 0))

    estimate, margin = mean_a - mean_b, combined(high_a - low_a, high_b - low_b, link[3] - link[2]) / 2
    most = np.ptp(np.asarray(family.mean(np.array([-np.inf, np.inf]))))
    return [
        estimate,
        combined(se_a, se_b, link[1]),
        *np.clip([estimate - margin, estimate + margin], -most, most),
    ]


def new_table(rows: Sequence[tuple], columns: list[str], index: str | None = None) -> Any:
    """A frame that prints well, from rows that start with their names."""
    table = load("jaxsmooth.results.readable", extra="pandas")
    names = table.pandas.Index([row[0] for row in rows], name=index)
    return table.Table(np.array([row[1:] for row in rows], float).reshape(-1, len(columns)), names, columns)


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
    for name, values in _given_columns(labels, x_new, x).items():
        rows = np.tile(np.arange(len(x)), len(curves))
        columns[f"x_{name}" if name in (key, *_RESULTS) else name] = values.array.take(rows)
    return pandas.DataFrame(columns | found)


def _given_columns(labels: Labels, x_new: Any, x: np.ndarray) -> dict[str, Any]:
    """The points as the user would give them, with dates and labels."""
    pandas, encoder = load("pandas", extra="pandas"), labels.encoder
    if encoder is not None and (found := (encoder.data,) if x_new is None else encoder.table(x_new, "x_new")):
        return {name: found[0][name] for name in encoder.columns}
    columns = {}
    for j, name in enumerate(labels.x_names(x.shape[1])):
        variable = labels.variable(j)
        column = pandas.Index(x[:, j] if variable.kind == NUMBERS else from_days(x[:, j], variable.kind))
        if variable.zone is not None:
            column = column.tz_localize("UTC").tz_convert(variable.zone)
        if variable.levels is not None:
            codes = np.nan_to_num(x[:, j], nan=-1).astype(int)
            column = pandas.Index(pandas.Categorical.from_codes(codes, variable.levels))
        columns[name] = column
    return columns


def noise_columns(fits: Any) -> dict[str, np.ndarray]:
    """For each curve of a batch or of some groups: σ̂, or what takes its place under a family."""
    if (family := fits.family) is None:
        return {"sigma": np.sqrt(fits.sigma2)}
    found = family.parameters | {name: getattr(fits, name) for name in family._columns}
    return {name: np.asarray(values) for name, values in found.items()}


def groups_frame(fits: Any, name: str) -> Any:
    pandas = load("pandas", extra="pandas")
    columns = {"n": np.asarray(fits.n), "df": np.asarray(fits.df)} | noise_columns(fits)
    columns["at_bound"] = np.asarray(fits.at_bound)
    status = [Status(code).name for code in np.asarray(fits.status)]
    index = pandas.Index(fits.labels, name=name, tupleize_cols=False)
    return pandas.DataFrame(columns | {"status": status}, index)


def compare(fits: Iterable[Fit] | Mapping[Any, Fit]) -> Any:
    """A pandas frame of `df`, `cv`, `gcv`, `sigma` (σ̂) and `aic`, with a row for each fit.

    If any has a family, the columns are `df`, `deviance`, `dispersion` and `aic`. Only `aic` compares
    one family with another.

    Args:
        fits: A list of fits, or a dictionary that names them. They may use different predictors.

    Raises:
        ValueError: Unless all have the same y and weights in the same rows. Their scores would not compare.
    """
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
    names = fits if isinstance(fits, Mapping) else map(_describe, listed)
    if any(fit.family is not None for fit in listed):
        return _compare_families(names, listed)
    rows = [
        (name, f.df, f.cv, f.gcv, np.sqrt(f.sigma2), f.aic) for name, f in zip(names, listed, strict=True)
    ]
    return new_table(rows, ["df", "cv", "gcv", "sigma", "aic"])


def _describe(fit: Fit) -> str:
    model = str(fit.labels) if fit.labels.encoder else f"{type(fit.smoother).__name__}, {fit.method}"
    return model if fit.family is None else f"{type(fit.family).__name__}: {model}"


def _compare_families(names: Iterable, fits: list[Any]) -> Any:
    if len({fit.family is None or fit.family.spacing(np.ones(1)) is None for fit in fits}) > 1:
        raise ValueError(
            "Some of these fits give y a probability and others a density, so their likelihoods do not "
            "compare. Keep counts and proportions apart from Gaussian and gamma fits."
        )
    if len({float(fit.family.level) if isinstance(fit.family, Quantile) else None for fit in fits}) > 1:
        raise ValueError("A quantile compares only with others of its level. Give fits of one level.")
    is_weighted = not np.isin(fits[0].weights, (0, 1)).all()
    if is_weighted and len({type(fit.family) for fit in fits} - {type(None), Gamma}) > 1:
        raise ValueError(
            "A weight means something else in each of these families, so their likelihoods do not compare. "
            "Give counts, with any exposure as an `offset`."
        )
    rows = [
        (name, f.df, f.deviance, getattr(f, "dispersion", f.sigma2), f.aic)
        for name, f in zip(names, fits, strict=True)
    ]
    return new_table(rows, ["df", "deviance", "dispersion", "aic"])


def _observations(fit: Fit) -> np.ndarray:
    """y and the weights of the rows that count, in an order of their own."""
    y, weights = np.asarray(fit.layout.restore(fit._given[0], unknown=0)), np.asarray(fit.weights)
    return np.sort((y + 1j * weights)[weights > 0])
