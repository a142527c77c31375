"""Labelled arguments must agree in their labels. They are never paired by position."""

import sys
from itertools import combinations
from typing import Any

from jaxsmooth.inputs.dates import is_pandas


def require_aligned(**arguments: Any) -> None:
    """Raise unless all the pandas and xarray arguments have one index. The first argument is x."""
    x_name = next(iter(arguments))
    parts: list[tuple[str, Any]] = []
    for name, values in arguments.items():
        listed = isinstance(values, list | tuple) and _is_labelled(*values[:1])
        parts += [(name, part) for part in (values if listed else [values]) if _is_labelled(part)]
    # The rows run along the first axis of x, and along the last of a batch.
    arrays = [(name, part.T if name == x_name else part) for name, part in parts if _is_data_array(part)]
    for first, second in combinations(arrays, 2):
        _require_same_axes(*first, *second)
    indexes = [(name, part.index) for name, part in parts if not _is_data_array(part)]
    indexes += [(name, a.indexes[dim]) for name, a in arrays for dim in _dims(a)[:1] if dim in a.indexes]
    for other in indexes[1:]:
        _require_same_index(*indexes[0], *other)


def _is_data_array(values: Any) -> bool:
    return "xarray" in sys.modules and isinstance(values, sys.modules["xarray"].DataArray)


def _is_labelled(values: Any = None) -> bool:
    return is_pandas(values, "Series", "DataFrame") or _is_data_array(values)


def _dims(array: Any) -> tuple:
    """The dimensions from the last, as they broadcast. A single column counts as a vector."""
    return array.dims[:1] if array.shape[1:] == (1,) else array.dims[::-1]


def _require_same_axes(first_name: str, first: Any, name: str, array: Any) -> None:
    for dim in [dim for dim in _dims(first) if dim in _dims(array)]:
        if _dims(first).index(dim) != _dims(array).index(dim):
            raise ValueError(
                f"`{first_name}` and `{name}` have the dimension {dim!r} in different places. Batch axes "
                "lead, so transpose them to one order with the rows last, or use jaxsmooth.xarray.smooth."
            )
        if dim in first.indexes and dim in array.indexes:
            _require_same_index(first_name, first.indexes[dim], name, array.indexes[dim])


def _require_same_index(first_name: str, first: Any, name: str, index: Any) -> None:
    if index.equals(first):
        return
    pairs = enumerate(zip(first, index, strict=False))
    rows = (f"row {i} is {a!r} in one and {b!r} in the other" for i, (a, b) in pairs if str(a) != str(b))
    detail = next(rows, f"they have {len(first)} rows of {first.dtype} and {len(index)} of {index.dtype}")
    raise ValueError(
        f"The indexes of `{first_name}` and `{name}` disagree: {detail}. Take both from one frame or "
        "Dataset, match them with .align() or xarray.align, or pass .to_numpy() to pair them by position."
    )
