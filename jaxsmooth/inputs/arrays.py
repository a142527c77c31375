"""Arguments as float64 arrays of known shape: NumPy where they can be inspected, JAX where traced."""

from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmooth.inputs.dates import is_missing, is_pandas, is_time
from jaxsmooth.inputs.sharded import is_sharded, with_auto_axes
from jaxsmooth.seam import Smoother
from jaxsmooth.support.checks import require
from jaxsmooth.support.hardware import is_resident
from jaxsmooth.trees import map_fields, metadata


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_opaque(tree: Any) -> bool:
    """Whether the host cannot read every array: one is traced, or spread over several devices."""
    return any(isinstance(leaf, jax.core.Tracer) or is_sharded(leaf) for leaf in jax.tree.leaves(tree))


def stays_on_device(tree: Any) -> bool:
    """Whether any array is opaque, or would leave its device if NumPy took it."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return is_opaque(leaves) or any(map(is_resident, leaves))


def namespace(tree: Any) -> ModuleType:
    """NumPy where it can serve: each new shape costs JAX a compilation, even for a slice."""
    return jnp if stays_on_device(tree) else np


def may_hold(test: Callable[..., Any], *arrays: Any) -> bool:
    """Whether test(*arrays) is true anywhere, or cannot be seen. If not, a program need not be compiled."""
    return is_opaque(arrays) or bool(np.any(test(*jax.tree.map(np.asarray, arrays))))


def as_floats(values: Any, name: str) -> Any:
    """Real numbers as float64, with NaN for None and masked entries. It may share the caller's memory."""
    parts = values if isinstance(values, list | tuple) and len(values) <= 64 else [values]
    for part in parts:
        refuse_categories(part, name)
    if any(isinstance(part, jax.core.Tracer) for part in parts):
        array: Any = with_auto_axes(jnp.asarray(values))
    elif is_sharded(values):
        array = with_auto_axes(values)
    elif is_resident(values):
        array = values
    else:
        try:
            array = np.asanyarray(values)
        except ValueError as error:
            raise ValueError(f"`{name}` has rows of unequal length. Fill the short ones with NaN.") from error
    if array.dtype.kind not in "biuf":
        array = _without_objects(array, name)
    try:
        array = array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must hold real numbers. Convert it first: {error}") from error
    return array if stays_on_device(array) else np.asarray(np.ma.filled(array, np.nan))


def as_setting(values: Any, name: str) -> Any:
    """The same as a copy, on the host if possible: there it suits any device, and is cheap to check."""
    return as_floats(np.asarray(values) if is_resident(values) else values, name).copy()


def refuse_categories(column: Any, name: str) -> None:
    """Raise for a categorical column of pandas or Arrow, whose labels NumPy would read as numbers."""
    dtype = getattr(column, "dtype", None)
    arrow_type = getattr(dtype, "pyarrow_dtype", getattr(column, "type", None))
    if is_pandas(dtype, "CategoricalDtype") or hasattr(arrow_type, "index_type"):
        raise TypeError(
            f"`{name}` is categorical, and its labels are not measurements. Give it a Factor() term, use "
            "jaxsmooth.gam, or fit each category with fit_groups. "
            "If the labels are true numbers, use .astype(float)."
        )


def as_exact(column: Any) -> np.ndarray:
    """A column as an array. Beside a missing value NumPy would round integers, so they stay objects."""
    array = np.asanyarray(column)
    if array.dtype.kind != "f" or isinstance(column, np.ndarray) or not np.isnan(array).any():
        return array
    if hasattr(column, "columns") and array.shape[1:] == (1,):
        column = column[column.columns[0]]
    listing = [name for name in ("to_pylist", "to_list", "tolist") if hasattr(column, name)]
    return np.array(getattr(column, listing[0])(), object) if listing else array


def _without_objects(array: Any, name: str) -> Any:
    """Raise for what only looks like real numbers, and put NaN for missing objects."""
    kind = array.dtype.kind
    for item in array.flat if kind == "O" else array.flat[:1] if kind in "SUTmM" else []:
        if isinstance(item, str | bytes):
            raise TypeError(f"`{name}` holds text, such as '{item!s}'. {_conversion(item)}")
        if hasattr(item, "calendar"):
            raise TypeError(f"`{name}` holds cftime dates. Use jaxsmooth.xarray.smooth, or cftime.date2num.")
        if is_time(item) and (kind != "O" or not is_missing(item)):
            raise TypeError(
                f"`{name}` holds dates or durations. Give numbers: dates suit only x, and the knots, "
                "bounds, bandwidth or period of an x that holds them."
            )
    if kind == "c":
        raise TypeError(f"`{name}` holds {array.dtype} values. Convert it to real numbers first.")
    if kind != "O":
        return array
    missing = np.array([is_missing(item) for item in array.flat], bool).reshape(array.shape)
    return np.where(missing | np.ma.getmask(array), np.nan, array)


def _conversion(text: str | bytes) -> str:
    try:
        float(text)
    except ValueError:
        return (
            "Convert dates with pandas.to_datetime or np.array(values, 'datetime64'), numbers with "
            "pandas.to_numeric. For categories, use a Factor() term or jaxsmooth.gam."
        )
    return "Convert it to numbers with pandas.to_numeric or .astype(float)."


def read_x(values: Any, smoother: Smoother) -> Any:
    """x of shape (n,), or (n, p) for a smoother that takes a matrix."""
    x = as_floats(values, "x")
    if smoother.x_ndim == 1 and x.ndim == 2 and x.shape[1] == 1:
        x = x[:, 0]
    if x.ndim != smoother.x_ndim:
        remedy = (
            "one variable, of shape (n,). For several predictors, use Additive([PSpline(), …]) with a term "
            "for each column. For curves that each have their own x, use fit_groups or jax.vmap."
            if smoother.x_ndim == 1
            else "a matrix with a row for each observation."
        )
        raise ValueError(f"`x` has shape {x.shape}, but {type(smoother).__name__} takes {remedy}")
    if len(x) == 0:
        raise ValueError("`x` is empty. Give at least two distinct values.")
    if x.ndim == 2:
        smoother.check_columns(x.shape[1])
    return x


def read_rows(values: Any, name: str, n: int) -> Any:
    """y or weights, of shape (…, n)."""
    array = as_floats(values, name)
    if array.shape == (n, 1):
        return array[:, 0]
    if array.shape[-1:] != (n,):
        transposed = array.ndim == 2 and len(array) == n
        remedy = "Batch axes lead, so transpose it." if transposed else "Give one value for each row."
        raise ValueError(f"`{name}` has shape {array.shape}, but `x` has {n} rows. {remedy}")
    if array.size == 0:
        raise ValueError(f"`{name}` has shape {array.shape}, which holds no curve. Give at least one.")
    return array


def read_value(values: Any, smoother: Smoother, name: str | None = None) -> Any:
    """Values of the tuned parameter."""
    name = name or smoother.tuned
    value = as_floats(values, name)
    if smoother.value_shape and value.shape[-1:] != smoother.value_shape:
        raise ValueError(
            f"`{name}` has shape {value.shape}. Give its last axis length {smoother.value_shape[0]}: "
            "one λ for each penalty that has none of its own."
        )
    valid = metadata(smoother, "valid").get(smoother.tuned) or "It must be 0 or more."
    require(smoother.admits(value), value, name, valid)
    return value


def make_room(smoother: Smoother, values: Any) -> Smoother:
    """The smoother, with any static size raised to hold these whole values of its tuned parameter."""
    if values is None or is_traced(values) or not smoother.whole:
        return smoother
    sized = smoother.with_value(as_setting(values, smoother.tuned))
    return replace(sized, **{smoother.tuned: smoother.value})  # type: ignore[type-var]


def read_smoother(smoother: Any) -> Smoother:
    """The smoother with a copy of each of its arrays."""
    if not isinstance(smoother, Smoother):
        raise TypeError(f"`smoother` must be an instance, such as jaxsmooth.PSpline(), not {smoother!r}.")

    def read(name: str, values: Any, ndim: int) -> Any:
        array = as_setting(values, name)
        if array.ndim < ndim:
            advice = " A count must be a Python int, static under jit." if name.endswith("knots") else ""
            raise ValueError(f"`{name}` has shape {array.shape}. Give it {ndim} axes.{advice}")
        return array

    return map_fields(read, smoother)


def batch_shape(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError as error:
        found = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"The batch axes disagree: {found}. Give one entry, or one per curve.") from error


def as_batch(array: Any, own: int, batch_ndim: int) -> Any:
    """Give an array with `own` axes per curve all its batch axes, of length 1 if the curves agree."""
    if batch_ndim == 0:
        return array
    array = array[(None,) * (batch_ndim + own - array.ndim)]
    if stays_on_device(array):
        return array
    first = array[(slice(1),) * batch_ndim]
    # Checking the last curve first spares most batches that differ a full comparison.
    last = array[(slice(-1, None),) * batch_ndim]
    return first if np.all(last == first) and np.all(array == first) else array
