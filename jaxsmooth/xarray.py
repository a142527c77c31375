"""Smooth an xarray `DataArray` along one dimension. By default each series gets its own λ."""

import threading
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from jaxsmooth.errors.options import read_family, require_one_level
from jaxsmooth.inputs.arrays import as_floats
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.tables import noise_columns
from jaxsmooth.seam import Smoother
from jaxsmooth.support.optional import load
from jaxsmooth.verbs.fit import DEFAULT, fit

# One fit uses every core, and Dask's threads would each compile the same program.
_ONE_AT_A_TIME = threading.Lock()
_OPTIONS = ("weights", "sigma", "errors", "family", "offset", "criterion", "search", "df", "shared")


def smooth(array: Any, dim: str, smoother: Smoother = DEFAULT, *, deriv: int = 0, **options: Any) -> Any:
    """The smoothed array, with the same dimensions and coordinates. Gaps are filled.

    A Dask-backed array stays lazy. A series with no data gives NaN.

    Args:
        array: A `DataArray`.
        dim: The dimension, or a coordinate along one dimension, whose values are x. They may be dates.
        smoother: As for `jaxsmooth.fit`.
        deriv: The order of the derivative, which is per day for dates.
        **options: Those of `jaxsmooth.fit`. `weights`, `sigma` and `offset` are `DataArray`s that broadcast
            against `array`, and the last two may be numbers. With `shared=True`, Dask holds all the series
            in one chunk.
    """

    def read(fitted: Fit, x: np.ndarray) -> Any:
        return fitted.predict(x, deriv) if deriv else fitted.fitted

    result = _apply(read, array, dim, smoother, options, None)
    result = result.transpose(*array.dims, ...).rename(array.name)
    return result.assign_attrs({} if deriv else array.attrs)  # a derivative has other units


def summarize(array: Any, dim: str, smoother: Smoother = DEFAULT, **options: Any) -> Any:
    """A `Dataset` of each series' tuned value (such as `lam`), `df` and `sigma`. Arguments: see `smooth`.

    A family's parameters, `dispersion`, `likelihood_ratio` and `p_value` take the place of `sigma`.
    """

    def read(fitted: Fit, x: np.ndarray) -> Any:
        value = np.reshape(fitted.choice.value, (len(fitted.status), -1))
        return np.column_stack([value, fitted.df, *noise_columns(fitted).values()])

    count = smoother.value_shape if isinstance(smoother, Smoother) else ()
    names = [f"{smoother.tuned}{j}" for j in range(*count)] if count else [getattr(smoother, "tuned", "")]
    family = read_family(options.get("family"))
    names += ["df", "sigma"] if family is None else ["df", *family.parameters, *family._columns]
    result = _apply(read, array, dim, smoother, options, len(names))
    return result.assign_coords(_quantity=names).to_dataset("_quantity")


def _apply(read: Callable, array: Any, dim: str, smoother: Smoother, options: dict, size: int | None) -> Any:
    """read(fit, x) for each series. It gives `size` numbers, or one for each x."""
    xarray = load("xarray", extra="xarray")
    if unknown := set(options) - set(_OPTIONS):
        raise TypeError(f"Unknown option `{unknown.pop()}`. Use one of {', '.join(_OPTIONS)}.")
    require_one_level(options.get("family"))
    columns = [
        name for name in ("weights", "sigma", "offset") if not isinstance(options.get(name), Real | None)
    ]
    given = {"array": array} | {name: options.pop(name) for name in columns}
    for name, values in given.items():
        if not isinstance(values, xarray.DataArray):
            raise TypeError(f"`{name}` must be a DataArray, not a {type(values).__name__}.")
        if extra := set(values.dims) - set(array.dims) if name != "weights" else None:
            raise ValueError(f"`{name}` has the dimension {extra.pop()!r}. Use only those of {array.dims}.")
    if dim not in (*array.dims, *array.coords) or array[dim].ndim != 1:
        raise ValueError(f"`dim` is {dim!r}. Give one of {array.dims}, or a coordinate along one of them.")
    x, (along,) = _read_x(array[dim].to_numpy()), array[dim].dims
    arrays = xarray.broadcast(*xarray.align(*given.values(), join="exact"))
    result = xarray.apply_ufunc(
        partial(_block, read, x, smoother, options, size or len(x), list(given)),
        *(
            part.chunk(-1 if options.get("shared") else {along: -1}) if part.chunks else part
            for part in arrays
        ),
        input_core_dims=[[along]] * len(arrays),
        output_core_dims=[["_quantity" if size else along]],
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {"_quantity": size}} if size else None,
        keep_attrs=True,  # those of the coordinates
    )
    result.attrs = {}
    return result


def _read_x(x: np.ndarray) -> np.ndarray:
    """cftime's dates, as days since 1970 in their own calendar. Other values stay as they are."""
    if not hasattr(next(x.flat, None), "calendar"):
        return x
    return load("cftime", extra="xarray").date2num(x, "days since 1970-01-01").astype(float)


def _block(
    read: Callable, x: np.ndarray, smoother: Smoother, options: dict, size: int, names: list, *arrays: Any
) -> np.ndarray:
    """One block's results. Dask pickles this function by name, so each process has a lock of its own."""
    y, *others = (as_floats(*pair).reshape(-1, len(x)) for pair in zip(arrays, names, strict=True))
    columns = {"y": y} | dict(zip(names[1:], others, strict=True))
    counts = np.sum(~np.isnan(sum(others, y)) & (columns.get("weights", 1) != 0), axis=1)
    results = np.full((len(y), size), np.nan)
    if counts.any():
        # An empty series borrows the fullest, so that blocks keep one shape and share a factorisation.
        rows = np.where(counts > 0, np.arange(len(y)), counts.argmax())
        rows = np.flatnonzero(counts) if options.get("shared") else rows  # in a pool it would count twice
        with _ONE_AT_A_TIME:
            fitted = _fit_block(x, smoother, {name: part[rows] for name, part in columns.items()}, options)
            results[rows] = np.asarray(read(fitted, x))[: len(rows)]
    return results.reshape(*arrays[0].shape[:-1], size)


def _fit_block(x: Any, smoother: Smoother, columns: Any, options: Any) -> Fit:
    try:
        return fit(x, smoother=smoother, **options | columns)
    except ValueError:
        # A batch with no usable curve raises, but a block is only part of the array. Beside a complete
        # series, hopeless ones give NaN, while bad arguments raise again.
        complete = {
            name: (1 + np.arange(len(x)) % 3) / 4 if name == "y" else np.ones(len(x)) for name in columns
        }
        columns = {name: np.vstack([part, complete[name]]) for name, part in columns.items()}
        return fit(x, smoother=smoother, **options | columns)
