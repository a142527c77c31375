"""Dates and durations among the options, as days."""

import dataclasses
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxsmooth.inputs.dates import DURATIONS, NUMBERS, find_times, to_days
from jaxsmooth.inputs.labels import Labels, Variable
from jaxsmooth.seam import Smoother
from jaxsmooth.trees import Several, Unit, map_fields, metadata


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
        errors = _each_variable(errors, iter(columns[getattr(errors, "column", None) or 0 :]))
    if dataclasses.is_dataclass(search):
        first, unit = next(iter(columns), None), metadata(smoother, "unit").get(smoother.tuned)
        search = map_fields(lambda name, values, _: _setting(smoother.tuned, values, unit, first), search)
    return _each_variable(smoother, iter(columns)), search, errors


def _each_variable(record: Any, variables: Iterator[Variable]) -> Any:
    for field, parts in vars(record).items():  # terms and margins take the columns from left to right
        if isinstance(parts, Several) and all(isinstance(part, Smoother) for part in parts):
            converted = Several([_each_variable(part, variables) for part in parts])
            return replace(record, **{field: converted})
    variable, units = next(variables, None), metadata(record, "unit")
    return map_fields(lambda name, values, _: _setting(name, values, units.get(name), variable), record)


def _setting(name: str, values: Any, unit: Unit, variable: Variable | None) -> Any:
    if (variable and variable.kind == NUMBERS) or not unit or (times := find_times(values, name)) is None:
        return values
    kind = DURATIONS if unit == "length" else variable.kind if variable else times.kind
    if times.kind != kind:
        raise TypeError(f"`{name}` holds {times.kind}. Give {kind}, or numbers of days.")
    return to_days(times)[0]
