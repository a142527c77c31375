"""From a status to errors and warnings. Under a transformation, the status alone tells."""

import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jaxsmooth.inputs import sharded
from jaxsmooth.inputs.arrays import is_traced
from jaxsmooth.seam import Problem
from jaxsmooth.status import FIRST_FAILURE, Status


def require_a_fit(status: Array, problem: Problem) -> None:
    """Raise if no curve has a fit."""
    codes = _codes(status)
    if codes.min() < FIRST_FAILURE:
        return
    cause, first = Status(codes.flat[0]), jax.tree.map(lambda leaf: leaf[(0,) * codes.ndim], problem)
    if cause == Status.DF_UNREACHABLE:
        raise ValueError(cause.message + " Those are {:g} and {:g}.".format(*first.df_limits()))
    raise ValueError(cause.message + first.explain(cause))


def warn(
    status: Array,
    labels: Sequence | None = None,
    message: Callable[[Status], str] = lambda status: status.message,
) -> None:
    """Warn the caller's caller once for each code. Groups have `labels`, and curves their places."""
    codes = _codes(status)
    for code in sorted(set(codes[codes > 0])):
        places = np.argwhere(codes == code).tolist()
        noun, first = ("curves", places[0]) if labels is None else ("groups", labels[places[0][0]])
        outcome = "gave NaN" if code >= FIRST_FAILURE else "need a look"
        where = f"{len(places)} of {codes.size} {noun} {outcome}, first {first!r}. " if codes.ndim else ""
        warnings.warn(where + message(Status(code)), stacklevel=3)


def _codes(status: Array) -> np.ndarray:
    return np.asarray(Status.OK if is_traced(status) else sharded.everywhere(status))
