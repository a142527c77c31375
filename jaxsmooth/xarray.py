"""Smooth an xarray `DataArray` along one dimension. Each series gets its own λ."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxsmooth.fitting import DEFAULT, fit
from jaxsmooth.inputs.arrays import as_floats
from jaxsmooth.optional import load
from jaxsmooth.result import Fit
from jaxsmooth.seam import Smoother

# One fit uses every core, and Dask's threads would each compile the same program.
_ONE_AT_A_TIME = threading.Lock()


def smooth(
    array: Any, dim: str, smoother: Smoother = DEFAULT, *, weights: Any = None, deriv: int = 0, **options: Any
) -> Any:
    """The smoothed array, with the same dimensions and coordinates. Gaps are filled.

    A Dask-backed array stays lazy. A series with no data gives NaN.

    Args:
        array: A `DataArray`.
        dim: The dimension, or a coordinate along one dimension, whose values are x. They may be dates.
        smoother: As for `jaxsmooth.fit`.
        weights: A `DataArray` of inverse variances that broadcasts against `array`.
        deriv: The order of the derivative, which is per day for dates.
        **options: `criterion`, `search`, `df` or `errors`, as for `jaxsmooth.fit`.
    """

    def read(fitted: Fit, x: np.ndarray) -> Any:
        return fitted.predict(x, deriv) if deriv else fitted.fitted

    result = _apply(read, array, dim, smoother, weights, options, None)
    result = result.transpose(*array.dims, ...).rename(array.name)
    return result.assign_attrs({} if deriv else array.attrs)  # a derivative has other units


def summarize(
    array: Any, dim: str, smoother: Smoother = DEFAULT, *, weights: Any = None, **options: Any
) -> Any:
    """A `Dataset` of each series' tuned value (such as `lam`), `df` and `sigma`. Arguments: see `smooth`."""

    def read(fitted: Fit, x: np.ndarray) -> Any:
        value = np.reshape(fitted.choice.value, (len(fitted.status), -1))
        return np.column_stack([value, fitted.df, np.sqrt(fitted.sigma2)])

    count = smoother.value_shape if isinstance(smoother, Smoother) else ()
    names = [f"{smoother.tuned}{j}" for j in range(*count)] if count else [getattr(smoother, "tuned", "")]
    names += ["df", "sigma"]
    result = _apply(read, array, dim, smoother, weights, options, len(names))
    return result.assign_coords(_quantity=names).to_dataset("_quantity")


def _apply(
    read: Callable, array: Any, dim: str, smoother: Smoother, weights: Any, options: dict, size: int | None
) -> Any:
    """read(fit, x) for each series. It gives `size` numbers, or one for each x."""
    xarray = load("xarray", extra="xarray")
    for name, given in {"array": array, "weights": array if weights is None else weights}.items():
        if not isinstance(given, xarray.DataArray):
            raise TypeError(f"`{name}` must be a DataArray, not a {type(given).__name__}.")
    if dim not in (*array.dims, *array.coords) or array[dim].ndim != 1:
        raise ValueError(f"`dim` is {dim!r}. Give one of {array.dims}, or a coordinate along one of them.")
    if unknown := set(options) - {"criterion", "search", "df", "errors"}:
        raise TypeError(f"Unknown option `{unknown.pop()}`. Use `criterion`, `search`, `df` or `errors`.")
    x, (along,) = _read_x(array[dim].to_numpy()), array[dim].dims
    arrays = [array] if weights is None else xarray.broadcast(*xarray.align(array, weights, join="exact"))
    result = xarray.apply_ufunc(
        partial(_block, read, x, smoother, options, size or len(x)),
        *(part.chunk({along: -1}) if part.chunks else part for part in arrays),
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
    read: Callable, x: np.ndarray, smoother: Smoother, options: dict, size: int, y: Any, weights: Any = None
) -> np.ndarray:
    """One block's results. Dask pickles this function by name, so each process has a lock of its own."""
    shape, y = (*y.shape[:-1], size), as_floats(y, "array").reshape(-1, len(x))
    weights = np.ones_like(y) if weights is None else as_floats(weights, "weights").reshape(y.shape)
    counts = np.sum(~np.isnan(y) & ~np.isnan(weights) & (weights != 0), axis=1)
    if not counts.any():
        return np.full(shape, np.nan)
    # An empty series borrows the fullest, so that blocks keep one shape and share a factorisation.
    rows = np.where(counts > 0, np.arange(len(y)), counts.argmax())
    with _ONE_AT_A_TIME:
        found = np.asarray(read(_fit_block(x, y[rows], smoother, weights[rows], options), x))
    return np.where(counts[:, None] > 0, found[: len(y)], np.nan).reshape(shape)


def _fit_block(x: Any, y: np.ndarray, smoother: Smoother, weights: np.ndarray, options: dict) -> Fit:
    try:
        return fit(x, y, smoother, weights=weights, **options)
    except ValueError:
        # A batch with no usable curve raises, but a block is only part of the array. Beside a complete
        # series, hopeless ones give NaN, while bad arguments raise again.
        y, weights = np.vstack([y, np.arange(len(x)) % 3]), np.vstack([weights, np.ones(len(x))])
        return fit(x, y, smoother, weights=weights, **options)
