"""A pandas frame that shows its numbers as a reader wants them, and keeps every digit."""

from typing import Any

from jaxsmooth.support.optional import load
from jaxsmooth.support.text import readable

pandas = load("pandas", extra="pandas")
_OPTIONS = (
    "display.float_format",
    readable,
    "display.max_colwidth",
    None,
    "display.max_columns",
    20,
    "display.width",
    160,
)


class Table(pandas.DataFrame):  # type: ignore[name-defined]
    @property
    def _constructor(self) -> Any:
        return Table

    def __repr__(self) -> str:
        with pandas.option_context(*_OPTIONS):
            return super().__repr__()

    def _repr_html_(self) -> str | None:
        with pandas.option_context(*_OPTIONS):
            return super()._repr_html_()
