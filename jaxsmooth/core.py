"""The compiled core: one curve's work, mapped over a batch.

Every leaf of a batched problem has the batch's leading axes. An axis has length 1 where the curves
share the leaf, except in `status`, which has the batch's full shape.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.criteria import Criterion
from jaxsmooth.inputs.data import Data
from jaxsmooth.levels import count_levels
from jaxsmooth.loops import block_length, map_batch
from jaxsmooth.programs import compiled
from jaxsmooth.seam import Design, Problem, Smoother
from jaxsmooth.seam.problem import CLEAR_MISFIT, rounding_of
from jaxsmooth.search import Choice, Search, correlation
from jaxsmooth.status import FIRST_FAILURE, Status, flag
from jaxsmooth.trees import with_axes

_MANY_DESIGNS = 512  # fewer are not worth compiling another engine for


def build(
    smoother: Smoother, data: Data, shape: tuple[int, ...], may_agree: bool, totals_only: bool = False
) -> Problem:
    """The problem of a batch.

    `may_agree` says that weights which look separate may all be equal, and `totals_only` that the search
    will read nothing but totals.
    """
    problem = None
    if totals_only and not may_agree and math.prod(data.design.weights.shape[:-1]) >= _MANY_DESIGNS:
        problem = _build_alone(smoother, data, shape)
    problem = problem or _build(smoother, data, shape, may_agree)
    return _with_rows(problem, data) if problem.design is None else problem


def _with_rows(problem: Problem, data: Data) -> Problem:
    return dataclasses.replace(problem, design=data.design, y=data.y, distinct_rows=data.distinct_rows)


@compiled("shape", "may_agree")
def _build(smoother: Smoother, data: Data, shape: tuple[int, ...], may_agree: bool) -> Problem:
    ndim, design = len(shape), dataclasses.replace(data.design, curves=math.prod(shape))
    block, split = block_length(design.weights.shape[-1]), design.curve_split

    def prepare(design: Design) -> Problem:
        def one(smoother: Smoother, design: Design) -> Problem:
            return dataclasses.replace(smoother.prepare(design), design=None)  # type: ignore[arg-type]

        return map_batch(one, ndim, smoother, design, block=block, split=split)

    def respond(problem: Problem, design: Design, y: Array) -> tuple[Any, Array]:
        rounding = rounding_of(jnp.sum(design.weights * y**2))
        return dataclasses.replace(problem, design=design).respond(y), rounding

    if may_agree:
        first = jax.tree.map(lambda leaf: leaf[(slice(1),) * ndim], design)
        problem = jax.lax.cond(
            jnp.all(design.weights == first.weights),
            lambda: _spread(prepare(first), shape),
            lambda: _spread(prepare(design), shape),
        )
    else:
        problem = prepare(design)
    response, rounding = map_batch(respond, ndim, problem, design, data.y, block=block, split=split)
    status = jnp.broadcast_to(jnp.maximum(problem.status, data.status), shape)
    problem = dataclasses.replace(problem, status=status, response=response, rounding=rounding)
    # Passing rows through `jit` copies them. For few rows, that is their cheapest way to the device.
    return _with_rows(problem, data) if not shape and data.y.size <= 4096 else problem


@compiled("shape")
def _build_alone(smoother: Smoother, data: Data, shape: tuple[int, ...]) -> Problem | None:
    def one(smoother: Smoother, data: Data) -> Problem | None:
        problem: Any = smoother.prepare_alone(data.design, data.y)
        return problem and dataclasses.replace(
            problem,
            design=None,
            y=None,
            status=jnp.maximum(problem.status, data.status),
            rounding=rounding_of(jnp.sum(data.design.weights * data.y**2)),
        )

    block = block_length(8 * data.y.shape[-1])
    problem = map_batch(one, len(shape), smoother, data, block=block, split=data.design.curve_split)
    return problem and dataclasses.replace(problem, status=jnp.broadcast_to(problem.status, shape))


def _spread(tree: Any, shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape + leaf.shape[len(shape) :]), tree)


def choose(problem: Problem, search: Search, criterion: Criterion) -> Choice:
    """Each curve's value, which is NaN where its status is a failure."""
    return _choose(problem, search, criterion.current(problem))


@compiled()
def _choose(problem: Problem, search: Search, criterion: Criterion) -> Choice:
    def one(problem: Problem, search: Search) -> Choice:
        choice = search.choose(problem, criterion)
        valid = jnp.all(problem.smoother.admits(choice.value))
        status = jnp.maximum(choice.status, flag(~valid, Status.BAD_VALUE))
        status = jnp.maximum(status, problem.objection(choice.value))
        if search.by_criterion:
            frozen = problem.frozen()
            status = jnp.maximum(status, frozen.advice(jax.lax.stop_gradient(choice.value)))
            choice = choice._replace(misfits=frozen.misfits())
        if choice.misfits is not None:
            status = jnp.maximum(status, flag(jnp.any(choice.misfits > CLEAR_MISFIT), Status.BASIS_TOO_SMALL))
        status = jnp.where(
            problem.status >= FIRST_FAILURE, problem.status, jnp.maximum(status, problem.status)
        )
        return choice._replace(value=jnp.where(status < FIRST_FAILURE, choice.value, jnp.nan), status=status)

    block = max(1, criterion.block_size(problem) // search.width(problem))
    return map_batch(one, problem.status.ndim, problem, search, block=block, split=problem.design.curve_split)


@compiled()
def distinct_x(design: Design) -> Array:
    """The number of distinct values in each column of one curve's x."""
    return count_levels(jnp.atleast_2d(design.with_own_levels().levels))


@compiled()
def correlate(
    problem: Problem, search: Search, times: Array, order: Array, length: Array | None
) -> tuple[Problem, correlation.Correlation]:
    """Each curve's problem with AR(1) errors, at the given correlation length or else REML's."""

    def one(problem: Problem, search: Search, length: Array | None) -> Any:
        return correlation.correlate(problem, search, times, order, length)

    return map_batch(
        one, problem.status.ndim, problem, search, length, block=max(1, problem.block_size // 128)
    )


@compiled("function", "options")
def read(
    function: Callable[..., Any], problem: Problem, value: Array, *arrays: Array, options: tuple = ()
) -> Any:
    """function(problem, value, *arrays, *options) for each curve, and NaN where there is no fit.

    The value's axes broadcast against the batch's. The curves share the arrays.
    """

    def one(problem: Problem, value: Array) -> Any:
        good = (problem.status < FIRST_FAILURE) & jnp.all(problem.smoother.admits(value))
        # A product, unlike `where`, also makes the derivatives NaN.
        mark = jnp.where(good, 1.0, jnp.nan)
        return jax.tree.map(lambda result: result * mark, function(problem, value, *arrays, *options))

    value_axes = value.ndim - len(problem.value_shape)
    ndim = max(problem.status.ndim, value_axes)
    problem, value = with_axes(problem, ndim - problem.status.ndim), with_axes(value, ndim - value_axes)
    return map_batch(one, ndim, problem, value, block=problem.block_size, split=problem.design.curve_split)
