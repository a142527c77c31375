"""A factor's labels as the codes 0, 1, 2, …, with NaN where they are missing."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxsmooth.inputs.arrays import as_floats, is_opaque, namespace
from jaxsmooth.inputs.dates import is_missing, is_pandas, is_time
from jaxsmooth.inputs.groups import label_key, read_labels
from jaxsmooth.inputs.labels import Variable
from jaxsmooth.smoothers.modelled import Coding
from jaxsmooth.support.text import nearest

NEW_LEVEL = -1


def is_factor(column: Any) -> bool:
    """Whether it holds text, categories or booleans."""
    dtype = getattr(column, "dtype", None)
    if getattr(dtype, "kind", None) in ("i", "u", "f", "m", "M") or is_opaque(column):
        return False
    if is_pandas(dtype, "CategoricalDtype"):
        return True
    items = column.flat if isinstance(column, np.ndarray) else column
    return isinstance(next((item for item in items if not is_missing(item)), None), str | bool | np.bool_)


def _distinct(column: Any, name: str) -> tuple[list, np.ndarray]:
    """The labels in order, and each row's index among them, or −1. Categories keep their own order."""
    if is_pandas(column, "Series"):
        codes, labels = column.factorize(sort=True)
        return labels.tolist(), codes
    labels, codes = read_labels(column, len(column), name)
    if type(getattr(column, "dtype", None)).__name__ != "Enum":
        return labels, codes
    ranks = {label: rank for rank, label in enumerate(column.dtype.categories)}
    order = np.argsort([ranks[label] for label in labels])
    return [labels[j] for j in order], np.append(np.argsort(order), -1)[codes]


def find_levels(column: Any, variable: Variable, coding: Coding, name: str) -> Variable:
    """The variable with the column's labels, unless the column holds measurements or codes already."""
    if not is_factor(column):
        if is_opaque(column) or (coding.may_be_number and coding.levels is None):
            return variable
        column = column if is_pandas(column, "Series") or hasattr(column, "to_list") else np.asarray(column)
        if coding.levels is not None:
            codes = np.asarray(as_floats(column, name))
            if np.all(coding.admits(codes) | np.isnan(codes)):
                return variable
    levels = _distinct(column, name)[0]
    if coding.levels not in (None, len(levels)):
        raise ValueError(
            f"`{name}` has {len(levels)} labels, but `levels` is {coding.levels}. "
            f"Leave `levels` out, or give codes from 0 to {coding.levels - 1}."
        )
    return replace(variable, levels=tuple(levels), is_open=coding.is_open)


def _places(labels: list, levels: tuple, unseen: float) -> Any:
    if tuple(labels) == levels:
        return np.arange(len(levels))
    keys = (map(label_key, own) if is_time(levels[0]) else own for own in (levels, labels))
    index = {key: code for code, key in enumerate(next(keys))}
    return [index.get(key, unseen) for key in next(keys)]


def to_codes(column: Any, variable: Variable, name: str, strict: bool = True) -> Any:
    """A label that a closed factor lacks raises, or gives NaN if that is not `strict` or cannot be seen."""
    levels, unseen = variable.levels or (), NEW_LEVEL if variable.is_open else np.nan
    if is_opaque(column):
        xp, known = namespace(column), as_floats(levels, name)
        codes = xp.searchsorted(known, column).clip(max=len(known) - 1)
        return xp.where(xp.asarray(known)[codes] == column, codes, xp.where(xp.isnan(column), np.nan, unseen))
    shape = np.shape(column)
    labels, rows = _distinct(column if len(shape) == 1 else np.ravel(column), name)
    codes = np.append(_places(labels, levels, unseen), np.nan)
    if strict and np.any(codes == NEW_LEVEL):
        texts = {str(level): level for level in levels}
        if twins := [labels[j] for j in np.flatnonzero(codes == NEW_LEVEL) if str(labels[j]) in texts]:
            raise TypeError(
                f"`{name}` has {twins[0]!r}, but the fit's level is {texts[str(twins[0])]!r}. Convert it."
            )
    if strict and np.isnan(codes[:-1]).any():
        label = labels[np.argmax(np.isnan(codes))]
        raise ValueError(
            f"`{name}` has the level {label!r}, which the fit has not seen. {nearest(label, levels)}"
        )
    return codes[rows].reshape(shape)
