"""What the options take from the labels: levels and places, and dates and durations as days."""

import dataclasses
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxsmooth.inputs.dates import DURATIONS, NUMBERS, find_times, to_days
from jaxsmooth.inputs.labels import Labels, Variable
from jaxsmooth.seam import Smoother
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.trees import Unit, map_fields, metadata


def with_levels(labels: Labels | None, smoother: Any, errors: Any) -> tuple:
    """The options, with the number of each factor's levels, and the place of a column that is named."""
    if labels is None or not labels.x:
        return smoother, errors
    if isinstance(smoother, BasisSmoother):
        counts = {j: len(variable.levels) for j, variable in enumerate(labels.x) if variable.levels}
        smoother = smoother.with_levels(counts) if counts else smoother
    if isinstance(errors, list | tuple):
        return smoother, [with_levels(labels, None, model)[1] for model in errors]
    if isinstance(column := getattr(errors, "column", None), str):
        names = labels.x_names(len(labels.x))
        if column not in names:
            raise ValueError(
                f"`column` is {column!r}, which is no variable of the model. Add it, or use one of {names}."
            )
        errors = replace(errors, column=names.index(column))
    return smoother, errors


def in_days(labels: Labels | None, smoother: Any, search: Any = None, errors: Any = None) -> tuple:
    """The options, with days for the dates and durations that suit their variable.

    Before the data are seen, `labels` is None and any are converted.
    """
    if not isinstance(smoother, Smoother) or not (labels is None or labels.has_times):
        return smoother, search, errors
    columns = () if labels is None else labels.x
    if isinstance(errors, list | tuple):
        errors = [in_days(labels, smoother, None, model)[2] for model in errors]
    elif dataclasses.is_dataclass(errors):
        errors = _each_variable(errors, columns and columns[getattr(errors, "column", None) or 0 :])
    if dataclasses.is_dataclass(search):
        first, unit = next(iter(columns), None), metadata(smoother, "unit").get(smoother.tuned)
        search = map_fields(lambda name, values, _: _setting(smoother.tuned, values, unit, first), search)
    return _each_variable(smoother, columns), search, errors


def _each_variable(record: Any, variables: Sequence[Variable]) -> Any:
    if isinstance(record, BasisSmoother):
        record = record.map_parts(
            lambda part, own: _each_variable(part, [variables[j] for j in own if j < len(variables)])
        )
    variable, units = next(iter(variables), None), metadata(record, "unit")
    return map_fields(lambda name, values, _: _setting(name, values, units.get(name), variable), record)


def _setting(name: str, values: Any, unit: Unit, variable: Variable | None) -> Any:
    if (variable and variable.kind == NUMBERS) or not unit or (times := find_times(values, name)) is None:
        return values
    kind = DURATIONS if unit == "length" else variable.kind if variable else times.kind
    if times.kind != kind:
        raise TypeError(f"`{name}` holds {times.kind}. Give {kind}, or numbers of days.")
    return to_days(times)[0]
