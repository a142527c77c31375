"""Any function of one curve's problem and value, for each curve of a batch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.penalized.spectral import SpectralProblem
from jaxsmooth.seam import Problem, Scorable, block_size
from jaxsmooth.seam.either import Either, unless_usual
from jaxsmooth.seam.problem import each_row
from jaxsmooth.status import FIRST_FAILURE
from jaxsmooth.support.loops import map_batch
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import with_axes


def map_curves(function: Callable[..., Any], problem: Scorable, *args: Any, block: int | None = None) -> Any:
    """function(problem, *args) for each curve, where it lies. The arguments have the batch's axes too."""
    block, split = block_size(problem) if block is None else max(block, 1), problem.design.storage.curve_split
    if isinstance(problem, Either):  # a second pass, in small blocks: few curves pay for one that switched
        args = map_curves(function, problem.usual(), *args, block=block), *args
        function, block = partial(unless_usual, function), max(block // 32, 1)
    return map_batch(function, problem.status.ndim, problem, *args, block=block, split=split)


def _work(_: Any, problem: Scorable, value: Array, *arrays: Array, passes: int = 1, **__: Any) -> float:
    points, rows = max(map(np.size, arrays), default=0), problem.design.weights.shape[-1]
    values = math.prod(value.shape[: value.ndim - len(problem.smoother.value_shape)])
    curves = max(problem.status.size, values)
    return curves * (rows + points) * problem.scan_plan.row_cost * max(1, passes / 16)


@compiled("function", "options", "passes", "block", work=_work)
def read(
    function: Callable,
    problem: Scorable,
    value: Array,
    *arrays: Array,
    options: tuple = (),
    own: tuple = (),
    passes: int = 1,
    block: int | None = None,
) -> Any:
    """function(problem, value, *own, *arrays, *options) for each curve, and NaN where there is no fit.

    The value's axes broadcast against the batch's. The curves share the arrays, but for `own`.
    `passes` says how often the function goes through the rows, where that is many times.
    """

    def one(problem: Scorable, value: Array, own: tuple) -> Any:
        good = (problem.status < FIRST_FAILURE) & jnp.all(problem.smoother.admits(value))
        # A product, unlike `where`, also makes the derivatives NaN.
        mark = jnp.where(good, 1.0, jnp.nan)
        return jax.tree.map(lambda result: result * mark, function(problem, value, *own, *arrays, *options))

    value_axes = value.ndim - len(problem.smoother.value_shape)
    ndim = max(problem.status.ndim, value_axes)
    problem, value = with_axes(problem, ndim - problem.status.ndim), with_axes(value, ndim - value_axes)
    return map_curves(one, problem, value, own, block=block)


def at_rows(problem: Problem, value: Array, name: str) -> Array:
    """The problem's `fitted` or `leverage`."""
    return each_row(getattr(type(problem), name), problem, value)


def read_fitted(problem: Problem, value: Array) -> Array:
    """Curves that share a basis take one matrix product. Blocks of them would each be copied again."""
    shared = (
        isinstance(problem, SpectralProblem) and problem.model is not None and problem.model.nullity.size == 1
    )
    return read(at_rows, problem, value, options=("fitted",), block=problem.status.size if shared else None)
