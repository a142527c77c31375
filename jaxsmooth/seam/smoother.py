"""The part of a smoother that the user holds."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array

from jaxsmooth.seam.design import Design
from jaxsmooth.seam.problem import Problem
from jaxsmooth.trees import Several


class Smoother(ABC):
    """What the user chooses. Subclasses are `pytree`s whose arrays are `traced` fields."""

    tuned: ClassVar[str]  # the field that a search fills in
    penalized: ClassVar[bool] = False  # whether its problems give the likelihood terms
    sorts: ClassVar[bool] = False  # whether it needs x in ascending order
    whole: ClassVar[bool] = False  # whether its values are whole numbers
    x_ndim: ClassVar[int] = 1
    by_column: ClassVar[bool] = False  # whether it needs the levels of each column of a matrix x
    valid_values: ClassVar[str] = "It must be 0 or more."

    @abstractmethod
    def prepare(self, design: Design) -> Problem: ...

    # Its value.

    @property
    def value(self) -> Any:
        return getattr(self, self.tuned)

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of one curve's value: (), or (J,) where several are tuned together."""
        return ()

    def with_value(self, value: Any) -> Self:
        return dataclasses.replace(self, **{self.tuned: value})  # type: ignore[type-var]

    def admits(self, value: Any) -> Any:
        """Where `value` is valid, for NumPy and JAX arrays alike."""
        return value >= 0

    def with_room_for(self, values: np.ndarray) -> Self:
        """The smoother with any static size raised to hold these values, which the user gave."""
        return self

    @property
    def stepwise(self) -> bool:
        """Whether its scores are step functions of the value."""
        return self.whole

    # Its variables.

    @property
    def max_deriv(self) -> int | tuple[int, ...]:
        return 0

    def check_columns(self, count: int) -> None:
        """Raise unless the smoother takes a matrix x with this many columns."""
        return

    def period_of(self, column: int) -> Any:
        """The period with which its curves repeat along a column of x, or None."""
        return None

    @property
    def term_columns(self) -> list[Any]:
        """For a sum of terms, each one's columns of x: an index, or a tuple of them."""
        return []

    def finer(self, column: int, distinct: int) -> list[Self]:
        """Ever finer bases along a column with so many distinct values, if the user left its size open."""
        return []

    # Other routes to a problem, for large data.

    def prepare_alone(self, design: Design, y: Array) -> Problem | None:
        """For one of many curves with a design each: a problem, with its y, whose totals come cheaper."""
        return None

    def outline(self, origin: Array | None) -> tuple[Self, Array]:
        """For a stream: the smoother on a basis that needs no data, and stand-in rows of x that cover it.

        Their columns ascend, and the last row gets weight 0. `origin` is a row of the real x, if known.
        """
        raise TypeError(
            f"{type(self).__name__} needs all the rows at once. "
            "Use PSpline, Additive or Tensor with `bounds`, or Penalized."
        )

    @property
    def is_outlined(self) -> bool:
        """Whether `outline` gives the basis that `prepare` would, whatever the data."""
        return False

    def __repr__(self) -> str:
        """The call that builds it, without defaults, and with large arrays given by shape."""

        def show(value: Any) -> str:
            if isinstance(value, Several):
                return f"[{', '.join(map(show, value))}]"
            if not isinstance(value, Array | np.ndarray) or isinstance(value, jax.core.Tracer):
                return repr(value)
            if value.size > 4:
                return f"<array {value.shape}>"
            return np.array2string(np.asarray(value), separator=", ", formatter={"all": "{:.6g}".format})

        fields = [(f, getattr(self, f.name)) for f in dataclasses.fields(self)]  # type: ignore[arg-type]
        shown = [f"{f.name}={show(v)}" for f, v in fields if v is not None and repr(v) != repr(f.default)]
        return f"{type(self).__name__}({', '.join(shown)})"
