"""The x of a formula's model, from a frame."""

import dataclasses
from dataclasses import replace
from typing import Any, Self

import numpy as np

from jaxsmooth.inputs.dates import is_pandas
from jaxsmooth.inputs.factors import is_factor
from jaxsmooth.inputs.formulas.parts import Coded, Part
from jaxsmooth.inputs.formulas.tables import columns_of, read_table
from jaxsmooth.support.checks import require_result_size


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    text: str
    parts: tuple[tuple[Part, tuple[int, ...]], ...]  # each with its columns of x. Offsets come last, and add
    width: int
    data: Any  # the fit's own rows, in the columns that it uses
    offsets: int = 0  # how many of the parts
    is_term: bool = False

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for part, _ in self.parts for name in part.columns))

    def of_term(self, index: int) -> Self:
        part, places = self.parts[index]
        parts = ((part, tuple(range(len(places)))),)
        return replace(self, parts=parts, width=len(places), offsets=0, is_term=True)

    def without(self, indices: set[int]) -> Self:
        """It leaves those parts' columns at 0, and so needs no data for them."""
        parts = tuple(part for j, part in enumerate(self.parts) if j not in indices)
        offsets = sum(j >= len(self.parts) - self.offsets for j in indices)
        return replace(self, parts=parts, offsets=self.offsets - offsets)

    def encode(self, table: Any, strict: bool = True) -> np.ndarray:
        """Unless `strict`, a level that the fit lacks gives NaN, and infinite values pass."""
        require_result_size(
            "Use fewer rows, or re() for a factor of many levels.", rows=len(table), columns=self.width
        )
        x = np.zeros((self.width, len(table)))
        for j, (part, places) in enumerate(self.parts):
            for place, variable, column in zip(
                places, part.variables, part.encode(table, strict), strict=True
            ):
                if strict:
                    refuse_infinite(column, variable.name)
                x[place] = x[place] + column if j >= len(self.parts) - self.offsets else column
        return x.T

    def table(self, values: Any, name: str) -> tuple[Any, tuple[int, ...]] | None:
        """New points as a frame, and their shape. It is None for a smooth term's own variables."""
        if is_pandas(values, "Series") and set(self.columns) <= set(map(str, values.index[:1000])):
            return read_table(columns_of(dict(values)) or {}, self.columns, name), ()
        if (columns := columns_of(values)) is not None:
            remedy = f"Give it {self.columns}" + (
                "." if self.is_term else ", or `exclude` that column's terms."
            )
            table = read_table(columns, self.columns or list(columns)[:1], name, remedy)
            return table, (len(table),)
        if self.is_term and not isinstance(self.parts[0][0], Coded):
            return None
        if len(self.columns) != 1:
            raise TypeError(f"`{name}` must be a frame or a dictionary, with the columns {self.columns}.")
        flat = values if np.ndim(values) == 1 else np.ravel(values)
        return read_table({self.columns[0]: flat}, self.columns, name), np.shape(values)

    def _as_fitted(self, table: Any) -> Any:
        """With the fit's factors as factors. formulaic would take a label such as 3 for a number."""
        for name in self.columns:
            if is_factor(self.data[name]) and not is_factor(table[name]):
                is_flag = self.data[name].dtype.kind == "b" and table[name].dropna().isin([0, 1]).all()
                table[name] = table[name].astype("boolean" if is_flag else "category")
        return table

    def read(self, values: Any, name: str) -> np.ndarray | None:
        if (found := self.table(values, name)) is None:
            return None
        x = self.encode(self._as_fitted(found[0])).reshape(*found[1], self.width)
        return (
            x[..., 0] if self.is_term and self.width == 1 and not isinstance(self.parts[0][0], Coded) else x
        )


def refuse_infinite(column: np.ndarray, name: Any) -> None:
    if np.any(bad := np.isinf(column)):
        row = np.argmax(bad)
        raise ValueError(
            f"{name} is {column[row]} in row {row}, counting from 0. Drop the row, or set it to NaN."
        )
