"""The interface of an error model, and the model of independent errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from jax import Array

from jaxsmooth.core.pooling import Batches
from jaxsmooth.core.tuning import Tuning
from jaxsmooth.errors.averages import Averages
from jaxsmooth.inputs.arrays import read_rows
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.observations import Observations
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Choice
from jaxsmooth.status import Status
from jaxsmooth.support.text import as_call
from jaxsmooth.trees import map_fields, pytree

T = TypeVar("T")


@pytree
class Findings:
    """What a fit learned about its errors. Its arrays have the batch's axes."""

    errors: Any = None  # the model, with its estimates filled in
    kept: Array | None = None  # (n,): the share of its weight that each row kept, if any could lose some
    averages: Averages | None = None  # the given rows, if the problem may hold their means
    weighed_correlation: ClassVar[bool] = False  # if not, the summary looks for it in the residuals

    def summary(self) -> list[str]:
        """Lines for the fit's summary."""
        return []

    def advice(self, status: Status) -> str | None:
        """The message for a status that the error model caused."""
        return None


class Solution(NamedTuple):
    problem: Problem
    choice: Choice
    findings: Findings = Findings()
    known_fitted: Array | None = None  # if the error model has read the fitted values already


Adjusted = tuple[tuple[Problem, Findings], ...]


class ErrorModel(ABC):
    """What the user passes as `errors`. Subclasses are `pytree`s whose arrays are `traced` fields."""

    # Why sums of the rows do not suffice, which is what a stream has. It is empty if they do.
    needs_rows: ClassVar[str] = "is estimated from each row's residual, which takes a second pass"

    def check(self, smoother: Smoother, tuning: Tuning) -> Self:
        """The model with float arrays. It raises if they are bad, or do not suit the other options."""
        return self

    def screen(self, rows: Observations) -> tuple[Self, Observations]:
        """The model and the rows, once they are known to suit each other."""
        map_columns(lambda name, column: read_rows(column, name.split(".")[-1], len(rows.x)), self)
        return self, rows

    def laid_out(self, batches: Batches, layouts: tuple[Layout, ...]) -> Self:
        """For `solve`, with any field that has an entry for each row in the form that it takes."""
        return self

    @abstractmethod
    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        """From the problems under independent errors, to each batch's own problem and its value.

        A field with an entry for each row arrives as a tuple, with the rows of each batch.
        """

    def stages(self) -> list["ErrorModel"]:
        """The models under which a basis is refined in turn, ending with this one."""
        return [self]

    def __repr__(self) -> str:
        return as_call(self)


@pytree
class Independent(ErrorModel):
    """Independent errors: the textbook fit, which the default may depart from."""

    needs_rows = ""

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        return [Solution(*tuned) for tuned in tuning.choose(batches)]


def solutions(tuning: Tuning, found: Adjusted) -> list[Solution]:
    """Choose the value for problems that an error model has changed."""
    batches, findings = zip(*found, strict=True)
    return [Solution(*tuned, own) for tuned, own in zip(tuning.choose(batches), findings, strict=True)]


def map_columns(function: Callable[[str, Any], Any], errors: T) -> T:
    """Replace each field that has an entry for each row with function(name, values)."""
    if isinstance(errors, tuple):
        return type(errors)(map_columns(function, model) for model in errors)
    return errors and map_fields(
        lambda name, values, ndim: function(name, values) if ndim else values, errors
    )
