"""The names and time zones of the data, which stay outside the core."""

import dataclasses
import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsmooth.inputs.dates import NUMBERS


@dataclasses.dataclass(frozen=True)
class Variable:
    """A column of x."""

    name: str | None = None
    kind: str = NUMBERS
    zone: datetime.tzinfo | None = dataclasses.field(default=None, hash=False)
    levels: tuple | None = dataclasses.field(default=None, hash=False)  # a factor's labels, in order of code
    is_open: bool = False  # whether a prediction may be for another level


class TermLabel(NamedTuple):
    name: str
    written: str  # in the formula, with its options
    coefficients: tuple[str, ...] = ()  # if it has no penalty


@dataclasses.dataclass(frozen=True)
class Labels:
    """What the data were called. Plain arrays of numbers have none."""

    x: tuple[Variable, ...] = ()  # one for each column
    y: tuple[str, ...] = ()  # one for all the curves, or one for each
    terms: tuple[TermLabel, ...] = ()  # of a formula
    encoder: Any = None  # that formula's `Encoder`, which makes x from a frame

    def variable(self, column: int = 0) -> Variable:
        return self.x[column] if column < len(self.x) else Variable()

    def levels(self, column: int, count: int) -> Sequence:
        """A factor's labels, or if it came as codes, so many of those."""
        return self.variable(column).levels or range(count)

    def x_names(self, count: int) -> list[str]:
        return [self.variable(j).name or ("x" if count == 1 else f"x{j}") for j in range(count)]

    @property
    def has_times(self) -> bool:
        return any(variable.kind != NUMBERS for variable in self.x)

    @property
    def in_days(self) -> "Labels":
        """For x as the core has it."""
        return Labels(tuple(Variable(variable.name) for variable in self.x), self.y, self.terms)

    @property
    def y_name(self) -> str:
        return self.y[0] if len(self.y) == 1 else "y"

    def of_columns(self, columns: Any) -> "Labels":
        return Labels(tuple(self.variable(j) for j in np.ravel(columns)), self.y) if self.x else self

    def of_curves(self, index: Any) -> "Labels":
        return (
            dataclasses.replace(self, y=tuple(self.y[j] for j in np.ravel(index)))
            if len(self.y) > 1
            else self
        )

    def agree(self, other: "Labels") -> bool:
        """Whether the columns of x are of the same kinds and, where both have names, in the same order."""
        pairs = [(self.variable(j), other.variable(j)) for j in range(max(len(self.x), len(other.x)))]
        return all(a.kind == b.kind and (a.name or b.name) == (b.name or a.name) for a, b in pairs)

    def find(self, curve: str) -> int:
        if curve not in self.y:
            raise KeyError(f"No curve is called {curve!r}. Use a position, or one of {list(self.y)}.")
        return self.y.index(curve)

    def __str__(self) -> str:
        """The model in the data's own names, or nothing if they have none."""
        if self.encoder is not None:
            return self.encoder.text
        if not self.y and not any(variable.name or variable.kind != NUMBERS for variable in self.x):
            return ""
        units = ["" if variable.kind == NUMBERS else " (in days)" for variable in self.x] or [""]
        columns = [name + unit for name, unit in zip(self.x_names(len(units)), units, strict=True)]
        return f"{_listed(self.y) or 'y'} against {_listed(list(dict.fromkeys(columns)))}"


UNLABELLED = Labels()


def _listed(names: Any) -> str:
    return ", ".join(names if len(names) <= 6 else [*names[:4], "…", names[-1]])
