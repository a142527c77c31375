"""The arguments of AR(1) errors."""

from typing import Any

import numpy as np

from jaxsmooth.checks import require
from jaxsmooth.errors import AR1
from jaxsmooth.inputs.arrays import as_floats, is_traced, namespace
from jaxsmooth.seam import Problem


def read_length(errors: AR1) -> Any:
    """The correlation length, or None if it is to be chosen."""
    length = None if errors.length is None else as_floats(errors.length, "length").copy()
    if length is not None:
        require((length >= 0) & (length < np.inf), length, "length", "It must be finite, and 0 or more.")
    if errors.rho is None:
        return length
    rho = as_floats(errors.rho, "rho")
    require((rho >= 0) & (rho < 1), rho, "rho", "It must lie in [0, 1). Leave it out to have it chosen.")
    xp = namespace((rho, length))
    with np.errstate(divide="ignore"):
        if length is None:
            return -1 / xp.log(rho)
        require(
            xp.abs(xp.exp(-1 / length) - rho) < 1e-9, rho, "rho", "It disagrees with `length`. Give only one."
        )
    return length


def read_times(errors: AR1, problem: Problem) -> tuple[Any, Any]:
    """Where the core's rows lie in the order that correlates them, and the indices that sort them."""
    smoother, x = problem.smoother, problem.design.x
    name = type(smoother).__name__
    x = (x if is_traced(x) else np.asarray(x))[(0,) * problem.status.ndim]
    if smoother.x_ndim == 1 and errors.column is not None:
        raise ValueError(f"{name} takes one variable, so AR1's `column` would be ignored. Leave it out.")
    if errors.column is None and smoother.by_column:
        raise ValueError(f"{name} takes several variables. Name the one that orders the rows: AR1(column=…).")
    if errors.column is not None and errors.column >= x.shape[1]:
        raise ValueError(
            f"AR1's `column` is {errors.column}, but `x` has {x.shape[1]} columns. Count from 0."
        )
    times = (
        x if x.ndim == 1 else np.arange(len(x), dtype=float) if errors.column is None else x[:, errors.column]
    )
    return times, namespace(times).argsort(times)
