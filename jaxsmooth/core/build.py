"""From checked rows to the problem of a batch, by the route that suits them."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.sharded import build_from_shards
from jaxsmooth.engines.bases.pieces import DENSE_ROWS
from jaxsmooth.inputs import sharded
from jaxsmooth.inputs.arrays import is_traced, stays_on_device
from jaxsmooth.inputs.data import Data, arrange
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.observations import Observations, check_rows
from jaxsmooth.seam import Design, Problem, Smoother
from jaxsmooth.seam.scoring import rounding_of
from jaxsmooth.seam.storage import Storage
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.support.loops import block_length, map_batch
from jaxsmooth.support.programs import compiled, in_haste

T = TypeVar("T")
_MANY_DESIGNS = 512  # fewer are not worth compiling another engine for


class Request(NamedTuple):
    """What to build."""

    smoother: Smoother  # with the batch's axes
    shape: tuple[int, ...]
    settings: Any = None  # the other arrays that have those axes
    totals_only: bool = False  # whether the search reads nothing but totals
    needs_rows: bool = False  # whether the error model needs each curve's rows together


def build_rows(rows: Observations, request: Request) -> tuple[Problem, Layout]:
    """The problem, and how its rows map to the caller's."""
    x, y, weights, (smoother, shape, settings, *_) = rows.x, rows.y, rows.weights, request
    given = [y] if weights is None else [y, weights]
    batched = [array for array in given if array.ndim > len(shape) > 0]
    batched += [leaf for leaf in jax.tree.leaves((smoother, settings)) if shape and len(leaf) > 1]
    curve_split = sharded.first_split(*((array, 0) for array in batched))
    row_split = sharded.first_split((x, 0), *((array, -1) for array in given if not is_traced(array)))
    summable = isinstance(smoother, BasisSmoother) and smoother.has_fixed_basis and not request.needs_rows

    if row_split and not curve_split and summable:
        check_rows(x, y, weights)
        return build_from_shards(smoother, rows, shape, row_split)
    if not curve_split:
        y, weights = sharded.gathered(y), sharded.gathered(weights)
    data, layout = arrange(sharded.gathered(x), y, weights, smoother, shape)
    if curve_split:
        design = replace(data.design, storage=Storage(curve_split=curve_split))
        data = data._replace(design=design)
    if not stays_on_device(data) and data.y.size > 2**14:
        data = jax.device_put(data)  # small arrays travel faster as plain arguments
    may_agree = is_traced(data) and y.size > len(x) and np.ndim(weights) <= 1
    return build(data._replace(noise=rows.noise), request, may_agree), layout


def build(data: Data, request: Request, may_agree: bool = False) -> Problem:
    """`may_agree` says that weights which look separate may all be equal."""
    smoother, shape, problem = request.smoother, request.shape, None
    if isinstance(smoother, BasisSmoother) and (codings := smoother.codings):
        unordered = tuple(sorted(column for column, coding in codings.items() if coding.is_open))
        data = data._replace(design=replace(data.design, unordered=unordered))
    many = not may_agree and math.prod(data.design.weights.shape[:-1]) >= _MANY_DESIGNS
    if many and request.totals_only and not request.needs_rows and isinstance(smoother, BasisSmoother):
        problem = _build_alone(smoother, data, shape)
    problem = problem or _build(smoother, data, shape, may_agree)
    return _with_data(problem, data) if problem.design is None else problem


def _with_data(problem: Problem, data: Data) -> Problem:
    """Rows that pass through `jit` are copied, so a large problem leaves it without them."""
    return replace(problem, design=data.design, y=data.y, distinct_rows=data.distinct_rows, noise=data.noise)


def _without_data(problem: Any) -> Problem:
    return replace(problem, design=None, y=None)


def _work(smoother: Smoother, data: Data, shape: tuple[int, ...], *_: Any) -> float:
    return math.prod(shape) * data.y.shape[-1] * max(1, math.prod(smoother.value_shape))


@compiled("shape", "may_agree", work=_work)
def _build(smoother: Smoother, data: Data, shape: tuple[int, ...], may_agree: bool) -> Problem:
    ndim, curves = len(shape), math.prod(shape)
    is_shared = curves > 1 and _has_one_short_basis(smoother, data.design, ndim)
    storage = replace(data.design.storage, curves=curves, is_shared=is_shared)
    design = replace(data.design, storage=storage)
    each = partial(map_batch, block=block_length(design.weights.shape[-1]), split=storage.curve_split)

    def prepare(design: Design) -> Problem:
        return each(lambda smoother, design: _without_data(smoother.prepare(design)), ndim, smoother, design)

    def respond(problem: Problem, design: Design, y: Array) -> tuple[Any, Array]:
        return replace(problem, design=design).respond(y), rounding_of(design.squares(y))

    if may_agree:
        first = jax.tree.map(lambda leaf: leaf[(slice(1),) * ndim], design)
        branches = [lambda d=d: _broadcast(prepare(d), shape) for d in (first, design)]
        problem = jax.lax.cond(jnp.all(design.weights == first.weights), *branches)
    else:
        problem = prepare(design)
    # On one basis, the sums of all the curves are a matrix product. Blocks of them would each be copied.
    response, rounding = (partial(each, block=curves) if is_shared else each)(
        respond, ndim, problem, design, data.y
    )
    status = jnp.broadcast_to(jnp.maximum(problem.status, data.status), shape)
    problem = replace(problem, status=status, response=response, rounding=rounding)
    # For few rows, that copy is their cheapest way to the device.
    return _with_data(problem, data) if not shape and data.y.size <= 4096 else problem


def _has_one_short_basis(smoother: Smoother, design: Design, ndim: int) -> bool:
    agree = all(math.prod(leaf.shape[:ndim]) == 1 for leaf in jax.tree.leaves((smoother, design)))
    return agree and isinstance(smoother, BasisSmoother) and design.weights.shape[-1] <= DENSE_ROWS


@compiled("shape", work=_work)
def _build_alone(smoother: BasisSmoother, data: Data, shape: tuple[int, ...]) -> Problem | None:
    def one(smoother: BasisSmoother, data: Data) -> Problem | None:
        if (problem := smoother.prepare_alone(data.design, data.y)) is None:
            return None
        status, rounding = jnp.maximum(problem.status, data.status), rounding_of(data.design.squares(data.y))
        return replace(_without_data(problem), status=status, rounding=rounding)

    if in_haste():  # a second engine would take longer to compile than it saves
        return None
    block = block_length(8 * data.y.shape[-1])
    problem = map_batch(one, len(shape), smoother, data, block=block, split=data.design.storage.curve_split)
    return problem and replace(problem, status=jnp.broadcast_to(problem.status, shape))


def _broadcast(tree: T, shape: tuple[int, ...]) -> T:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape + leaf.shape[len(shape) :]), tree)
