"""From checked rows and settings to the problem of a batch, by the route that suits where they lie."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxsmooth import core
from jaxsmooth.inputs import sharded
from jaxsmooth.inputs.arrays import as_batch, batch_shape, is_traced, stays_on_device
from jaxsmooth.inputs.data import arrange
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.observations import Observations, check_rows
from jaxsmooth.options import map_settings
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Search
from jaxsmooth.spread import build_from_rows


def build_problem(
    rows: Observations, smoother: Smoother, search: Search, totals_only: bool = False
) -> tuple[Problem, Layout, Search]:
    """The problem, how its rows map to the caller's, and the search with the batch's axes.

    `totals_only` says that the search will read nothing but totals.
    """
    shape, smoother, search = _as_batch(rows, smoother, search)
    x, y, weights = rows.x, rows.y, rows.weights
    given = [y] if weights is None else [y, weights]
    batched = [array for array in given if array.ndim > len(shape) > 0]
    batched += [leaf for leaf in jax.tree.leaves((smoother, search)) if shape and len(leaf) > 1]
    curve_split = sharded.first_split(*((array, 0) for array in batched))
    row_split = sharded.first_split((x, 0), *((array, -1) for array in given if not is_traced(array)))

    if row_split and not curve_split and smoother.is_outlined:
        check_rows(x, y, weights)
        problem, layout = build_from_rows(smoother, x, y, weights, shape, row_split)
    else:
        if not curve_split:
            y, weights = sharded.gathered(y), sharded.gathered(weights)
        data, layout = arrange(sharded.gathered(x), y, weights, smoother, shape)
        if curve_split:
            data = data._replace(
                design=dataclasses.replace(sharded.agreed(data.design), curve_split=curve_split)
            )
        may_agree = is_traced(data) and y.size > len(x) and np.ndim(weights) <= 1
        if not stays_on_device(data) and data.y.size > 2**14:
            data = jax.device_put(data)  # small arrays travel faster as plain arguments
        problem = core.build(smoother, data, shape, may_agree, totals_only)
    if rows.known_scale:  # set only now, so that both kinds of fit share what was compiled above
        problem = dataclasses.replace(problem, design=dataclasses.replace(problem.design, known_scale=True))
    return problem, layout, search


def _as_batch(
    rows: Observations, smoother: Smoother, search: Search
) -> tuple[tuple[int, ...], Smoother, Search]:
    """The batch's shape, and the settings with all its axes."""
    shapes = {"y": rows.y.shape[:-1], "weights": np.shape(rows.weights)[:-1]}

    def note_shape(name: str, array: Any, own: int) -> Any:
        shapes[name] = array.shape[: array.ndim - own]
        return array

    settings, shape = map_settings(note_shape, smoother, search), batch_shape(shapes)
    if shape:
        settings = map_settings(lambda _, array, own: as_batch(array, own, len(shape)), smoother, search)
    return shape, *settings
