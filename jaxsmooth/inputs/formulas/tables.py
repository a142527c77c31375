"""The columns that a formula reads, as a pandas frame."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxsmooth.inputs.dates import find_times, is_pandas
from jaxsmooth.inputs.factors import is_factor
from jaxsmooth.support.optional import load
from jaxsmooth.support.text import nearest

_TWICE = object()  # in place of the columns that share a name


def pandas() -> Any:
    return load("pandas", extra="formula")


def columns_of(data: Any) -> dict[str, Any] | None:
    """The columns of a frame or a mapping, by name."""
    if type(data).__name__ == "LazyFrame":
        raise TypeError("A LazyFrame holds no values yet. Call .collect() on it first.")
    if hasattr(data, "get_columns"):
        return {column.name: column for column in data.get_columns()}
    if not (is_pandas(data, "DataFrame") or isinstance(data, Mapping)):
        return None
    columns: dict[str, Any] = {}
    for name, column in data.items():
        columns[str(name)] = _TWICE if str(name) in columns else column
    return columns


def count_rows(columns: Mapping[str, Any]) -> int:
    return max(
        len(own) if hasattr(own, "__len__") and not isinstance(own, str) else 1 for own in columns.values()
    )


def read_table(columns: Mapping[str, Any], names: Iterable[str], argument: str, remedy: str = "") -> Any:
    """Those columns, with text as categories. A single value serves every row."""
    found = {}
    for name in names:
        if name not in columns:
            raise ValueError(f"`{argument}` has no column {name!r}. {remedy or nearest(name, columns)}")
        if columns[name] is _TWICE:
            raise ValueError(f"`{argument}` has two columns called {name!r}. Rename one.")
        found[name] = _as_pandas(columns[name], name)
    if not any(map(np.ndim, found.values())):
        found = {name: [value] for name, value in found.items()}
    table = pandas().DataFrame(found, copy=False)
    for name, column in table.items():
        if is_factor(column) and column.dtype.kind != "b":
            table[name] = column.astype("category")
    return table


def _as_pandas(column: Any, name: str) -> Any:
    """Polars' own conversion would need PyArrow."""
    if not type(column).__module__.startswith("polars"):
        return np.asarray(column)[()] if isinstance(column, Array) else column
    if (times := find_times(column, name)) is not None:
        dated = pandas().Series(times.array)
        return dated if times.zone is None else dated.dt.tz_localize("UTC").dt.tz_convert(times.zone)
    if type(column.dtype).__name__ == "Enum":
        return pandas().Categorical(column.to_list(), column.dtype.categories.to_list())
    exact = column.dtype.is_integer() and column.null_count()  # NumPy would round long ids
    return pandas().array(column.to_list()) if exact else column.to_numpy()


def interaction(*columns: Any) -> Any:
    """One factor, with a level for each combination that occurs."""

    def text(label: Any) -> str:
        return str(int(label) if isinstance(label, float) and label.is_integer() else label)

    codes, labels = zip(*(pandas().factorize(column, sort=True) for column in columns), strict=True)
    known, cells = np.min(codes, axis=0) >= 0, np.full(len(codes[0]), -1)
    distinct, cells[known] = np.unique(np.transpose(codes)[known], axis=0, return_inverse=True)
    names = zip(
        *(map(text, own[taken].tolist()) for own, taken in zip(labels, distinct.T, strict=True)), strict=True
    )
    return pandas().Series(
        pandas().Categorical.from_codes(cells, list(map(":".join, names))), columns[0].index
    )
