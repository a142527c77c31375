"""Rows as the core takes them: finite, padded, perhaps sorted, with weight 0 where anything is missing."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier, stop_gradient

from jaxsmooth.inputs import halves
from jaxsmooth.inputs.arrays import as_batch, is_opaque, stays_on_device
from jaxsmooth.inputs.layout import Layout, known_rows, padded_copy, padded_size
from jaxsmooth.inputs.observations import check_rows, refuse_bad_weights, refuse_infinite
from jaxsmooth.inputs.sharded import agreed
from jaxsmooth.seam import Design, Noise, Smoother
from jaxsmooth.seam.scoring import ESTIMATED
from jaxsmooth.smoothers.several import is_bare
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.distinct import count_distinct, count_rows, row_keys
from jaxsmooth.support.levels import sorted_levels
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import with_axes

_levels = jnp.vectorize(sorted_levels, signature="(n),(n)->(n),()")


class Data(NamedTuple):
    design: Design
    y: Array
    distinct_rows: Array
    status: Array
    noise: Noise = ESTIMATED


Arranged = tuple[Data, Layout]


def arrange(x: Any, y: Any, weights: Any, smoother: Smoother, shape: tuple[int, ...]) -> Arranged:
    """The core's data, in which every array has the leading axes of a batch of this shape."""
    if stays_on_device((x, y, weights)):
        check_rows(x, y, weights)
        size = None if is_opaque((x, y, weights)) else padded_size(len(x), math.prod(shape))
        data, layout = arrange_traced(x, y, weights, smoother.sorts, not is_bare(smoother), len(shape), size)
        return data._replace(design=agreed(data.design)), layout
    refuse_bad_weights(weights)
    return _arrange_on_host(x, y, weights, smoother.sorts, not is_bare(smoother), shape)


def _arrange_on_host(x: Any, y: Any, weights: Any, sort: bool, by_column: bool, shape: tuple) -> Arranged:
    n, given_x, observed, batch_ndim = len(x), x, None, len(shape)
    x, known = known_rows(np, x)
    weighted, finite = weights is not None, halves.is_finite(y)
    live = known if weights is None else known & (weights > 0)
    if not (finite.all() and live.all()):
        refuse_infinite(given_x, y, weights)
        live, observed = live & finite, y[(None,) * (batch_ndim + 1 - y.ndim)].copy()
        y, weights = np.where(live, y, 0), weights if weights is None else np.where(live, weights, 0)
    weights = as_batch(live if weights is None else weights, 1, batch_ndim)
    live = weights > 0 if weighted else weights

    size = padded_size(n, math.prod(shape))
    order = position = None
    if sort and np.any(x[1:] < x[:-1]):
        order, position = np.argsort(x), np.empty(n, np.int32)
        position[order] = np.arange(n, dtype=np.int32)
        if not live.all() or weighted:
            live, weights = np.take(live, order, -1), np.take(weights, order, -1)
    x = padded_copy(x, size, x[-1 if order is None else order[-1]], 0, order)

    def padded() -> tuple[Any, Any]:
        rows = y[(None,) * (batch_ndim + 1 - y.ndim)]
        return padded_copy(rows, size, 0, -1, order), padded_copy(weights, size, 0, -1)

    def find_levels() -> tuple[Any, Any]:
        if x.ndim == 1:
            return _host_levels(x[:n], live, size, sort)
        if not by_column:
            return np.zeros((*live.shape[:-1], 0)), 0
        levels, counts = _host_levels(x[:n].T, live[..., None, :], size, False)
        return levels, counts.max(axis=-1)

    (levels, level_count), (y, weights) = halves.both(x.size, find_levels, padded)
    count: Any = np.full(live.shape[:-1], n) if live.all() else np.count_nonzero(live, axis=-1)
    if x.ndim == 2 and not (
        by_column and np.all(level_count == count)
    ):  # an untied column spares the hashing
        level_count = count_distinct(np, row_keys(np, x), weights > 0)
    tied = np.any(level_count < count)
    distinct_rows = count_distinct(np, row_keys(np, x, y), weights > 0) if tied else count

    design = Design.of(np, with_axes(x, batch_ndim), weights, (levels, level_count), count, weighted)
    status: Any = np.zeros((1,) * batch_ndim, np.int32)
    data = Data(design, y, as_batch(np.asarray(distinct_rows), 0, batch_ndim), status)
    position, known = with_axes((position, None if known.all() else known), batch_ndim)
    return data, Layout(size=n, position=position, known=known, observed=observed)


def _host_levels(x: Any, live: Any, size: int, ascending: bool) -> tuple[Any, Any]:
    """Along the last axis, the distinct live values in order, then +inf, and their count."""
    n, shape = x.shape[-1], np.broadcast_shapes(x.shape, live.shape)
    whole = live.all()
    known = np.broadcast_to(x, shape) if whole else np.where(live, x, np.inf)
    levels = padded_copy(known, size, np.inf, -1)
    if not (ascending and whole):
        halves.sort(levels)
    repeated = levels[..., 1:n] == levels[..., : n - 1]
    if repeated.any():
        levels[..., 1:n][repeated] = np.inf
        halves.sort(levels)
    elif whole:
        return levels, np.full(shape[:-1], n)
    return levels, np.count_nonzero(levels < np.inf, axis=-1)


def screen(x: Any, y: Any, weights: Any, batch_ndim: int) -> tuple:
    """On devices: y as given, y and the weights with 0 where missing, which x are known, and a status."""
    n = len(x)
    weights = jnp.ones(n) if weights is None else weights
    y, weights = (a[(None,) * (batch_ndim + 1 - a.ndim)] for a in (y, weights))
    observed = y
    bad_x = with_axes(jnp.isinf(x).reshape(n, -1).any(axis=1), batch_ndim)
    infinite = flag(jnp.any((jnp.isinf(y) | bad_x) & (weights > 0), axis=-1), Status.INFINITE_DATA)
    status = worst(infinite, flag(jnp.any((weights < 0) | (weights == jnp.inf), axis=-1), Status.BAD_WEIGHTS))
    known = jnp.isfinite(x).reshape(n, -1).all(axis=1)
    live = with_axes(known, batch_ndim) & jnp.isfinite(y) & (weights > 0) & (weights < jnp.inf)
    return observed, jnp.where(live, y, 0), jnp.where(live, weights, 0), known, status


def _order(x: Array) -> Array:
    """Without the barrier, XLA sorts a constant x as it compiles, which takes 16 s for 10⁵ rows."""
    return jnp.argsort(optimization_barrier(stop_gradient(x)))


@compiled("sort", "by_column", "batch_ndim", "size")
def arrange_traced(
    x: Any, y: Any, weights: Any, sort: bool, by_column: bool, batch_ndim: int, size: int | None = None
) -> Arranged:
    """`arrange` as pure JAX, with any padding up to `size`."""
    observed, y, weights, known, status = screen(x, y, weights, batch_ndim)
    n, x, live, position = len(x), known_rows(jnp, x)[0], weights > 0, None
    count = jnp.sum(live, axis=-1)

    if x.ndim == 1:
        # One sort serves every curve, because it does not depend on which rows are missing.
        order = _order(x)
        levels, level_count = _levels(with_axes(x[order], batch_ndim), live[..., order])
        if sort:
            x, y, weights, live = x[order], y[..., order], weights[..., order], live[..., order]
            position = jnp.zeros(n, jnp.int32).at[order].set(jnp.arange(n, dtype=jnp.int32))
    else:
        levels, level_count = jnp.zeros((*live.shape[:-1], 0)), count_distinct(jnp, row_keys(jnp, x), live)
        if by_column:
            order = _order(x.T)
            levels, _ = _levels(with_axes(jnp.take_along_axis(x.T, order, 1), batch_ndim), live[..., order])

    distinct_rows = count_rows(x, y, live, level_count)
    if size is not None:
        spare = [(0, size - n)]

        def padded(rows: Array, fill: float) -> Array:
            return (
                jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + spare, constant_values=fill) if rows.size else rows
            )

        x = jnp.pad(x, spare + [(0, 0)] * (x.ndim - 1), mode="edge")
        y, weights, levels = padded(y, 0), padded(weights, 0), padded(levels, jnp.inf)
    design = Design.of(jnp, with_axes(x, batch_ndim), weights, (levels, level_count), count)
    position, known = with_axes((position, known), batch_ndim)
    layout = Layout(size=n, position=position, known=known, observed=observed)
    return Data(design, y, distinct_rows, status), layout
