"""A problem that is one of two, where the data decide which and a compiled program must hold both."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxsmooth.seam.problem import Problem
from jaxsmooth.support.loops import only_if


class Either(ABC):
    @property
    @abstractmethod
    def switched(self) -> Array:
        """Whether the other problem holds."""

    @abstractmethod
    def usual(self) -> Problem: ...

    @abstractmethod
    def other(self) -> Problem: ...


def on_own_side(function: Callable[..., Any], problem: Any, *args: Any) -> Any:
    """function(problem, *args) for one curve, on the side that holds if it has two."""
    if not isinstance(problem, Either):
        return function(problem, *args)
    if not isinstance(problem.switched, jax.core.Tracer):
        return function(problem.other() if problem.switched else problem.usual(), *args)
    return unless_usual(function, problem, function(problem.usual(), *args), *args)


def unless_usual(function: Callable[..., Any], problem: Either, usual: Any, *args: Any) -> Any:
    """The function on the other side if that holds, and else the `usual` result."""
    return only_if(problem.switched, lambda: function(problem.other(), *args), usual)
