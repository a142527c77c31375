"""Columns, frames and dates as plain arrays, and their labels."""

from collections.abc import Callable
from itertools import starmap
from typing import Any

import jax
import numpy as np

from jaxsmooth.inputs.alignment import require_aligned
from jaxsmooth.inputs.arrays import as_exact, as_floats, is_opaque, namespace
from jaxsmooth.inputs.dates import find_times, is_pandas, to_days
from jaxsmooth.inputs.factors import find_levels, is_factor, to_codes
from jaxsmooth.inputs.labels import UNLABELLED, Labels, Variable
from jaxsmooth.smoothers.modelled import BasisSmoother

Factors = Callable[[int, Any, str], Variable | None] | None  # from a column's place, values and name


def read_labelled(
    x: Any, y: Any, smoother: Any, exact: bool = True, **others: Any
) -> tuple[Labels, Any, Any, tuple]:
    """The labels, and x, y and the other columns with frames as batches and dates as days."""
    codings = smoother.codings if isinstance(smoother, BasisSmoother) else {}
    if not codings and all(map(_is_plain, (x, y, *others.values()))):
        return UNLABELLED, x, y, tuple(others.values())
    require_aligned(x=x, y=y, **others)

    def find(j: int, column: Any, name: str) -> Variable | None:
        return find_levels(column, Variable(name_of(column)), codings[j], name) if j in codings else None

    x, variables = _read_columns(
        x, "x", getattr(smoother, "x_ndim", 1) == 2, exact, find if codings else None
    )
    names = [name_of(column) for column in _columns(y) or [y]]
    for argument, values in others.items():
        own = [name_of(column) for column in _columns(values)]
        if min(len(own), len(names)) > 1 and own != names:
            raise ValueError(
                f"`{argument}` has the columns {own}, but `y` has {names}. Give them the same ones, in order."
            )
    if len(names) > 1 and np.shape(x)[:1] != (len(y),):
        raise ValueError(
            f"The frame `y` has {len(y)} rows, but `x` has shape {np.shape(x)}. Give a row for each x."
        )
    plain = all(variable == Variable() for variable in variables)
    labels = Labels(() if plain else variables, tuple(name or "y" for name in names) if any(names) else ())
    return labels, x, _as_curves(y, "y"), tuple(_as_curves(others[name], name) for name in others)


def _is_plain(values: Any) -> bool:
    """Whether there is nothing to read, which spares a small fit the time of looking."""
    return values is None or (isinstance(values, np.ndarray | jax.Array) and values.dtype.kind == "f")


def has_times(values: Any) -> bool:
    """Whether a frame or a NumPy array of dates or durations holds any."""
    if columns := _columns(values):
        return any(find_times(column, "x") is not None for column in columns)
    return isinstance(values, np.ndarray) and values.dtype.kind in "mM"


def factor_columns(frame: Any) -> list[int]:
    return [j for j, column in enumerate(_columns(frame)) if is_factor(column)]


def _columns(values: Any) -> list:
    """The columns of a pandas or Polars frame, and none of anything else."""
    if type(values).__name__ == "LazyFrame":
        raise TypeError("A LazyFrame holds no values yet. Call .collect() on it first.")
    if is_pandas(values, "DataFrame"):
        return [column for _, column in values.items()]
    return values.get_columns() if hasattr(values, "get_columns") else []


def name_of(column: Any) -> str | None:
    name = None if isinstance(column, np.ndarray | jax.Array) else getattr(column, "name", None)
    return None if name is None else str(name) or None


def _as_curves(values: Any, name: str) -> Any:
    """A frame with a row for each of its columns."""
    rows = [as_floats(column, f"{name}[{name_of(column)!r}]") for column in _columns(values)]
    return values if not rows else rows[0] if len(rows) == 1 else np.stack(rows)


def _read_columns(
    values: Any, name: str, matrix: bool, exact: bool, factors: Factors = None
) -> tuple[Any, tuple[Variable, ...]]:
    """Numbers, and a variable for each column. If `exact`, rounding must be slight beside their range."""
    if columns := _columns(values):
        return _read_frame(columns, name, matrix, exact, factors)
    if factors and not matrix:
        return _read_frame([values], name, matrix, exact, factors)
    if matrix and (mixed := _mixed_matrix(values)) is not None:
        return _read_frame([mixed[..., j] for j in range(mixed.shape[-1])], name, matrix, exact, factors)
    array, variable = read_column(values, name, exact)
    if factors and array.ndim:
        columns = [array[..., j] for j in range(array.shape[-1])]
        return _read_frame(columns, name, matrix, exact, factors)
    return array, (variable,) * (array.shape[-1] if matrix and array.ndim else 1)


def _read_frame(
    columns: list, name: str, matrix: bool, exact: bool, factors: Factors = None
) -> tuple[Any, tuple[Variable, ...]]:
    def read(j: int, column: Any) -> tuple[Any, Variable]:
        key = f"{name}[{repr(name_of(column)) if name_of(column) else f':, {j}'}]"
        if factors and (variable := factors(j, column, key)) and variable.levels is not None:
            return to_codes(column, variable, key), variable
        return read_column(column, key, exact)

    arrays, variables = zip(*starmap(read, enumerate(columns)), strict=True)
    return namespace(arrays).stack(arrays, axis=-1) if matrix or len(arrays) > 1 else arrays[0], variables


def _mixed_matrix(values: Any) -> np.ndarray | None:
    """Rows of objects, whose columns may be of different kinds."""
    if isinstance(values, list | tuple):
        leaves = jax.tree.leaves(values[0] if values and isinstance(values[0], list | tuple) else values)
        plain = all(isinstance(leaf, int | float | np.ndarray | jax.Array) for leaf in leaves)
        return None if plain else np.array(values, dtype=object)
    return values if isinstance(values, np.ndarray) and values.dtype == object and values.ndim else None


def read_column(values: Any, name: str, exact: bool) -> tuple[Any, Variable]:
    if (times := find_times(values, name)) is not None:
        days, lost = to_days(times)
        if exact:
            _require_slight(days, lost, name)
        return days, Variable(name_of(values), times.kind, times.zone)
    array = as_floats(values, name)
    may_round = exact and array.size and not is_opaque(array) and not _is_plain(values)
    if may_round and not abs(array[(0,) * array.ndim]) <= 2**53:
        _require_slight_for_integers(values, np.asarray(array), name)
    return array, Variable(name_of(values))


def _require_slight_for_integers(values: Any, array: np.ndarray, name: str) -> None:
    known = ~np.isnan(array)
    if known.any() and abs(array[known][0]) > 2**53:
        whole = np.array(np.asarray(as_exact(values)).reshape(array.shape)[known].tolist())
        if whole.dtype.kind in "iu":
            low = whole % 4096
            _require_slight(array[known], low - (array[known] - (whole - low)), name)


def _require_slight(values: np.ndarray, lost: np.ndarray, name: str) -> None:
    known = ~np.isnan(values)
    if not np.any(lost[known]):
        return
    extent = np.ptp((values[known] - values[known][0]) + lost[known])
    if np.max(np.abs(lost[known])) > 1e-6 * extent > 0:
        raise ValueError(
            f"`{name}` spans so little that float64 would round it by over a millionth of its range. "
            f"Subtract its first value: {name} - {name}.min()."
        )


def read_new_x(values: Any, labels: Labels, matrix: bool, name: str = "x_new") -> Any:
    """New points as numbers. A frame's columns are matched by name, and their kinds must be the fit's."""
    if _is_plain(values) and not labels.x:
        return values
    if labels.encoder is not None and (encoded := labels.encoder.read(values, name)) is not None:
        return encoded
    factors: Factors = (lambda j, *_: labels.variable(j)) if any(own.levels for own in labels.x) else None
    wanted, columns = [variable.name for variable in labels.x], _columns(values)
    if matrix and is_pandas(values, "Series") and any(wanted) and set(wanted) <= set(map(str, values.index)):
        return read_new_x(values.to_frame().T, labels, matrix, name)[0]  # one row of a frame
    one_variable = len(wanted) > 1 and wanted[0] and len(set(wanted)) == 1
    if matrix and one_variable and not columns and np.ndim(values) < 2:
        # Every term, such as a trend and a season, is of one variable, and these are its values.
        column = read_new_x(values, labels.of_columns(0), False, name)
        return namespace(column).stack([column] * len(wanted), axis=-1)
    held = [name_of(column) for column in columns]
    if columns and any(wanted) and held != wanted and (matrix or len(held) > 1):
        if missing := [column for column in wanted if column not in held]:
            raise ValueError(f"`{name}` has no column {missing[0]!r}. Give it those of the fit: {wanted}.")
        array, variables = _read_frame(
            [columns[held.index(key)] for key in wanted], name, matrix, False, factors
        )
    elif not matrix and len(columns) > 1:
        raise ValueError(f"`{name}` has the columns {held}, but the fit has one variable. Pick its column.")
    else:
        array, variables = _read_columns(values, name, matrix, False, factors)
    for j, variable in enumerate(variables):
        require_kind(array, variable, labels.variable(j), name, f" in column {j}" * matrix)
    return array


def require_kind(array: Any, variable: Variable, fitted: Variable, name: str, where: str = "") -> None:
    if variable.kind != fitted.kind and not (isinstance(array, np.ndarray) and np.isnan(array).all()):
        raise TypeError(
            f"`{name}` holds {variable.kind}{where}, but x held {fitted.kind}. Give {fitted.kind}."
        )
