"""From the user's data to a problem, and from its status to errors and warnings."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsmooth import core
from jaxsmooth.checks import require_x64
from jaxsmooth.inputs import arrays, sharded
from jaxsmooth.inputs.data import Layout, arrange, check_rows
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Search
from jaxsmooth.spread import build_from_rows
from jaxsmooth.status import FIRST_FAILURE, Status
from jaxsmooth.trees import map_fields


def build_problem(
    x: Any,
    y: Any,
    smoother: Smoother,
    weights: Any,
    search: Search,
    known_scale: bool,
    totals_only: bool = False,
) -> tuple[Problem, Layout, Search]:
    problem, layout, search = _build(x, y, smoother, weights, search, totals_only)
    if known_scale:
        problem = dataclasses.replace(problem, design=dataclasses.replace(problem.design, known_scale=True))
    return problem, layout, search


def _build(
    x: Any, y: Any, smoother: Smoother, weights: Any, search: Search, totals_only: bool
) -> tuple[Problem, Layout, Search]:
    require_x64()
    x = arrays.read_x(x, smoother)
    y = arrays.read_rows(y, "y", len(x))
    shapes = {"y": y.shape[:-1]}
    if weights is not None:
        weights = arrays.read_rows(weights, "weights", len(x))
        shapes["weights"] = weights.shape[:-1]

    def note_shape(name: str, array: Any, own: int) -> Any:
        shapes[smoother.tuned if name == "value" else name] = array.shape[: array.ndim - own]
        return array

    def map_arrays(function: Callable[[str, Any, int], Any]) -> tuple[Smoother, Search]:
        extra = len(smoother.value_shape)  # a search's arrays hold values, with those values' axes
        return (
            map_fields(function, smoother.with_value(None)),
            map_fields(lambda name, array, own: function(name, array, own + extra), search),
        )

    records = map_arrays(note_shape)
    shape = arrays.batch_shape(shapes)
    if shape:
        records = map_arrays(lambda _, array, own: arrays.as_batch(array, own, len(shape)))
    given = [array for array in (y, weights) if array is not None]
    settings = [leaf for leaf in jax.tree.leaves(records) if shape and len(leaf) > 1]
    curves = sharded.first_split(
        *((array, 0) for array in [a for a in given if a.ndim > len(shape) > 0] + settings)
    )
    rows = sharded.first_split((x, 0), *((array, -1) for array in given if not arrays.is_traced(array)))
    if rows and not curves and records[0].is_outlined:
        check_rows(x, y, weights)
        problem, layout = build_from_rows(records[0], x, y, weights, shape, rows)
        return problem, layout, records[1]
    x = sharded.gathered(x)
    if not curves:
        y, weights = sharded.gathered(y), sharded.gathered(weights)
    data, layout = arrange(x, y, weights, smoother, len(shape))
    if curves:
        data = data._replace(design=dataclasses.replace(sharded.agreed(data.design), curve_split=curves))
    may_agree = arrays.is_traced(data) and y.size > len(x) and not shapes.get("weights")
    if not arrays.stays_on_device(data) and data.y.size > 2**14:
        data = jax.device_put(data)  # small arrays travel faster as plain arguments
    return core.build(records[0], data, shape, may_agree, totals_only), layout, records[1]


def report(status: jax.Array, problem: Problem) -> None:
    """Raise if no curve has a fit, and warn of anything less."""
    if arrays.is_traced(status):
        return
    codes = np.asarray(sharded.everywhere(status))
    if not codes.any():
        return
    if codes.min() >= FIRST_FAILURE:
        cause = Status(codes.flat[0])
        first = jax.tree.map(lambda leaf: leaf[(0,) * codes.ndim], problem)
        detail = first.explain(cause)
        if cause == Status.DF_UNREACHABLE:
            detail = " Those are {:g} and {:g}.".format(*first.df_limits())
        raise ValueError(cause.message + detail)
    for code in np.unique(codes[codes > 0]):
        curves = np.argwhere(codes == code)
        outcome = "gave NaN" if code >= FIRST_FAILURE else "need a look"
        where = f"{len(curves)} of {codes.size} curves {outcome}, first {curves[0].tolist()}. " * bool(
            codes.ndim
        )
        warnings.warn(where + Status(code).message, stacklevel=3)
