"""Where a curve's rows are kept. It is static."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import jax

from jaxsmooth.support.devices import Split

T = TypeVar("T")
NO_ROWS = (
    "A streamed fit keeps no rows, so it has no `fitted`, `residuals`, `weights`, `leverage`, `cv` or "
    "`matrix`. Call fit.predict on each chunk's x, use `gcv`, and plot an additive fit without `ax`."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Storage:
    """All the rows, on one device."""

    curves: int = 1  # in the batch, while it is prepared: many curves need no parallelism within each
    is_shared: bool = False  # whether those curves have one design, whose basis is small enough to form
    curve_split: Split | None = None  # how the batch's first axis is spread over devices
    complete: ClassVar[bool] = True  # whether a plain pass over `design.x` may stand for all the data

    def map(self, function: Callable[[Any, Any], T], shared: Any, rows: Any) -> T:
        """function(shared, rows), which gives a result for each row."""
        return function(shared, rows)

    def sum(self, function: Callable[[Any, Any], T], shared: Any, rows: Any) -> T:
        """function(shared, rows), which gives sums over the rows."""
        return function(shared, rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharded(Storage):
    """A share of the rows on each device."""

    row_split: Split
    complete = False

    def map(self, function: Callable[[Any, Any], T], shared: Any, rows: Any) -> T:
        return self.row_split.map(function, shared, rows)

    def sum(self, function: Callable[[Any, Any], T], shared: Any, rows: Any) -> T:
        return jax.tree.map(lambda parts: parts.sum(axis=0), self.row_split.collect(function, shared, rows))


class Streamed(Storage):
    """At most a sample of the rows. The rest were summed, and are gone."""

    complete = False

    def map(self, function: Callable[[Any, Any], T], shared: Any, rows: Any) -> T:
        raise ValueError(NO_ROWS)
