"""The names and time zones of the data, which stay outside the core."""

import dataclasses
import datetime
from typing import Any

import numpy as np

from jaxsmooth.inputs.dates import NUMBERS


@dataclasses.dataclass(frozen=True)
class Variable:
    """A column of x."""

    name: str | None = None
    kind: str = NUMBERS
    zone: datetime.tzinfo | None = dataclasses.field(default=None, hash=False)


@dataclasses.dataclass(frozen=True)
class Labels:
    """What the data were called. Plain arrays of numbers have none."""

    x: tuple[Variable, ...] = ()  # one for each column
    y: tuple[str, ...] = ()  # one for all the curves, or one for each

    def variable(self, column: int = 0) -> Variable:
        return self.x[column] if column < len(self.x) else Variable()

    def x_names(self, count: int) -> list[str]:
        return [self.variable(j).name or ("x" if count == 1 else f"x{j}") for j in range(count)]

    @property
    def has_times(self) -> bool:
        return any(variable.kind != NUMBERS for variable in self.x)

    @property
    def in_days(self) -> "Labels":
        return Labels(tuple(Variable(variable.name) for variable in self.x), self.y)

    @property
    def y_name(self) -> str:
        return self.y[0] if len(self.y) == 1 else "y"

    def of_columns(self, columns: Any) -> "Labels":
        return Labels(tuple(self.variable(j) for j in np.ravel(columns)), self.y) if self.x else self

    def of_curve(self, index: int) -> "Labels":
        return Labels(self.x, self.y[index : index + 1]) if len(self.y) > 1 else self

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
        if not self.y and not any(variable.name or variable.kind != NUMBERS for variable in self.x):
            return ""
        units = ["" if variable.kind == NUMBERS else " (in days)" for variable in self.x] or [""]
        columns = [name + unit for name, unit in zip(self.x_names(len(units)), units, strict=True)]
        return f"{_listed(self.y) or 'y'} against {_listed(list(dict.fromkeys(columns)))}"


UNLABELLED = Labels()


def _listed(names: Any) -> str:
    return ", ".join(names if len(names) <= 6 else [*names[:4], "…", names[-1]])
