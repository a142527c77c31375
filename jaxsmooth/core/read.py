"""Any function of one curve's problem and value, for each curve of a batch."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.penalized.spectral import SpectralProblem
from jaxsmooth.inputs.arrays import stays_on_device
from jaxsmooth.inputs.layout import aligned_empty
from jaxsmooth.seam import Problem, Scorable, block_size
from jaxsmooth.seam.either import Either, unless_usual
from jaxsmooth.seam.problem import each_row
from jaxsmooth.status import FIRST_FAILURE
from jaxsmooth.support.loops import map_batch
from jaxsmooth.support.programs import compiled, is_tracing
from jaxsmooth.trees import with_axes

_HUGE = 2**22  # entries, beyond which the C library maps fresh memory for every array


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
    curves, size = problem.status.size, problem.design.weights.shape[-1]
    is_huge = shared and curves * size > _HUGE and problem.status.ndim == 1
    if is_huge and not (is_tracing() or stays_on_device((problem, value))):
        return _fitted_in_parts(problem, value, max(_HUGE // 8 // size, 1))
    return read(at_rows, problem, value, options=("fitted",), block=curves if shared else None)


def _fitted_in_parts(problem: Problem, value: Array, count: int) -> Array:
    """XLA faults a huge result in by small pages, which takes longer than the product. NumPy's are large."""
    whole = aligned_empty((len(value), problem.design.weights.shape[-1]))
    starts = np.minimum(np.arange(0, len(value), count), len(value) - count)
    parts = (_fitted_part(problem, value, start, count) for start in starts)
    for start, (part, _) in zip(starts, pairwise(chain(parts, [None])), strict=True):  # one part ahead
        whole[start : start + count] = part
    return jax.device_put(whole)


@compiled("count")
def _fitted_part(problem: Problem, value: Array, start: Array, count: int) -> Array:
    def part(leaf: Array) -> Array:
        return leaf if len(leaf) == 1 else jax.lax.dynamic_slice_in_dim(leaf, start, count)

    return read_fitted(*jax.tree.map(part, (problem, value)))
