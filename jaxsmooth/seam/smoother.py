"""The part of a smoother that the user holds."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

from jaxsmooth.seam.design import Design
from jaxsmooth.seam.problem import Problem
from jaxsmooth.support.text import as_call


class Smoother(ABC):
    """What the user chooses. Subclasses are `pytree`s whose arrays are `traced` fields."""

    tuned: ClassVar[str]  # the field that a search fills in
    penalized: ClassVar[bool] = False  # whether its problems give the likelihood terms
    sorts: ClassVar[bool] = False  # whether it needs x in ascending order
    whole: ClassVar[bool] = False  # whether its values are whole numbers
    x_ndim: ClassVar[int] = 1  # 2 if x is a matrix

    @abstractmethod
    def prepare(self, design: Design) -> Problem: ...

    @property
    def value(self) -> Any:
        """What the user gave for the tuned parameter, or None."""
        return getattr(self, self.tuned)

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of one curve's value: (), or (J,) where several are tuned together."""
        return ()

    def with_value(self, value: Any) -> Self:
        """The smoother with this value, or with its value left open by None."""
        return replace(self, **{self.tuned: value})  # type: ignore[type-var]

    def admits(self, value: Any) -> Any:
        """Where `value` is valid, for NumPy and JAX arrays alike."""
        return value >= 0

    @property
    def stepwise(self) -> bool:
        """Whether its scores are step functions of the value."""
        return self.whole

    @property
    def max_deriv(self) -> int | tuple[int, ...]:
        """The highest derivative of its curves: one for each variable, if they are surfaces."""
        return 0

    def check_columns(self, count: int) -> None:
        """Raise unless the smoother takes a matrix x with this many columns."""
        return

    def __repr__(self) -> str:
        return as_call(self)
